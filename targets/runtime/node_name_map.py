"""Tracking of node names through onnxruntime's graph optimizations."""

import re

import onnx

_TAG = re.compile(r"slimc(\d+)n")


class NodeNameMap:
    """A copy of a model with tagged node and tensor names, and the mapping from tags to the original names.

    onnxruntime names a fused node after one of the nodes or tensors that it replaces, plus a suffix. Tags are preserved
    by that, are unique even if the original names are empty, and need no escaping in a profile.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self.tagged = onnx.ModelProto()
        self.tagged.CopyFrom(model)
        graph = self.tagged.graph
        self._names = [node.name or f"{node.op_type} {node.output[0]}" for node in graph.node]
        # A subgraph references outer tensors by name, so tensors cannot be renamed.
        has_subgraphs = any(attribute.HasField("g") for node in graph.node for attribute in node.attribute)
        tensors: dict[str, str] = {}
        for index, node in enumerate(graph.node):
            node.name = f"slimc{index}n"
            if not has_subgraphs:
                tensors |= {name: f"{node.name}{position}" for position, name in enumerate(node.output) if name}
                node.input[:] = [tensors.get(name, name) for name in node.input]
                node.output[:] = [tensors.get(name, name) for name in node.output]
        for value in (*graph.output, *graph.value_info):
            value.name = tensors.get(value.name, value.name)

    def get_original_name(self, executed_name: str) -> str:
        """Return the original name of `executed_name`, or onnxruntime's name for a node that it inserted."""
        tag = _TAG.search(executed_name)
        return self._names[int(tag[1])] if tag else re.sub(r"_token_\d+", "", executed_name)
