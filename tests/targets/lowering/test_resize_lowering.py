"""Lowering of a segmentation model's resize operators, at full and reduced internal resolution."""

import pytest
import torch
import torch.nn.functional as F

from slimc.frontend.capture import capture_model
from slimc.passes.transforms.resolution import resize_graph_input
from tests.helpers import graph_checks
from tests.helpers.nets import Net, make_conv


def capture_segmenter(**last):
    def forward(m, x):
        fine = m.fine(x).relu()
        both = torch.cat([fine, F.interpolate(m.coarse(fine).relu(), fine.shape[2:])], 1)
        return F.interpolate(m.head(both), x.shape[2:], **last)

    layers = {"fine": torch.nn.Conv2d(3, 16, 3, 2, 1), "coarse": torch.nn.Conv2d(16, 16, 3, 2, 1)}
    return capture_model(Net(forward, head=make_conv(32, 5, 1), **layers), [(1, 3, 32, 42)])


@pytest.mark.parametrize("last", [{"mode": "bilinear"}, {"mode": "bicubic", "align_corners": True}], ids=str)
def test_resize_implementations_match_pytorch_at_any_resolution(last):
    full, x = capture_segmenter(**last), torch.randn(5, 3, 32, 42)
    for graph in (full, resize_graph_input(full, (20, 28))):
        assert graph(x)[0].shape == (5, 5, 32, 42)
        counts = graph_checks.check_int8_export(graph_checks.quantize_graph(graph, [x]), [x])
        assert (counts["Resize"], counts["MatMul"]) == (graph is not full, 2)
        graph.implementations = {"interpolate": "bands"}
        graph_checks.check_float_export(graph, [x], dynamic_batch=True)
