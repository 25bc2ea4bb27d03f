"""Sensitivity of a graph's outputs to its intermediate tensors, estimated from gradients."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from slimc.data import Batch, Samples
from slimc.evaluation.box_decoding import BoxDecoder
from slimc.evaluation.evaluator import compute_batch_size
from slimc.evaluation.tasks import Detection, Task
from slimc.ir.graph import Graph
from slimc.train.depthwise import FastDepthwise
from slimc.utils.torch_state import fork_seeded_rng

type Edge = tuple[Node, int]  # (consumer node, argument index)
_BATCH_ELEMENTS = 8 * 3 * 224 * 224


def sample_subset(samples: Samples, count: int, seed: int) -> Samples:
    return samples.select_subset(
        torch.randperm(len(samples), generator=torch.Generator().manual_seed(seed))[:count].numpy()
    )


def sample_batches(graph: Graph, samples: Samples, count: int, seed: int) -> Iterator[Batch]:
    subset, batch_size = sample_subset(samples, count, seed), compute_batch_size(graph, 64, _BATCH_ELEMENTS)
    for start in range(0, len(subset), batch_size):
        with fork_seeded_rng(seed + start):
            batch = subset.read_batch(range(start, min(start + batch_size, len(subset))))
        yield batch


def sample_inputs(graph: Graph, samples: Samples, count: int, seed: int) -> Iterator[tuple[Tensor, ...]]:
    return (batch.inputs for batch in sample_batches(graph, samples, count, seed))


def list_outgoing_edges(node: Node) -> list[Edge]:
    return [(user, position) for user in node.users for position, x in enumerate(user.args) if x is node]


def flatten_spatial_axes(x: Tensor, channel_axis: int) -> Tensor:
    """Reshape `x` to (samples, positions, channels)."""
    return x.movedim(channel_axis, -1).reshape(len(x), -1, x.shape[channel_axis])


class _EdgeRecorder(fx.Interpreter):
    def __init__(self, graph: Graph, edges: Collection[Edge]) -> None:
        super().__init__(graph.module)
        self.edge_values: dict[Edge, Tensor] = {}
        self._edges = set(edges)

    def fetch_args_kwargs_from_env(self, n: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
        arguments, options = super().fetch_args_kwargs_from_env(n)
        for position, x in enumerate(arguments):
            if (n, position) in self._edges:  # use an alias, so that its gradient covers only this edge
                self.edge_values[n, position] = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
        return tuple(self.edge_values.get((n, position), x) for position, x in enumerate(arguments)), options


def backpropagate_noise(
    graph: Graph, inputs: Sequence[Tensor], edges: Collection[Edge], bfloat16: bool = False, task: Task | None = None
) -> Iterator[tuple[Edge, Tensor, Tensor | None]]:
    """Backpropagate random signs from the outputs, and yield (edge, value, gradient or None) for each edge.

    The mean squared gradient estimates how much of an error on that edge reaches the outputs. `task` weights the output
    elements. If it is None, a graph with a detector signature gets detection weights and any other graph uniform
    weights.
    """
    if task is None:
        decoding = BoxDecoder.from_shapes(graph) if graph.signature.detector else None
        task = Task() if decoding is None else Detection(decoding)
    recorder = _EdgeRecorder(graph, edges)
    generator = torch.Generator().manual_seed(hash(float(inputs[0].sum().nan_to_num())) % 2**31)
    with torch.enable_grad():
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16), FastDepthwise():
            results = [output.float() for output in recorder.run(*inputs)]
        output_weights = task.compute_output_weights([result.detach() for result in results])
        differentiable = [
            (result, weight) for result, weight in zip(results, output_weights, strict=True) if result.requires_grad
        ]
        outputs = [result for result, _ in differentiable]
        noise = [torch.randn(result.shape, generator=generator).sign() * weight for result, weight in differentiable]
        values = list(recorder.edge_values.values())
        gradients: Sequence[Tensor | None] = [None] * len(values)
        if outputs and values:
            gradients = torch.autograd.grad(outputs, values, noise, allow_unused=True)
    for (edge, value), gradient in zip(recorder.edge_values.items(), gradients, strict=True):
        yield edge, value.detach().float(), None if gradient is None else gradient.float()
