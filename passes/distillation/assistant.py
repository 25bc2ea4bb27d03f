"""Teacher-assistant distillation."""

from dataclasses import dataclass
from typing import ClassVar

from slimc.ir.graph import Graph
from slimc.passes.base import Pass
from slimc.passes.context import PassContext, append_history
from slimc.passes.rewrites.fold import fold_constants
from slimc.train.teacher import Teacher


@dataclass(frozen=True)
class Assistant(Pass):
    """Make the current model the teacher of the passes that follow."""

    name: ClassVar[str] = "assistant"
    cache: bool = True  # if false, a classifier's teacher runs on every augmented crop

    def run(self, graph: Graph, context: PassContext) -> Graph:
        trainer, folded = context.trainer, fold_constants(graph.copy()).recompile_and_infer_shapes()
        trainer.teacher = Teacher(folded, context.data.train, trainer.task, trainer.device_config, self.cache)
        # The history of a shallower cut would lack this pass, and so replay with another teacher.
        return append_history(graph, self).with_provenance(shallower_cuts=())
