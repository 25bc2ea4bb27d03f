"""Assertions that apply to any graph: pruning, serialization, and float and int8 export."""

import json
from collections import Counter

import onnx
import torch

from benchmarks.oracles import measure_simulation_error, run_masked, select_random_channels
from slimc.ir.channel_resize import prune_channels
from slimc.ir.groups import find_groups
from slimc.ir.serialization import deserialize_graph, serialize_graph
from slimc.ir.verify import EXACT_TOLERANCE, compute_relative_error, verify_graph
from slimc.passes.int8.autotune import quantize_with_placeholder_scales
from slimc.passes.quantization.calibrate import calibrate_graph
from slimc.targets.lowering.onnx_lowering import ExportOptions, lower_to_onnx
from slimc.targets.runtime.batch_inference import build_input_feed
from slimc.targets.runtime.fusion import find_float_layers
from slimc.targets.runtime.sessions import open_session, optimize_graph
from slimc.targets.spec import resolve_target

X86, ARM = resolve_target("x86-64"), resolve_target("arm64")
X86_OPSET_13 = X86.model_copy(update={"opset": 13})
TARGETS = {"uint8": X86, "int8": ARM}


def assert_outputs_close(actual, expected, description="outputs"):
    error = compute_relative_error([x.detach() for x in actual], [x.detach() for x in expected])
    assert error <= EXACT_TOLERANCE, f"{description} differ by {error:.2g}"


def run_onnx_model(model, inputs):
    onnx.checker.check_model(model)
    return [
        torch.from_numpy(y) for y in open_session(model.SerializeToString()).run(None, build_input_feed(model, inputs))
    ]


def check_float_export(graph, inputs, target=X86, dynamic_batch=False):
    model = lower_to_onnx(graph, target, ExportOptions(dynamic_batch=dynamic_batch, before_nms=True))
    for count in (1, 2, 5) if dynamic_batch else (1,):
        batch = [x[:count] for x in inputs]
        assert_outputs_close(run_onnx_model(model, batch), graph(*batch), "ONNX and PyTorch outputs")
    return model


def check_pruning(graph, inputs, seed=0):
    """Prune half of every prunable group, compare with the masked graph, and return the pruned graph."""
    kept = select_random_channels(graph, 0.5, seed)
    pruned = prune_channels(graph, kept)
    verify_graph(pruned, graph)
    assert pruned.parameter_count < graph.parameter_count
    assert_outputs_close(pruned(*inputs), run_masked(graph, kept, inputs), "pruned and masked outputs")
    check_float_export(pruned, inputs)
    return pruned


def round_trip_graph(graph):
    layout, tensors = serialize_graph(graph)
    return deserialize_graph(json.loads(json.dumps(layout)), {name: tensor.clone() for name, tensor in tensors.items()})


def quantize_graph(graph, inputs, target=X86, implementations=None, float_layer_names=()):
    quantized = quantize_with_placeholder_scales(graph, target, implementations or {}, float_layer_names)
    calibrate_graph(quantized, [inputs])
    return quantized


def check_int8_export(quantized, inputs, target=X86, float_count=0):
    """Check the int8 export, and return the count of each operator type in onnxruntime's optimized graph."""
    model = lower_to_onnx(quantized, target)
    onnx.checker.check_model(model)
    assert len(find_float_layers(model, target)) == float_count
    error, tolerance = measure_simulation_error(quantized, model, target, inputs)
    assert error <= tolerance
    return Counter(node.op_type for node in optimize_graph(model.SerializeToString(), target).graph.node)


def get_prunable_groups(graph):
    """Return (unit count, channels per unit) by group name."""
    return {group.name: (group.size, group.unit_channels) for group in find_groups(graph).prunable_groups}


def get_locks(graph):
    return {group.name: group.lock for group in find_groups(graph).locked_groups}
