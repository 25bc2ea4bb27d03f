"""The search's checkpoints in the cache, for a later run with other limits."""

from typing import Any

from slimc.cache.journal import Journal
from slimc.ir.graph import Graph
from slimc.ir.serialization import deserialize_graph, serialize_graph
from slimc.passes.search.config import CONFIG
from slimc.passes.search.trials import Trial

_PLAIN_TYPES = (str, bool, int, float, type(None))


class CheckpointStore:
    """`identity` is all that decides which checkpoints a search may start from."""

    def __init__(self, journal: Journal, *identity: Any) -> None:
        self._journal, self._key = journal, journal.compute_key("checkpoints", identity)
        # Recorded in the journal, so that a resumed run does not take its own checkpoints for an earlier run's.
        self._entries = list(journal.replay_or_compute(self._key, lambda: journal.load_entry(self._key) or []))
        self.earlier_trials = {key: Trial(**fields) for key, fields in self._entries}

    def save_checkpoint(self, graph: Graph, trial: Trial) -> None:
        if (key := self._journal.compute_key("checkpoint", graph)) is None:
            return
        # The student format drops what a replay needs to give the same file: metadata, and the tensors' strides.
        layout, tensors = serialize_graph(graph)
        metadata = [{k: v for k, v in node.meta.items() if isinstance(v, _PLAIN_TYPES)} for node in graph.nodes]
        state = graph.module.state_dict()
        tensors = {name: state.get(name, tensor) for name, tensor in tensors.items()}
        self._journal.store_entry(key, [layout, tensors, metadata, graph.history])
        self._entries = [*self._entries, (key, vars(trial))][-CONFIG.max_stored_checkpoints :]
        self._journal.store_entry(self._key, self._entries)

    def load_checkpoint(self, key: str, search_input: Graph) -> Graph | None:
        """Return None if the cache has evicted the checkpoint."""
        if (entry := self._journal.load_entry(key)) is None:
            return None
        layout, tensors, metadata, history = entry
        graph = deserialize_graph(layout, tensors)
        for node, node_entry, node_metadata in zip(graph.nodes, layout["nodes"], metadata, strict=False):
            node.name = node_entry["name"]
            node.meta.update(node_metadata)
        graph.signature, graph.history, graph.provenance = (
            search_input.signature,
            tuple(history),
            search_input.provenance,
        )
        return graph.copy().recompile_and_infer_shapes()
