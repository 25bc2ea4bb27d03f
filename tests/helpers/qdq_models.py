"""Small QDQ models for the tests."""

import numpy as np

from slimc.targets.cost_model.onnx_builder import OnnxGraphBuilder
from slimc.targets.spec import Target, resolve_target

HOST = resolve_target("host")
IMAGE = {"input0": np.random.default_rng(0).normal(0, 2, (1, 3, 32, 32)).astype(np.float32)}


def build_classifier(target: Target = HOST, width: int = 64, integer: bool = True) -> bytes:
    """A stem, a pool on the 8-bit tensor, a residual block and a head."""
    builder = OnnxGraphBuilder(target)
    x = builder.add_input(1, 3, 32, 32)
    x = builder.add_conv(builder.quantize(x) if integer else x, width, 3, stride=2, name="stem")
    x = builder.add_raw_op("MaxPool", x, shape=(1, width, 8, 8), kernel_shape=[2, 2], strides=[2, 2])
    branch = builder.add_conv(
        builder.add_conv(x, width, 3, name="block.dense"), width, 3, groups=width, name="block.depthwise"
    )
    features = builder.add_qdq_op("Add", x, branch, name="block.add")
    x = builder.add_qdq_op("GlobalAveragePool", features, shape=(1, width, 1, 1), name="pool")
    logits = builder.add_linear(builder.add_raw_op("Flatten", x, shape=(1, width)), 10, name="head")
    return builder.build_model(builder.dequantize(logits), builder.dequantize(features)).SerializeToString()


def build_conv_stack(*names: str) -> bytes:
    """Build a chain of equally sized convolutions, one for each of `names`."""
    builder = OnnxGraphBuilder(HOST)
    x = builder.add_input(1, 64, 28, 28, integer=True)
    for name in names:
        x = builder.add_conv(x, 64, 3, name=name)
    return builder.build_model(x).SerializeToString()
