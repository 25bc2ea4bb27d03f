"""Adapters that capture a detector up to its raw head outputs and append box decoding as IR operators."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.fx import Node

from slimc.ir.graph import Graph
from slimc.ir.nodes import get_shape
from slimc.ir.ops import decoding, movement


class DetectorAdapter(nn.Module, ABC):
    """Returns the box map of each level, then the class logit map of each level. Layer names are preserved."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._modules = copy.copy(model._modules)
        vars(self)["original"] = model  # not a submodule, which would duplicate every layer name
        self.eval()

    original: Any

    @abstractmethod
    def append_decoding(self, graph: Graph) -> Graph:
        """Return `graph` extended from the raw head outputs to boxes and scores before NMS."""

    @abstractmethod
    def compute_decoding_error(self, graph: Graph, image: Tensor) -> float:
        """Return the relative error of `graph` against the original model on `image`, a batch of one."""


def append_call(graph: Graph, function: Callable[..., Tensor], *inputs: Node, **options: Any) -> Node:
    """Insert a call to `function` immediately before the output node."""
    return graph.insert_node(graph.nodes[-2], function, *inputs, **options)


def get_level_outputs(graph: Graph) -> list[tuple[Node, Node]]:
    level_count = len(graph.outputs) // 2
    return list(zip(graph.outputs[:level_count], graph.outputs[level_count:], strict=True))


def concat_anchor_rows(graph: Graph, maps: Sequence[Node], anchor_counts: Sequence[int]) -> Node:
    """Concatenate per-level `maps` into (N, A, values). `anchor_counts` is the anchors per cell of each level."""
    rows = [
        append_call(graph, decoding.anchor_rows, x, grid=get_shape(boxes)[2:], anchors=count)
        for x, (boxes, _), count in zip(maps, get_level_outputs(graph), anchor_counts, strict=True)
    ]
    return append_call(graph, movement.concat, *rows, axis=1)


def set_outputs(graph: Graph, outputs: Sequence[Node], **signature: Any) -> Graph:
    graph.nodes[-1].args = (tuple(outputs),)
    return Graph(graph.module, replace(graph.signature, **signature)).recompile_and_infer_shapes()
