import pytest
import torch
import torch.nn.functional as F
from torch import nn

from slimc.frontend.capture import capture_model
from slimc.ir.subgraph import find_input_resize, get_internal_resolution
from slimc.passes.transforms.resolution import list_lower_resolutions, resize_graph_input
from tests.helpers.classifiers import (
    create_conv,
    create_head,
)
from tests.helpers.graph_checks import assert_outputs_close, check_float_export
from tests.helpers.passes import capture_image_model


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = (
            create_conv(3, 8, stride=2),
            create_conv(8, 8, stride=2),
            create_conv(16, 2),
        )

    def forward(self, x, size=None):
        skip = self.first(x)
        joined = torch.cat([skip, F.interpolate(self.second(skip), skip.shape[2:])], 1)
        return F.interpolate(self.last(joined), size or x.shape[2:], mode="bilinear")


@pytest.mark.parametrize("side, inside", [(32, 22), (128, 48)])
def test_resize_keeps_segmenter_output_size(side, inside):
    model, x = Decoder(), torch.randn(5, 3, side, side)
    resized = resize_graph_input(
        resize_graph_input(capture_image_model(model, side), (side - 4,) * 2), (inside, inside)
    )
    assert get_internal_resolution(resized) == (inside, inside)
    assert_outputs_close(resized(x), [model(F.interpolate(x, inside, mode="bilinear"), (side, side))])
    check_float_export(resized, [x], dynamic_batch=True)


@pytest.mark.parametrize(
    "layers", [[create_conv(3, 2)], [create_conv(3, 2), nn.Flatten(), nn.Linear(512, 3)]], ids=["map", "flat"]
)
def test_resize_returns_none_for_size_dependent_model(layers):
    assert resize_graph_input(capture_image_model(nn.Sequential(*layers)), (12, 12)) is None


def test_lower_resolutions_match_strides_and_aspect_ratio():
    model = nn.Sequential(create_conv(3, 2), create_head(2, 2))
    assert [size[0] for size in list_lower_resolutions(capture_image_model(model, 224))] == [
        192,
        160,
        128,
        112,
        96,
        80,
        64,
        48,
    ]
    assert [size[0] for size in list_lower_resolutions(capture_image_model(model, 224), fine_steps=True)][:4] == [
        208,
        192,
        176,
        160,
    ]
    assert list_lower_resolutions(capture_model(model, [(1, 3, 224, 448)]))[:2] == [(192, 384), (160, 320)]


@pytest.mark.parametrize("side", [48, 64, 96, 100, 128])
def test_nearest_resize_matches_onnxruntime(side):
    x = torch.randn(2, 3, 224, 224)
    own = capture_image_model(nn.Sequential(nn.Upsample(side), create_conv(3, 2)), 224)
    check_float_export(own, [x], dynamic_batch=True)


@pytest.mark.parametrize("side", [24, 32])
def test_lowered_resolution_can_be_increased(side):
    model, x = Decoder(), torch.randn(2, 3, 32, 32)
    raised = resize_graph_input(resize_graph_input(capture_image_model(model, 32), (16, 16)), (side, side))
    assert (find_input_resize(raised) is None) == (side == 32)
    assert_outputs_close(raised(x), [model(F.interpolate(x, side, mode="bilinear"), (32, 32))])
