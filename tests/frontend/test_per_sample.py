"""A model that mixes the samples of a batch is captured as it behaves at batch size 1."""

import pytest
import torch
from torch import nn

from slimc.frontend.capture import capture_model
from slimc.ir.ops import opaque
from tests.helpers import graph_checks
from tests.helpers.nets import IMAGE_SHAPE, make_conv, wrap_function, wrap_in_convs

MIXING_LAYERS = {
    "mean": lambda: lambda x: x / x.square().mean() - x.sum((0, 2, 3), keepdim=True) / 100,
    "range": lambda: lambda x: (x - x.min()) / (x.max() - x.min()),
    "batch_axis": lambda: lambda x: x.flatten(0, 1).softmax(0).view_as(x) + x[0].permute(2, 0, 1).mean(0)[..., None],
    "batch_statistics": lambda: nn.BatchNorm2d(16, track_running_stats=False),
    "cumulative_sum": lambda: lambda x: x.cumsum(0),
    "batch_size": lambda: lambda x: x * x.shape[0] ** 0.5,
    "python_loop": lambda: lambda x: torch.stack([x[row] * 2 for row in range(len(x))]),
    "fixed_batch": lambda: lambda x: x.view(1, 16, 12, 12) / x.std(),
}


def capture_with_batch(model):
    inputs = torch.randn(5, *IMAGE_SHAPE) * torch.arange(1.0, 6.0).view(-1, 1, 1, 1)
    return capture_model(model.eval(), [(1, *IMAGE_SHAPE)]), inputs


@pytest.mark.parametrize("name", MIXING_LAYERS)
def test_capture_with_batch_mixing_matches_single_samples(name):
    model = nn.Sequential(make_conv(3, 3), wrap_in_convs(MIXING_LAYERS[name]()))
    graph, inputs = capture_with_batch(model)
    expected = [torch.cat([model(x[None]) for x in inputs])]
    graph_checks.assert_outputs_close(graph(inputs), expected)
    graph_checks.assert_outputs_close(graph_checks.round_trip_graph(graph)(inputs), expected)
    if name in ("range", "batch_size"):
        graph_checks.check_pruning(graph, [inputs])


def test_capture_with_mean_over_batch_keeps_channels_prunable():
    graph, _ = capture_with_batch(wrap_in_convs(MIXING_LAYERS["mean"]()))
    assert not graph.find_function_nodes(opaque.call)
    assert graph_checks.get_prunable_groups(graph) == {"first": (16, 1)}


def test_capture_with_scalar_output_returns_one_value_per_sample():
    model = nn.Sequential(make_conv(3, 4), wrap_function(torch.mean))
    graph, inputs = capture_with_batch(model)
    graph_checks.assert_outputs_close(graph(inputs), [torch.stack([model(x[None]) for x in inputs])])
