"""Running passes in order: time allocation, verification and history."""

import logging
from collections.abc import Callable, Sequence

from slimc.cache.fingerprint import compute_fingerprint, is_slimc_instance
from slimc.errors import CompilerError, InputError
from slimc.ir.graph import Graph
from slimc.ir.quantization import is_quantized
from slimc.ir.verify import verify_graph
from slimc.passes.context import GraphPass, PassContext, PassInterrupted, append_history
from slimc.passes.quantization.accuracy_fallback import Rescue

logger = logging.getLogger(__name__)


class PassManager:
    """Runs passes before the context's deadline, and holds each to the pass contract.

    After Ctrl-C, `on_interrupt` gets a description of the best result so far and returns whether to finish with it.
    """

    def __init__(self, on_interrupt: Callable[[str], bool] | None = None) -> None:
        self._on_interrupt = on_interrupt
        self.later_passes: tuple[GraphPass, ...] = ()  # the plan's passes that have run since `fallbacks` last changed

    def run_plan(self, passes: Sequence[GraphPass], context: PassContext) -> Graph:
        """Run a plan on the original model. A late failure or an interrupt keeps the best result so far."""
        graph = context.original
        for index, step in enumerate(passes):
            try:
                result = self.apply(step, graph, _allocate_time(passes[index:], context))
            except PassInterrupted as interrupt:
                if self._on_interrupt is None or not self._on_interrupt(interrupt.description):
                    raise
                context.journal.close()  # so that the same command resumes from the interrupt
                context.note("The search was interrupted, so this is the best result that it had found by then.")
                result, context = interrupt.graph, context.limit_time(0)
            except Exception as error:
                if isinstance(error, InputError) or not (is_quantized(graph) and is_slimc_instance(step)):
                    raise
                context.note_failure(f"Pass {step.name}", error)
                continue
            keeps_fallbacks = result.provenance.fallbacks is graph.provenance.fallbacks
            self.later_passes = (*self.later_passes, step) if keeps_fallbacks else ()
            graph = result
        return graph

    def run(self, passes: Sequence[GraphPass], graph: Graph, context: PassContext) -> Graph:
        """Run `passes` in order, each within its share of the remaining time."""
        for index, step in enumerate(passes):
            graph = self.apply(step, graph, _allocate_time(passes[index:], context))
        return graph

    def list_alternatives(self, quantized: Graph, context: PassContext) -> list[Graph]:
        """Return the search's other checkpoints, each taken through the plan's later passes with no time to train."""
        passes, alternatives = [step for step in self.later_passes if not isinstance(step, Rescue)], []
        for fallback in quantized.provenance.fallbacks:
            if fallback.module in context.calibration_cache:
                try:
                    alternatives.append(self.run(passes, fallback, context.limit_time(0)))
                except Exception as error:
                    context.note_failure("Quantizing a checkpoint", error)
        return [graph for graph in alternatives if graph.history != quantized.history]

    def apply(self, step: GraphPass, graph: Graph, context: PassContext) -> Graph:
        """Run one pass, verify its result and append the pass to the result's history."""
        logger.debug("Running pass %s", step.as_dict())
        input_fingerprint = compute_fingerprint(graph)
        result = step.run(graph, context)
        if compute_fingerprint(graph) != input_fingerprint:
            raise InputError(f"Pass {step.name} modified its input graph. Edit and return graph.copy() instead.")
        if not isinstance(result, Graph):
            raise InputError(f"Pass {step.name} returned {type(result).__name__}. Return a graph from run().")
        if result.module is graph.module:
            return result
        try:
            verify_graph(result, context.original)
        except CompilerError as error:
            raise CompilerError(f"After pass {step.name}, {error}") from error
        return result if result.history != graph.history else append_history(result, step)


def _allocate_time(passes: Sequence[GraphPass], context: PassContext) -> PassContext:
    """Return the context for the first of `passes`, which gets its weight's fraction of the remaining time."""
    weight, *later_weights = (step.get_time_weight(context) for step in passes)
    return context.limit_time(context.seconds_left * weight / (weight + sum(later_weights)) if weight else None)
