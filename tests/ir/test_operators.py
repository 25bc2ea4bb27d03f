"""Every ATen rule and table entry against PyTorch. The cases of a category share one model to limit export time."""

import functools

import pytest
import torch
from torch import nn

from slimc.frontend.capture import capture_model
from slimc.frontend.rules import RULES
from slimc.ir.nodes import get_qualified_name
from slimc.ir.ops import OPS, decoding, get_op, layers, opaque
from slimc.ir.quantization import INTEGER_LAYERS, FakeQuantize
from slimc.ir.verify import EXACT_TOLERANCE, compute_relative_error
from slimc.targets.lowering.onnx_lowering import ExportOptions, lower_to_onnx
from tests.helpers import graph_checks
from tests.helpers.nets import Net, make_conv, wrap_function
from tests.ir.aten_cases import CASES_BY_CATEGORY

INPUT_SHAPE = (4, 6, 6)
each_category = pytest.mark.parametrize("category", CASES_BY_CATEGORY)


@functools.cache
def capture_cases(category):
    """Capture one model in which each case is between its own convolution and linear layer, with a named output."""
    torch.manual_seed(0)
    x, cases = torch.randn(5, *INPUT_SHAPE), nn.ModuleDict()
    for index, (name, function) in enumerate(CASES_BY_CATEGORY[category]):
        width = function(torch.zeros(1, 8, 6, 6)).numel()
        cases[f"{name}_{index}"] = nn.Sequential(
            make_conv(4, 8, 1), wrap_function(function), nn.Flatten(), nn.Linear(width, 4)
        )
    model = Net(lambda m, x: {name: case(3 * x) for name, case in m.cases.items()}, cases=cases)
    with torch.no_grad():
        return capture_model(model, [(1, *INPUT_SHAPE)]), [x], model(x)


def find_mismatches(outputs, expected):
    pairs = zip(outputs, expected.items(), strict=True)
    return [
        name
        for actual_output, (name, expected_output) in pairs
        if not compute_relative_error([actual_output.detach()], [expected_output]) <= EXACT_TOLERANCE
    ]


def test_every_rule_and_table_entry_has_a_case():
    assert {name for cases in CASES_BY_CATEGORY.values() for name, _ in cases} == set(RULES)
    used = {get_op(node) for category in CASES_BY_CATEGORY for node in capture_cases(category)[0].nodes}
    detectors = {decoding.distance_boxes, decoding.offset_boxes, decoding.anchor_rows}  # covered by the detector tests
    unused = {key for key, op in OPS.items() if op not in used}
    assert unused == {opaque.call, FakeQuantize, *layers.FROZEN_BATCH_NORMS, *INTEGER_LAYERS.values(), *detectors}


@each_category
def test_captured_graph_matches_pytorch_without_unknown_operators(category):
    graph, inputs, expected = capture_cases(category)
    assert [get_qualified_name(node) for node in graph.find_function_nodes(opaque.call)] == []
    assert find_mismatches(graph(*inputs), expected) == []
    assert find_mismatches(graph_checks.round_trip_graph(graph)(*inputs), expected) == []


@each_category
@pytest.mark.parametrize("target", [graph_checks.X86, graph_checks.X86_OPSET_13], ids=["opset17", "opset13"])
def test_float_model_matches_pytorch(category, target):
    graph, inputs, expected = capture_cases(category)
    assert (
        find_mismatches(
            graph_checks.run_onnx_model(lower_to_onnx(graph, target, ExportOptions(dynamic_batch=True)), inputs),
            expected,
        )
        == []
    )


@each_category
def test_pruned_case_matches_masked_graph(category):
    graph, inputs, _ = capture_cases(category)
    assert {name: lock for name, lock in graph_checks.get_locks(graph).items() if name.endswith(".0")} == {}
    graph_checks.check_pruning(graph, inputs)


@each_category
@pytest.mark.parametrize("activation_type", graph_checks.TARGETS)
def test_int8_model_matches_simulation(category, activation_type):
    graph, inputs, _ = capture_cases(category)
    target = graph_checks.TARGETS[activation_type]
    # A transposed convolution has an integer implementation only if it upsamples both axes by exactly its stride.
    uneven = sum(name.startswith("conv_transpose") for name, _ in CASES_BY_CATEGORY[category])
    graph_checks.check_int8_export(
        graph_checks.quantize_graph(graph, inputs, target), inputs, target, float_count=uneven
    )
