"""The text form of the IR, compared with golden files."""

from pathlib import Path

from torch import nn

from slimc.ir.channel_resize import prune_channels
from tests.helpers.golden import assert_golden
from tests.helpers.nets import (
    Attention,
    capture_with_inputs,
    make_classifier_head,
    make_conv,
    make_conv_bn,
    make_residual,
    make_token_block,
)

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"


def test_format_graph_shows_operators_shapes_and_groups():
    block = make_residual(make_conv_bn(8, 12), nn.ReLU(), make_conv(12, 8))
    graph, _ = capture_with_inputs(
        nn.Sequential(make_conv(3, 8, stride=2), block, make_token_block(Attention(8, 2)), make_classifier_head(8))
    )
    assert_golden(GOLDEN_DIRECTORY / "printer.txt", graph)
    assert_golden(GOLDEN_DIRECTORY / "pruned.txt", prune_channels(graph, {"0": range(5), "2.body.0.qkv": [1]}))
