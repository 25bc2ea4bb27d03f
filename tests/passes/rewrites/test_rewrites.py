"""The structural rewrites. SLIMC_UPDATE_GOLDEN=1 regenerates the golden files."""

from pathlib import Path

import pytest
import torch.nn.functional as F
from torch import nn

from slimc.ir.nodes import get_module
from slimc.passes.rewrites.branches import merge_branches
from slimc.passes.rewrites.fold import fold_constants
from slimc.passes.rewrites.widths import pad_widths
from tests.helpers.golden import assert_golden
from tests.helpers.graph_checks import assert_outputs_close
from tests.helpers.nets import Net, capture_with_inputs, make_conv, make_conv_bn, wrap_function, wrap_in_convs

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"


def sum_branches(*branches):
    return Net(lambda m, x: sum((b(x) for b in m.branches[1:]), m.branches[0](x)), branches=nn.ModuleList(branches))


def make_batch_norm_net():
    """Return a network with BatchNorm after a conv, before a padded and an unpadded conv, and after a pixel shuffle."""
    norms = [nn.BatchNorm2d(width) for width in (8, 8, 2)]
    layers = (
        make_conv_bn(3, 8),
        nn.ReLU(),
        norms[0],
        make_conv(8, 8),
        nn.ReLU(),
        norms[1],
        make_conv(8, 8, 1),
        nn.PixelShuffle(2),
    )
    return nn.Sequential(*layers, norms[2])


REWRITES = {
    "fold": (fold_constants, make_batch_norm_net),
    "branches": (
        merge_branches,
        lambda: wrap_in_convs(sum_branches(make_conv_bn(8, 8), make_conv_bn(8, 8, 1), nn.BatchNorm2d(8)), 8),
    ),
    "widths": (
        lambda graph: pad_widths(graph, 16),
        lambda: nn.Sequential(
            make_conv(3, 19), make_conv(19, 19, groups=19), make_conv(19, 21), nn.Sigmoid(), make_conv(21, 5)
        ),
    ),
}


@pytest.mark.parametrize("name", REWRITES)
def test_rewrite_matches_golden_graph_and_preserves_outputs(name):
    rewrite, build = REWRITES[name]
    graph, inputs = capture_with_inputs(build())
    rewritten = rewrite(graph.copy()).recompile_and_infer_shapes()
    assert_golden(GOLDEN_DIRECTORY / f"{name}.txt", rewritten)
    assert_outputs_close(rewritten(*inputs), graph(*inputs))


@pytest.mark.parametrize(
    ("branches", "conv_count"),
    [
        (lambda: (make_conv(16, 16, 1, stride=2), make_conv(16, 16, 5, stride=2)), 1),
        (lambda: (make_conv(16, 16, dilation=2, padding=2), nn.Identity()), 1),
        (lambda: (make_conv(16, 16, groups=2), make_conv(16, 16, groups=8)), 1),
        (lambda: (make_conv(16, 16, dilation=2, padding=2), make_conv(16, 16)), 2),
        (lambda: (nn.Conv2d(16, 16, (1, 3), padding=(0, 1)), nn.Conv2d(16, 16, (3, 1), padding=(1, 0))), 2),
    ],
    ids=["strided", "identity", "groups", "other-dilation", "crossed"],
)
def test_merge_branches_requires_one_kernel_to_cover_the_other(branches, conv_count):
    graph, inputs = capture_with_inputs(wrap_in_convs(sum_branches(*branches())))
    merged = merge_branches(graph.copy()).recompile_and_infer_shapes()
    assert len(merged.find_module_nodes(nn.Conv2d)) == 2 + conv_count
    assert_outputs_close(merged(*inputs), graph(*inputs))


def test_fold_constants_into_shared_layer_preserves_other_calls():
    shared = make_conv(16, 16)
    graph, inputs = capture_with_inputs(
        wrap_in_convs(nn.Sequential(shared, nn.BatchNorm2d(16), nn.ReLU(), shared, wrap_function(lambda x: x * 3)))
    )
    folded = fold_constants(graph.copy()).recompile_and_infer_shapes()
    assert len({get_module(node) for node in folded.find_module_nodes(nn.Conv2d)}) == 4 and len(folded.nodes) == 7
    assert_outputs_close(folded(*inputs), graph(*inputs))


def test_pad_widths_skips_pooled_channels():
    graph, _ = capture_with_inputs(wrap_in_convs(lambda x: F.normalize(x), 13))
    assert pad_widths(graph, 16).parameter_count == graph.parameter_count
