"""Graph verification and the relative-error formula."""

import math

import pytest
import torch
from torch import nn

from slimc.errors import CompilerError
from slimc.ir.array_error import compute_array_error
from slimc.ir.verify import compute_relative_error, verify_graph
from tests.helpers.nets import capture_with_inputs, make_conv, wrap_in_convs


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda graph: graph.module.first.bias.data.fill_(torch.nan), "first.bias contains NaN"),
        (lambda graph: graph.module.set_submodule("first", make_conv(3, 5)), "does not run: at last"),
        (lambda graph: graph.module.set_submodule("first", nn.Identity()), "first is not in the operator table"),
        (lambda graph: graph.module.set_submodule("last", make_conv(16, 9)), "inputs and outputs changed"),
    ],
)
def test_verify_graph_reports_cause_of_invalid_graph(corrupt, message):
    graph, _ = capture_with_inputs(wrap_in_convs(nn.ReLU()))
    corrupt(corrupted := graph.copy())
    with pytest.raises(CompilerError, match=message):
        verify_graph(corrupted, graph)


@pytest.mark.parametrize("convert", [lambda x: x, torch.Tensor.numpy], ids=["torch", "numpy"])
@pytest.mark.parametrize(
    ("values", "norm", "expected_error"),
    [
        ([-1.0, 3.0], "max", 1 / 4),
        ([8.0, 10.0], "max", 1 / 10),
        ([8.0, 10.0], "rms", 0.5**0.5 / 2),
        ([10.0, 10.0], "rms", 0.5**0.5 / 0.01),
    ],
)
def test_array_error_divides_norm_by_bounded_range(values, norm, expected_error, convert):
    expected = torch.tensor(values)
    actual = expected + torch.tensor([0.0, 1.0])
    assert compute_array_error(convert(actual), convert(expected), norm) == pytest.approx(expected_error)


def test_relative_error_reports_nan_and_shape_mismatch_in_any_output():
    ones = torch.ones(2)
    assert math.isnan(compute_relative_error([ones, ones * torch.nan], [ones, ones]))
    assert compute_relative_error([ones, ones[:1]], [ones, ones]) == math.inf
