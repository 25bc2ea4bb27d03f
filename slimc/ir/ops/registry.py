"""The operator table: the channel rule, quantization rule and ONNX lowering of each operator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol

from torch import Tensor
from torch.fx import Node

from slimc.ir.channel_propagation import Axes, ChannelPropagator
from slimc.ir.nodes import get_first_input, get_module


class Precision(Enum):
    FLOAT = "float"  # onnxruntime has no integer kernel for it
    INTEGER = "integer"  # its inputs are quantized so that it runs on an integer kernel
    INTEGER_IF_QUANTIZED = "integer_if_quantized"  # integer kernel if its inputs are already 8-bit; own output scale
    PASS_THROUGH = "pass_through"  # runs directly on quantized values


class Builder(Protocol):
    """The interface through which a lowering emits ONNX nodes. Values are identified by name."""

    opset: int
    forms: Mapping[str, str]  # operator implementations of the int8 model; empty for a float model
    older_runtime: bool  # the target specifies an onnxruntime version
    on_codes: bool  # the current operator runs directly on quantized values
    on_integer_kernel: bool  # the current operator is between DequantizeLinear and QuantizeLinear, to be fused

    def get_input(self, argument: Any, negated: bool = False) -> str:
        """Return the value of `argument`, a node or a number, in the data type that the current operator needs."""

    def get_stored(self, node: Node) -> str:
        """Return the value of `node` without conversion, whether it is 8-bit or float."""

    def emit_op(self, op_type: str, *inputs: str, **attributes: Any) -> str: ...

    def emit_multi_output_op(self, op_type: str, outputs: int, *inputs: str, **attributes: Any) -> list[str]:
        """Emit an ONNX node with several outputs and return their names."""

    def emit_ints(self, values: int | Sequence[Any]) -> str: ...

    def emit_tensor(self, value: Tensor | float) -> str: ...

    def emit_level(self, value: float) -> str:
        """Return `value` as a constant, quantized if the current operator runs directly on quantized values."""

    def emit_weights(self) -> list[str]:
        """Return the weight and bias of the current layer, stored as integers if the layer is quantized."""

    def emit_reduce(self, op_type: str, value: str, axes: Sequence[int], keepdim: bool) -> str: ...

    def emit_shape(self, like: str, sizes: Sequence[int]) -> str:
        """Return `sizes` as a shape tensor whose first element is the batch size of `like`."""

    def emit_exported(self, node: Node) -> str:
        """Lower `node` with `torch.onnx`."""


# (node, axis, stop=None) -> how many indices the first `stop` (default: all) of `axis` become after resizing.
type WidthFunction = Callable[..., int]


@dataclass(frozen=True)
class Op:
    name: str
    propagate_channels: Callable[[ChannelPropagator, Node], Axes]
    lower: Callable[[Builder, Node], str]
    precision: Precision = Precision.FLOAT
    resize: Callable[[Node, WidthFunction], None] | None = None  # updates the stored sizes after a channel resize
    pointwise: bool = False  # unary and elementwise
    saturation_bounds: tuple[float | None, float | None] = (None, None)  # the output is constant beyond these inputs


OPS: dict[Any, Op] = {}  # keyed by function or module class


class OperatorDecorator(Protocol):
    def __call__[F: Callable[..., Tensor]](self, function: F, /) -> F: ...


def register_operator(
    propagate_channels: Callable[[ChannelPropagator, Node], Axes],
    lower: Callable[[Builder, Node], str],
    *rest: Any,
    **traits: Any,
) -> OperatorDecorator:
    """Return a decorator that adds a function, the operator's PyTorch implementation, to `OPS`."""

    def register[F: Callable[..., Tensor]](function: F) -> F:
        OPS[function] = Op(function.__name__, propagate_channels, lower, *rest, **traits)
        return function

    return register


def get_op(node: Node) -> Op | None:
    """Return the `OPS` entry of `node`, or None for inputs, constants and the output."""
    return OPS.get(type(get_module(node)) if node.op == "call_module" else node.target)


def propagate_same_channels(propagator: ChannelPropagator, node: Node) -> Axes:
    return propagator.get_axes(get_first_input(node))


def as_onnx(op_type: str, **attributes: Any) -> Callable[[Builder, Node], str]:
    """Return a lowering that emits one `op_type` node on the operator's inputs."""
    return lambda b, node: b.emit_op(op_type, *map(b.get_input, node.args), **attributes)
