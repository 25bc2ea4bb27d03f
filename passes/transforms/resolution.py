"""Lower a model's internal resolution while keeping its input and output shapes."""

import logging
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import fx
from torch.fx import Node

from slimc.ir.graph import Graph, is_feature_map
from slimc.ir.nodes import Shape, find_reachable_nodes, get_first_input, get_kwarg, get_module, get_shape
from slimc.ir.ops import movement, spatial
from slimc.ir.ops.layers import WEIGHTED_LAYERS
from slimc.ir.subgraph import find_input_resize, get_internal_resolution
from slimc.passes.base import Pass
from slimc.passes.context import PassContext

logger = logging.getLogger(__name__)

_RESIZES = (spatial.resize, spatial.resize_nearest)
_SIZE_MAPS = (*_RESIZES, spatial.max_pool, spatial.avg_pool, movement.pad, movement.pixel_shuffle)
_MIN_SIDE = 12


class _ShapeRewriter(fx.Interpreter):
    """Runs a graph at a new resolution, and updates the size arguments of its reshape and resize nodes."""

    def __init__(self, graph: Graph, fixed: set[Node]) -> None:
        super().__init__(graph.module)
        self._fixed = fixed
        self._map_sizes: dict[Shape, Shape] = {}

    def run_node(self, n: Node) -> Any:
        if n.target is movement.reshape:
            old, new, sizes = (
                get_shape(get_first_input(n)),
                self.env[get_first_input(n)].shape,
                list(get_kwarg(n, "sizes")),
            )
            for source_axes, target_axes in movement.match_reshape_axes(old, get_shape(n)):
                if len(target_axes) == 1 and sizes[target_axes[0]] > 0:
                    sizes[target_axes[0]] = math.prod(new[axis] for axis in source_axes)
                elif len(source_axes) == 1 and (
                    map_size := self._map_sizes.get(tuple(sizes[axis] for axis in target_axes))
                ):
                    if old[source_axes[0]] != new[source_axes[0]]:  # tokens reshaped back to their feature map
                        sizes[target_axes[0]], sizes[target_axes[1]] = map_size
                elif any(old[axis] != new[axis] for axis in source_axes):
                    raise RuntimeError("the new size of a split axis is unknown")
            n.update_kwarg("sizes", tuple(sizes))
        elif n.target in _RESIZES and n not in self._fixed:
            # Use the new size of the matching earlier feature map (as in a decoder), else keep the scale factor.
            sides = zip(
                get_kwarg(n, "size"),
                get_shape(get_first_input(n))[2:],
                self.env[get_first_input(n)].shape[2:],
                strict=True,
            )
            same_factor = tuple(max(1, round(out * new / old)) for out, old, new in sides)
            n.update_kwarg("size", self._map_sizes.get(get_kwarg(n, "size"), same_factor))
        elif (
            _is_spatial_crop(n)
            and self.env[get_first_input(n)].shape[get_kwarg(n, "axis")]
            != get_shape(get_first_input(n))[get_kwarg(n, "axis")]
        ):
            raise RuntimeError("a crop with fixed indices would select a different region")
        value = super().run_node(n)
        # Attention tensors also have four axes, so record only nodes known to produce feature maps.
        if (n.op in ("placeholder", "call_module") or n.target in _SIZE_MAPS) and is_feature_map(n):
            self._map_sizes[get_shape(n)[2:]] = tuple(value.shape[2:])
        return value


def resize_graph_input(graph: Graph, size: Shape) -> Graph | None:
    """Return a copy of `graph` that first resizes its input to `size`.

    Returns None if the model cannot run at `size`, or if its output shapes would change.
    """
    if len(graph.inputs) > 1 or not is_feature_map(graph.inputs[0]):
        return None
    graph, current_shape = graph.copy(), get_shape(_find_inserted_resize(graph) or graph.inputs[0])
    x = graph.inputs[0]
    if (old := _find_inserted_resize(graph)) is not None:
        old.replace_all_uses_with(x)
        graph.module.graph.erase_node(old)
    # Nearest-neighbor resizing is faster, but its aliasing costs more accuracy than the saved time recovers.
    input_node = graph.insert_on_output(x, spatial.resize, size=tuple(size), mode="bilinear", align_corners=False)
    input_node.meta.update(shape=current_shape, lowers_resolution=True)
    output_nodes = find_reachable_nodes(
        graph.outputs,
        lambda n: n.all_input_nodes,
        stop=lambda n: n.target in _RESIZES or isinstance(get_module(n), WEIGHTED_LAYERS),
    )
    try:
        with torch.no_grad():
            outputs = _ShapeRewriter(graph, {input_node, *output_nodes}).run(
                torch.zeros(graph.signature.input_shapes[0])
            )
    except (RuntimeError, IndexError, ValueError) as error:
        logger.debug("The model cannot run at resolution %s: %s", size, error)
        return None
    shapes_match = all(output.shape == get_shape(node) for output, node in zip(outputs, graph.outputs, strict=True))
    if tuple(size) == get_shape(x)[2:]:
        input_node.replace_all_uses_with(x)
    return graph.recompile_and_infer_shapes() if shapes_match else None


def _find_inserted_resize(graph: Graph) -> Node | None:
    input_node = find_input_resize(graph)
    return input_node if input_node is not None and input_node.meta.get("lowers_resolution") else None


def _is_spatial_crop(node: Node) -> bool:
    """Return whether `node` selects rows or columns by index, which depends on the resolution."""
    if node.target not in (movement.narrow, movement.take) or not is_feature_map(node) or get_kwarg(node, "axis") < 2:
        return False
    return node.target is movement.take or get_kwarg(node, "stop") is not None or get_kwarg(node, "start") > 1


def list_lower_resolutions(graph: Graph, fine_steps: bool = False) -> list[Shape]:
    """Return the resolutions below the current one in descending order, aligned to the model's strides.

    `fine_steps` halves the spacing.
    """
    input_size, current_size = graph.signature.input_shapes[0][2:], get_internal_resolution(graph)
    if len(input_size) != 2:
        return []
    step = max(2, 2 ** round(math.log2(min(input_size) / 14)))
    sides = range((min(current_size) - 1) // step * step, max(_MIN_SIDE, min(input_size) // 6) - 1, -step)
    # Odd multiples do not divide by the total stride, so use them only where even multiples are far apart.
    short_sides = [
        short_side for short_side in sides if fine_steps or short_side < 8 * step or short_side // step % 2 == 0
    ]
    return [
        tuple(step * round(side * short_side / min(input_size) / step) for side in input_size)
        for short_side in short_sides
    ]


@dataclass(frozen=True)
class LowerResolution(Pass):
    """Resize the input to `size` (height, width) inside the graph."""

    name: ClassVar[str] = "lower-resolution"
    size: tuple[int, int]

    def check(self, context: PassContext) -> None:
        self.require(not context.constraints.keep_resolution, "--keep-resolution forbids it; drop one of the two")
        input_size = context.original.signature.input_shapes[0][2:]
        is_valid = len(input_size) == 2 and all(
            0 < side <= max_side for side, max_side in zip(self.size, input_size, strict=True)
        )
        self.require(is_valid, f"size must be positive and at most the input size {input_size}, got {self.size}")

    def run(self, graph: Graph, context: PassContext) -> Graph:
        resized = resize_graph_input(graph, self.size)
        self.require(
            resized is not None, f"the model cannot produce the same output shapes at size {self.size}; remove the pass"
        )
        assert resized is not None
        return resized
