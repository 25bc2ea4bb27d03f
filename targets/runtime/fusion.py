"""Detection of layers that onnxruntime leaves in float after fusing an int8 model."""

import onnx

from slimc.targets.runtime.sessions import optimize_graph
from slimc.targets.spec import Target

FLOAT_LAYERS = frozenset({"Conv", "FusedConv", "NhwcFusedConv", "ConvTranspose", "Gemm", "FusedGemm"})


def find_float_layers(model: onnx.ModelProto, target: Target) -> list[str]:
    """Return the names of the Conv and Gemm nodes that would run in float on `target`."""
    fused = optimize_graph(model.SerializeToString(), target)
    return [node.name for node in fused.graph.node if node.op_type in FLOAT_LAYERS]
