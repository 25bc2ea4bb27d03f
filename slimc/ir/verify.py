"""Verification of a graph's normal form, and the relative error between two sets of outputs."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from slimc.errors import CompilerError
from slimc.ir.array_error import compute_array_error
from slimc.ir.graph import Graph
from slimc.ir.groups import find_groups
from slimc.ir.nodes import get_qualified_name, get_shape
from slimc.ir.ops import get_op

EXACT_TOLERANCE = 1e-4  # maximum relative error of an exact transformation


def compute_relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the maximum of `compute_array_error` over the outputs, computed in float64.

    The result is infinite if a shape differs, and NaN if any output contains NaN.
    """
    errors = []
    for actual_output, expected_output in zip(actual, expected, strict=True):
        if actual_output.shape != expected_output.shape:
            return float("inf")
        errors.append(compute_array_error(actual_output.detach().double(), expected_output.detach().double()))
    return float(np.max(errors))


def compute_normalized_deviation(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest RMS error of a float output, in standard deviations of its `expected` values."""
    deviations = [0.0]
    for actual_output, expected_output in zip(actual, expected, strict=True):
        if expected_output.is_floating_point() and expected_output.numel() > 1:
            values = expected_output.detach().float()
            spread = values.std().clamp(min=EXACT_TOLERANCE * float(values.abs().max()) + 1e-12)
            deviations.append(float((actual_output.detach() - values).square().mean().sqrt() / spread))
    return float(np.max(deviations))


def select_sample(batch: Tensor, single: Tensor, index: int = 0) -> Tensor:
    """Return sample `index` of `batch`. `single` is the same tensor at batch size 1.

    The batch axis is the one whose size differs. If the ranks differ, as after `squeeze()`, it is axis 0.
    """
    if batch.dim() != single.dim():
        return batch[index].reshape(single.shape) if batch.dim() and batch[0].numel() == single.numel() else batch
    sizes = zip(single.shape, batch.shape, strict=True)
    return batch[
        tuple(slice(None) if size == total else slice(index * size, (index + 1) * size) for size, total in sizes)
    ]


def verify_graph(graph: Graph, original: Graph | None = None) -> None:
    """Raise `CompilerError` unless `graph` is well formed and has the input and output shapes of `original`."""
    try:
        graph.module.graph.lint()
        for node in graph.nodes:
            if node.op in ("call_module", "call_function", "call_method") and get_op(node) is None:
                raise CompilerError(f"{get_qualified_name(node)} is not in the operator table")
        for name, parameter in graph.module.named_parameters():
            if not parameter.isfinite().all():
                raise CompilerError(f"{name} contains NaN or infinity")
        graph.recompile_and_infer_shapes()
    except RuntimeError as error:
        raise CompilerError(f"the graph does not run: {error}") from error
    for binding in find_groups(graph).bindings:
        if binding.tensor.shape[binding.dim] != len(binding.labels):
            raise CompilerError(
                f"a weight of {get_qualified_name(binding.node)} has size {binding.tensor.shape[binding.dim]} "
                f"in dimension {binding.dim}, but the channel analysis expects {len(binding.labels)}"
            )
    if original is not None and (expected_shapes := _get_io_shapes(original)) != (
        actual_shapes := _get_io_shapes(graph)
    ):
        raise CompilerError(f"the shapes of the inputs and outputs changed from {expected_shapes} to {actual_shapes}")


def _get_io_shapes(graph: Graph) -> list[tuple[int, ...]]:
    return [get_shape(node) for node in (*graph.inputs, *graph.outputs)]
