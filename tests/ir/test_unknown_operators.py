"""An operator without a rule locks its input channels and is lowered by torch.onnx."""

import functools

import pytest
import torch
from torch import nn

from slimc.errors import InputError
from slimc.ir.ops import opaque
from slimc.targets.lowering.onnx_lowering import lower_to_onnx
from tests.helpers import graph_checks
from tests.helpers.nets import capture_with_inputs, make_conv, wrap_in_convs

FUNCTIONS = {
    "aten.cumsum.default": lambda x: x.cumsum(1),
    "aten.topk.default": lambda x: x.gather(1, x.topk(16, 1).indices.flip(1)),
    "aten.gt.Scalar": lambda x: torch.where(x > 0, x, torch.full_like(x, -1)),
}


@functools.cache
def capture_cached(operator):
    torch.manual_seed(0)
    return capture_with_inputs(nn.Sequential(make_conv(3, 3), wrap_in_convs(FUNCTIONS[operator]), make_conv(8, 4)))


@pytest.mark.parametrize("operator", FUNCTIONS)
def test_unknown_operator_locks_only_its_input_channels(operator):
    graph, inputs = capture_cached(operator)
    layer_name, reason = graph_checks.get_locks(graph)["1.first"]
    assert layer_name.startswith("1.middle.") and reason == f"slimc has no channel rule for {operator}"
    assert list(graph_checks.get_prunable_groups(graph)) == ["0", "1.last"]
    pruned = graph_checks.check_pruning(graph, inputs)
    graph_checks.assert_outputs_close(graph_checks.round_trip_graph(pruned)(*inputs), pruned(*inputs))
    graph_checks.check_int8_export(graph_checks.quantize_graph(pruned, inputs), inputs)


@pytest.mark.parametrize("operator", FUNCTIONS)
def test_unknown_operator_supports_dynamic_batch(operator):
    model = graph_checks.check_float_export(*capture_cached(operator), dynamic_batch=True)
    assert {node.domain for node in model.graph.node} == {""}


@pytest.mark.parametrize("dynamic_batch", [False, True])
def test_unknown_operator_is_lowered_at_target_opset(dynamic_batch):
    model = graph_checks.check_float_export(*capture_cached("aten.gt.Scalar"), graph_checks.X86_OPSET_13, dynamic_batch)
    assert [entry.version for entry in model.opset_import] == [13]


def test_operator_without_onnx_equivalent_raises_input_error():
    graph, _ = capture_with_inputs(wrap_in_convs(lambda x: torch.special.i0e(x)))
    with pytest.raises(InputError, match=r"middle\.special_i0e uses aten\.special_i0e.*other operators"):
        lower_to_onnx(graph, graph_checks.X86)


def test_opaque_call_rejects_non_operator_name():
    with pytest.raises(InputError, match="not a PyTorch operator"):
        opaque.call(op="load_library", arguments='[["missing.so"], {}]')
