"""The input shapes at which a model is timed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import onnx

from slimc.errors import InputError
from slimc.targets.latency.providers import InputShapes

type Shape = tuple[int, ...]
type DeclaredShape = tuple[int | str, ...]  # a string is a symbolic dimension, and "?" an unnamed one

# Symbols that show that the leading axis is not the batch, as in a sequence-first or an unbatched input.
_EXTENT_SYMBOL = re.compile(r"seq|len|time|frame|token|sample|height|width|^[hwtl]$", re.IGNORECASE)


@dataclass(frozen=True)
class ShapedModel:
    """A serialized model, and the shape of each of its inputs in graph order."""

    content: bytes
    shapes: InputShapes
    frame_inputs: frozenset[str]  # inputs of uint8 NHWC images, as in a file compiled with --uint8-input

    @classmethod
    def resolve(cls, content: bytes, requested: Sequence[Shape], description: str) -> Self:
        """Use `requested`, which is empty or has one shape per input. Only a symbolic batch defaults to 1."""
        graph = onnx.load_from_string(content).graph
        constants = {tensor.name for tensor in graph.initializer}
        inputs = [value for value in graph.input if value.name not in constants]
        if requested and len(requested) != len(inputs):
            raise InputError(
                f"{description} has {len(inputs)} input(s), but --input-shape gives {len(requested)}. "
                f"Give one for each of: {', '.join(value.name for value in inputs)}."
            )
        shapes = {
            value.name: _resolve_shape(value, requested[index] if requested else None, description)
            for index, value in enumerate(inputs)
        }
        byte_inputs = (value.name for value in inputs if value.type.tensor_type.elem_type == onnx.TensorProto.UINT8)
        return cls(content, shapes, frozenset(name for name in byte_inputs if len(shapes[name]) == 4))

    def has_same_shapes(self, other: ShapedModel) -> bool:
        """Compare by position. uint8 NHWC frames equal an NCHW input of the same image size."""
        return list(self.shapes.values()) == list(other.shapes.values()) or self._list_nchw() == other._list_nchw()

    def _list_nchw(self) -> list[Shape]:
        return [
            (shape[0], shape[3], *shape[1:3]) if name in self.frame_inputs else shape
            for name, shape in self.shapes.items()
        ]


def format_shapes(shapes: InputShapes) -> str:
    return ", ".join(f"{name} {_format_shape(shape)}" for name, shape in shapes.items()) or "none"


def _format_shape(shape: DeclaredShape) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _read_declared_shape(value: onnx.ValueInfoProto) -> DeclaredShape | None:
    """Return None if the rank is unknown."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    dimensions = value.type.tensor_type.shape.dim
    return tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in dimensions)


def _find_batch_axis(declared: DeclaredShape) -> int | None:
    for axis, size in enumerate(declared):
        if "batch" in str(size).lower():
            return axis
    if len(declared) > 1 and not _EXTENT_SYMBOL.search(str(declared[0])):
        return 0
    return 0 if declared in (("N",), ("B",)) else None


def _resolve_shape(value: onnx.ValueInfoProto, requested: Shape | None, description: str) -> Shape:
    subject = f"Input '{value.name}' of {description}"
    if not value.type.HasField("tensor_type"):
        raise InputError(f"{subject} is not a tensor. slimc bench generates only tensors.")
    declared = _read_declared_shape(value)
    if declared == ():  # an empty shape cannot be written on the command line
        return ()
    if requested is not None:
        if declared and (
            len(declared) != len(requested)
            or any(isinstance(size, int) and size != given for size, given in zip(declared, requested, strict=True))
        ):
            raise InputError(
                f"{subject} has shape {_format_shape(declared)}, which does not admit {_format_shape(requested)}. "
                "Correct --input-shape."
            )
        return requested
    advice = "Latency depends on the size: give --input-shape for each input, or input_shapes in a suite."
    if declared is None:
        raise InputError(f"{subject} declares no shape. {advice}")
    batch_axis = _find_batch_axis(declared)
    if any(isinstance(size, str) and axis != batch_axis for axis, size in enumerate(declared)):
        raise InputError(f"{subject} has the symbolic shape {_format_shape(declared)}. {advice}")
    return tuple(size if isinstance(size, int) else 1 for size in declared)
