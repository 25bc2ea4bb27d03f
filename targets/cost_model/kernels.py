"""The kernels that onnxruntime runs for a model, with the sizes that decide their cost."""

import math
from dataclasses import dataclass, replace
from typing import Any

import onnx
from onnx import helper, numpy_helper

from slimc.targets.runtime.node_name_map import NodeNameMap
from slimc.targets.runtime.sessions import trace_graph

_OPS_BY_KIND = {
    "conv": "Conv FusedConv ConvInteger ConvTranspose",
    "linear": "Gemm QGemm FusedGemm MatMul FusedMatMul MatMulInteger MatMulIntegerToFloat DynamicQuantizeMatMul",
    "add": "Add Sub Sum",
    "mul": "Mul Div",
    "clip": "Relu Clip Max Min Neg Abs",
    "sigmoid": "Sigmoid LeakyRelu Tanh Exp QuickGelu",
    "hard-sigmoid": "HardSigmoid HardSwish",
    "gelu": "Gelu BiasGelu FastGelu Erf",
    "softmax": "Softmax LogSoftmax",
    "norm": "LayerNormalization InstanceNormalization GroupNormalization",
    "skip-norm": "SkipLayerNormalization",
    "max-pool": "MaxPool NhwcMaxPool",
    "average-pool": "AveragePool",
    "global-pool": "GlobalAveragePool",
    "reduce": "ReduceMean ReduceSum ReduceMax ReduceL2 GlobalMaxPool",
    "quantize": "QuantizeLinear DynamicQuantizeLinear",
    "dequantize": "DequantizeLinear",
    "cast": "Cast",
    "resize": "Resize",
    "gather": "Gather",
    "concat": "Concat",
    "copy": "Slice Split Pad Tile Expand",
    "transpose": "Transpose",
    "fold": "SpaceToDepth DepthToSpace",
    "view": "Reshape Flatten Squeeze Unsqueeze Identity Shape",
}
_KINDS = {op: kind for kind, ops in _OPS_BY_KIND.items() for op in ops.split()}
_EIGHT_BIT = ("uint8", "int8")


@dataclass(frozen=True)
class Kernel:
    """One node of the fused graph. It writes `pixels` x `out_channels` values.

    Only `conv` and `linear` mix channels. The cost of every other kind is proportional to `out_channels`.
    """

    name: str
    kind: str
    in_channels: int
    out_channels: int
    groups: int = 1
    pixels: int = 1  # positions or rows; for a reduction, those that it reads
    window: int = 1  # taps of a filter or pool; for `matmul`, the length of each sum
    integer: bool = True
    span: int | None = None  # values that each inner loop handles; None where it runs along the channels
    rescaled: float = 0.0  # fraction of an int8 concat's values that is requantized instead of copied
    model_bytes: int = 0  # total size of the model's weights, which compete for the caches
    op: str = ""


@dataclass(frozen=True)
class _Tensor:
    dtype: str
    shape: tuple[int, ...]
    axis: int  # channel axis
    constant: bool = False
    scalar: float | None = None  # the value of a single-element constant

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        return max(1, self.shape[self.axis]) if self.shape else 1


def extract_kernels(model: onnx.ModelProto) -> list[Kernel]:
    """Return the kernels of a float or QDQ `model` in execution order, including conversions and transposes.

    This opens an onnxruntime session to fuse the graph, and runs it once to get the shapes.
    """
    names = NodeNameMap(model)
    optimized, events = trace_graph(names.tagged.SerializeToString(), fuse_int8=True, runs=1)
    graph = optimized.graph
    executed = {first["name"]: first["args"] for first, *_ in events}
    tensors = {constant.name: _describe_constant(constant) for constant in graph.initializer}
    for value in graph.input:
        tensor_type = value.type.tensor_type
        tensors.setdefault(
            value.name, _describe_tensor(tensor_type.elem_type, tuple(d.dim_value or 1 for d in tensor_type.shape.dim))
        )
    model_bytes = sum(len(constant.raw_data) for constant in graph.initializer)
    kernels = []
    for node in graph.node:
        inputs = [tensors[name] for name in node.input if name in tensors]
        outputs = [next(iter(entry.items())) for entry in executed.get(node.name, {}).get("output_type_shape", [])]
        if not inputs or not outputs:  # non-tensor values, such as sequences
            continue
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        for name, (dtype, shape) in zip(node.output, outputs, strict=False):
            tensors[name] = _Tensor(dtype, tuple(shape), _infer_channel_axis(node, attributes, inputs, len(shape)))
        result = tensors[node.output[0]]
        kernels.append(
            replace(
                _describe_kernel(node, attributes, inputs, result),
                name=names.get_original_name(node.name),
                model_bytes=model_bytes,
            )
        )
    return kernels


def _describe_constant(tensor: onnx.TensorProto) -> _Tensor:
    single = tensor.data_type == onnx.TensorProto.FLOAT and math.prod(tensor.dims) == 1
    scalar = numpy_helper.to_array(tensor).item() if single else None
    return replace(_describe_tensor(tensor.data_type, tuple(tensor.dims)), constant=True, scalar=scalar)


def _describe_tensor(data_type: int, shape: tuple[int, ...]) -> _Tensor:
    dtype = helper.tensor_dtype_to_np_dtype(data_type).name if data_type else ""
    return _Tensor(dtype, shape, _get_default_channel_axis(len(shape)))


def _get_default_channel_axis(rank: int) -> int:
    return 1 if rank >= 4 else rank - 1


def _get_kind(node: onnx.NodeProto) -> str:
    return _KINDS.get(node.op_type.removeprefix("QLinear"), "other")


def _infer_channel_axis(node: onnx.NodeProto, attributes: dict[str, Any], inputs: list[_Tensor], rank: int) -> int:
    if _get_kind(node) == "linear" or attributes.get("channels_last") or node.op_type == "NhwcMaxPool":
        return rank - 1
    if _get_kind(node) == "conv":
        return 1
    source = max(inputs, key=lambda tensor: (not tensor.constant, tensor.size))
    if "perm" in attributes:
        return attributes["perm"].index(source.axis)
    return source.axis if len(source.shape) == rank else _get_default_channel_axis(rank)


def _describe_kernel(
    node: onnx.NodeProto, attributes: dict[str, Any], inputs: list[_Tensor], result: _Tensor
) -> Kernel:
    kind, source = _get_kind(node), inputs[0]
    if node.op_type in ("QLinearConcat", "QLinearWhere"):
        source = result
    second = inputs[3 if node.op_type.startswith("Q") and len(inputs) > 3 else min(1, len(inputs) - 1)]
    integer = source.dtype in _EIGHT_BIT or (kind == "linear" and second.dtype in _EIGHT_BIT)
    extent = source if kind in ("global-pool", "reduce") or node.op_type == "Split" else result
    width = extent.channels
    kernel = Kernel("", kind, width, width, pixels=extent.size // width, integer=integer, op=node.op_type)

    if kind == "conv":
        groups, (filters, depth, *window) = attributes.get("group", 1), second.shape
        if node.op_type == "ConvTranspose":
            return replace(
                kernel, in_channels=filters, groups=groups, pixels=source.size // filters, window=math.prod(window)
            )
        return replace(kernel, in_channels=depth * groups, groups=groups, window=math.prod(window))
    if kind == "linear":
        depth = source.shape[-2 if attributes.get("transA") else -1]
        if second.constant:
            return replace(kernel, in_channels=depth)
        return replace(kernel, kind="matmul", window=depth, span=math.prod(result.shape[-2:]))
    if kind in ("max-pool", "average-pool"):
        return replace(kernel, window=math.prod(attributes["kernel_shape"]))
    if kind == "resize" and attributes.get("mode", b"nearest") != b"nearest":
        return replace(kernel, kind="interpolate")
    if kind == "transpose":
        return _describe_transpose(kernel, attributes.get("perm", range(len(source.shape))[::-1]), source)
    if kind == "gather":
        return replace(kernel, span=math.prod(source.shape[attributes.get("axis", 0) :][1:]))
    if kind in ("add", "mul"):
        return _set_span(kernel, _compute_broadcast_span(source.shape, second.shape), result)
    if node.op_type == "QLinearConcat":
        scale, parts = inputs[0].scalar, zip(inputs[2::3], inputs[3::3], strict=True)
        kernel = replace(
            kernel,
            rescaled=sum(x.size for x, input_scale in parts if input_scale.scalar != scale) / max(1, result.size),
        )
    if kind in ("concat", "copy", "softmax", "norm") and result.shape:
        return _set_span(kernel, math.prod(result.shape[attributes.get("axis", -1) :]), result)
    return kernel


def _set_span(kernel: Kernel, span: int, result: _Tensor) -> Kernel:
    along_channels = result.axis == len(result.shape) - 1 and span == result.channels
    return replace(kernel, span=None if along_channels else span)


def _compute_broadcast_span(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    """Return the number of trailing elements over which the broadcast pattern of the two shapes is constant."""
    rank = max(len(first), len(second))
    pairs = zip((1,) * (rank - len(first)) + first, (1,) * (rank - len(second)) + second, strict=True)
    span, pattern = 1, None
    for left, right in reversed([pair for pair in pairs if pair != (1, 1)]):
        if pattern not in (None, (left == 1, right == 1)):
            break
        span, pattern = span * max(left, right), (left == 1, right == 1)
    return span


def _describe_transpose(kernel: Kernel, permutation: list[int], source: _Tensor) -> Kernel:
    """Classify a transpose: block copy if the last axis is fixed, fast path if one axis moves, else elementwise."""
    order = [axis for axis in permutation if source.shape[axis] > 1]
    if order == sorted(order):
        return replace(kernel, kind="copy", span=source.size)
    block, rest = 1, list(permutation)
    while rest[-1] == len(rest) - 1:
        block *= source.shape[rest.pop()]
    if block > 1:
        return replace(kernel, kind="copy", span=block)
    others = ([axis for axis in rest if axis != moved] for moved in rest)
    return kernel if any(axes == sorted(axes) for axes in others) else replace(kernel, kind="shuffle")
