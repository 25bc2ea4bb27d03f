"""onnxruntime sessions on the host, including sessions that reproduce another target's numerics."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import InferenceSession

from slimc.errors import InputError
from slimc.targets.runtime import agent
from slimc.targets.spec import PORTABLE_WEIGHT_LIMIT, Machine, Target

WEIGHTED_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# This optimizer depends on the host's vector width, and discards layer names and sizes.
HOST_SPECIFIC_OPTIMIZERS = ("NchwcTransformer",)


class TemporaryStorageError(InputError):
    """onnxruntime's profile or optimized graph cannot be written to any temporary directory."""


def build_saturation_test_model() -> bytes:
    """Return a model that outputs true if sums of 255 * 127 do not saturate. No portable CPU flag reports this."""
    depth = 64
    tensors: dict[str, np.ndarray] = {
        "rows": np.full((4, depth), 255, np.uint8),
        "columns": np.full((depth, 16), 127, np.int8),
        "expected": np.array(255 * 127 * depth, np.int32),
    }
    graph = helper.make_graph(
        [
            helper.make_node("MatMulInteger", ["rows", "columns"], ["sums"]),
            helper.make_node("Equal", ["sums", "expected"], ["exact"]),
        ],
        "exact-sums",
        [],
        [helper.make_tensor_value_info("exact", TensorProto.BOOL, (4, 16))],
        [numpy_helper.from_array(value, name) for name, value in tensors.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7).SerializeToString()


def describe_host(threads: int) -> Machine:
    return Machine(**agent.describe_machine(threads, build_saturation_test_model()))


def open_session(model: bytes, threads: int = 1) -> InferenceSession:
    """Open a session with the same numerics as a default session on the host."""
    return agent.create_session(model, agent.create_session_options(threads))


def open_evaluation_session(model: bytes, target: Target, threads: int = 1) -> InferenceSession:
    """Open a session on the host that reproduces the outputs of `model` on `target`."""
    options = agent.create_session_options(threads)
    if (
        target.weight_limit > PORTABLE_WEIGHT_LIMIT
        and (host := describe_host(threads)).architecture == "x86-64"
        and not host.vnni
    ):
        options.add_session_config_entry("session.x64quantprecision", "1")
    if target.activation_type == "int8":
        model = convert_activations_to_uint8(onnx.load_from_string(model)).SerializeToString()
    return agent.create_session(model, options)


def optimize_graph(model: bytes, target: Target) -> onnx.ModelProto:
    """Return `model` as onnxruntime would fuse it on `target`."""
    return trace_graph(model, fuse_int8=target.architecture == "arm64", runs=0)[0]


def trace_graph(model: bytes, fuse_int8: bool, runs: int) -> tuple[onnx.ModelProto, list[list[dict[str, Any]]]]:
    """Return the fused graph and the profiler's events for each of its nodes."""

    def trace_into(directory: Path) -> tuple[onnx.ModelProto, list[list[dict[str, Any]]]]:
        options = agent.create_session_options(1)
        options.add_session_config_entry("session.qdqisint8allowed", str(int(fuse_int8)))
        options.optimized_model_filepath = str(directory / "optimized.onnx")
        events = agent.trace_model(model, options, runs, directory, HOST_SPECIFIC_OPTIMIZERS)
        return onnx.load(options.optimized_model_filepath), events

    try:
        return agent.run_in_temporary_directory(trace_into, len(model) + agent.PROFILE_BYTES)
    except agent.NoTemporaryStorageError as error:
        raise TemporaryStorageError(str(error)) from error


def convert_activations_to_uint8(model: onnx.ModelProto) -> onnx.ModelProto:
    """Convert int8 activations to uint8 in place, preserving real values. x86 has fast kernels only for uint8."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    weights = {node.input[1] for node in graph.node if node.op_type in WEIGHTED_OPS}
    raw_consumed = {name for node in graph.node if node.op_type != "DequantizeLinear" for name in node.input}
    raw_consumed |= {output.name for output in graph.output}
    nodes: list[onnx.NodeProto] = []
    unsigned: dict[str, str] = {}

    def add_constant(name: str, value: np.ndarray) -> str:
        graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def add_offset(source: str, result: str, offset: int, to: int) -> None:
        amount = add_constant(f"{result}/offset", np.array(offset, np.int32))
        nodes.append(helper.make_node("Cast", [source], [f"{result}/wide"], to=TensorProto.INT32))
        nodes.append(helper.make_node("Add", [f"{result}/wide", amount], [f"{result}/shifted"]))
        nodes.append(helper.make_node("Cast", [f"{result}/shifted"], [result], to=to))

    def as_unsigned(name: str) -> str:
        if name not in unsigned:
            unsigned[name] = f"{name}/uint8"
            if name in constants:
                shifted = numpy_helper.to_array(constants[name]).astype(np.int32) + 128
                add_constant(unsigned[name], np.asarray(shifted, np.uint8))
            else:
                add_offset(name, unsigned[name], 128, TensorProto.UINT8)
        return unsigned[name]

    for node in graph.node:
        converts = node.op_type in ("QuantizeLinear", "DequantizeLinear") and len(node.input) == 3
        signed = converts and node.input[2] in constants and constants[node.input[2]].data_type == TensorProto.INT8
        if not signed or (node.input[0] in constants and node.output[0] in weights):
            nodes.append(node)
            continue
        node.input[2] = as_unsigned(node.input[2])
        if node.op_type == "DequantizeLinear":
            node.input[0] = as_unsigned(node.input[0])
            nodes.append(node)
            continue
        name = node.output[0]
        node.output[0] = unsigned[name] = f"{name}/uint8"
        nodes.append(node)
        if name in raw_consumed:  # operators that consume the raw 8-bit tensor still need int8
            add_offset(unsigned[name], name, -128, TensorProto.INT8)
    del graph.node[:]
    graph.node.extend(nodes)
    return model
