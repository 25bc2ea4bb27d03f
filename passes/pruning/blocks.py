"""Layer pruning: removing whole residual branches."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

from slimc.evaluation.evaluator import create_torch_runner
from slimc.ir.graph import Graph
from slimc.ir.nodes import get_first_input, get_operands, get_qualified_name
from slimc.ir.ops import elementwise
from slimc.passes.analysis.branches import find_branches
from slimc.passes.base import Pass
from slimc.passes.context import PassContext, append_history
from slimc.passes.pruning.sensitivity import create_training_evaluator


def remove_branches(graph: Graph, names: Collection[str]) -> Graph:
    """Return a copy of `graph` in which the branches listed in `names` are replaced by their shortcuts."""
    graph = graph.copy()
    for branch in find_branches(graph):
        if branch.name in names:
            node, side = branch.edge
            node.replace_all_uses_with(get_operands(node)[1 - side])
    # A ReLU that followed a removed sum may now follow another ReLU, and is then redundant.
    for node in graph.find_function_nodes(elementwise.relu):
        if get_first_input(node).target is elementwise.relu:
            node.replace_all_uses_with(get_first_input(node))
    return graph.recompile_and_infer_shapes()


@dataclass(frozen=True)
class RemoveBlocks(Pass):
    """Remove residual branches: `blocks`, named by their first layer, or the `count` least important."""

    name: ClassVar[str] = "remove-blocks"
    blocks: tuple[str, ...] = ()
    count: int | None = None

    def __post_init__(self) -> None:
        self.require(
            self.count is None or (self.count > 0 and not self.blocks),
            f"give either blocks or a count greater than 0, got blocks={list(self.blocks)} and count={self.count}",
        )

    def check(self, context: PassContext) -> None:
        if self.count is not None or not set(self.blocks) <= set(map(get_qualified_name, context.original.nodes)):
            self._validate_blocks(context.original)

    def _validate_blocks(self, graph: Graph) -> list[str]:
        available = [branch.name for branch in find_branches(graph)]
        unknown = sorted(set(self.blocks) - set(available))
        self.require(
            not unknown, f"blocks contains unknown names: {', '.join(unknown)}; valid names: {', '.join(available)}"
        )
        self.require(
            (self.count or 0) <= len(available),
            f"count = {self.count} is more than the model's {len(available)} residual blocks",
        )
        return available

    def run(self, graph: Graph, context: PassContext) -> Graph:
        available = self._validate_blocks(graph)
        if self.count is None:
            return remove_branches(graph, self.blocks) if self.blocks else graph
        evaluator, device_config = create_training_evaluator(graph, context), context.trainer.device_config
        available.sort(
            key=lambda name: (
                evaluator.evaluate_model(create_torch_runner(remove_branches(graph, [name]), device_config)).loss
            )
        )
        return append_history(
            remove_branches(graph, available[: self.count]), RemoveBlocks(tuple(available[: self.count]))
        )
