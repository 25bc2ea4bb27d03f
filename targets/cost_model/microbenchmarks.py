"""Networks of random sizes that together cover every code path of the cost model."""

import math
from collections.abc import Iterator
from random import Random

import numpy as np
import onnx
from onnx import TensorProto

from slimc.targets.cost_model.onnx_builder import OnnxGraphBuilder, Value
from slimc.targets.spec import Target

# (spatial size, maximum width). Layers are chained, so that cache locality matches a real network.
STAGES = ((80, 48), (56, 96), (36, 128), (28, 192), (20, 256), (14, 384), (10, 320), (7, 640), (4, 320))
WIDE_STAGES = ((14, 768), (7, 1536))  # late layers, whose weights exceed the per-core cache
SHORT_STAGES = ((56, 64), (28, 128), (14, 256), (7, 384))


def generate_round(target: Target, seed: int) -> Iterator[onnx.ModelProto]:
    """Yield one set of microbenchmarks. `seed` determines their sizes."""
    rng = Random(seed)
    for side, max_width in STAGES:
        yield _build_convolutions(OnnxGraphBuilder(target), rng, side, max_width, integer=True)
    yield _build_convolutions(OnnxGraphBuilder(target), rng, *WIDE_STAGES[seed % 2], integer=True)
    for side, max_width in rng.sample(SHORT_STAGES, 2):
        yield _build_convolutions(OnnxGraphBuilder(target), rng, side, max_width, integer=False)
    for integer in (True, False):
        yield _build_stems(OnnxGraphBuilder(target), rng, integer)
        for side, max_width in rng.sample(SHORT_STAGES, 2):
            yield _build_pointwise_ops(OnnxGraphBuilder(target), rng, side, max_width, integer)
            yield _build_transformer(OnnxGraphBuilder(target), rng, integer)


def build_large_linear(target: Target) -> onnx.ModelProto:
    """Build linear layers whose weights exceed the per-core caches."""
    builder = OnnxGraphBuilder(target)
    x = builder.add_linear(builder.add_linear(builder.add_input(1, 4096, integer=True), 4096), 4096)
    return builder.build_model(builder.add_linear(builder.dequantize(x), 1000))


def build_small_conv_chain(target: Target, length: int) -> onnx.ModelProto:
    """Build `length` convolutions of a few microseconds each, to measure the profiler's per-node overhead."""
    builder = OnnxGraphBuilder(target)
    x = builder.add_input(1, 64, 12, 12, integer=True)
    for _ in range(length):
        x = builder.add_conv(x, 64)
    return builder.build_model(x)


def _sample_width(rng: Random, max_width: int, multiple: int = 16) -> int:
    return multiple * rng.randint(math.ceil(16 / multiple), max_width // multiple)


def _build_convolutions(
    builder: OnnxGraphBuilder, rng: Random, side: int, max_width: int, integer: bool
) -> onnx.ModelProto:
    x = builder.add_input(1, _sample_width(rng, max_width), side, side, integer=integer)
    repeats = 3 if side <= 14 else 1  # as in real networks, the late stages are long and fill the caches
    for multiple in (16, 16, 8, 16, 1, 16) * repeats if integer else (16, 8):
        x = builder.add_conv(x, _sample_width(rng, max_width, multiple))
        x = builder.add_conv(x, x.shape[1], rng.choice((3, 3, 3, 5, 7)), groups=x.shape[1])
        x = builder.add_conv(x, _sample_width(rng, max_width // rng.choice((1, 2, 3)), max(multiple, 8)))
        if rng.random() < 0.6:
            x = builder.add_conv(x, _sample_width(rng, min(max_width, 512), multiple), 3)
    groups = rng.choice((2, 4, 8, 16, 32))
    x = builder.add_conv(x, groups * max(4, _sample_width(rng, max_width) // groups // 4 * 4))
    x = builder.add_conv(x, x.shape[1], 3, groups=groups)
    x = builder.add_qdq_op("GlobalAveragePool", x, shape=(*x.shape[:2], 1, 1))
    x = builder.add_conv(builder.add_conv(x, _sample_width(rng, max_width, 2)), _sample_width(rng, 2 * max_width))
    return builder.build_model(
        builder.add_linear(builder.add_raw_op("Flatten", x, shape=x.shape[:2]), rng.choice((10, 100, 1000)))
    )


def _build_stems(builder: OnnxGraphBuilder, rng: Random, integer: bool) -> onnx.ModelProto:
    outputs = []
    for channels, size, stride in ((3, 3, 2), (3, 7, 2), (4, 3, 2), (4, 7, 2), (12, 2, 1), (12, 4, 1)):
        side = stride * rng.choice((32, 48, 64, 80))
        x = _add_resize(builder, builder.add_input(1, channels, 224, 224), side, "linear")
        x = builder.add_conv(builder.quantize(x) if integer else x, rng.choice((16, 24, 32, 48, 64)), size, stride)
        outputs.append(_add_pool(builder, x, "MaxPool", rng.choice((2, 3))))
    image = builder.add_input(1, 3, 2 * (half := rng.choice((48, 80, 112))), 2 * half)
    outputs.append(builder.add_raw_op("SpaceToDepth", image, shape=(1, 12, half, half), blocksize=2))
    for channels, side in ((3, rng.choice((96, 160, 224))), (_sample_width(rng, 128), rng.choice((14, 28, 56)))):
        outputs.append(_add_transpose(builder, builder.add_input(1, channels, side, side, integer=integer), 0, 2, 3, 1))
    return builder.build_model(*outputs)


def _add_resize(builder: OnnxGraphBuilder, x: Value, side: int, mode: str) -> Value:
    shape = (*x.shape[:2], side, side)
    return builder.add_raw_op("Resize", x, "", "", builder.add_constant(np.array(shape)), shape=shape, mode=mode)


def _add_pool(builder: OnnxGraphBuilder, x: Value, op: str, size: int) -> Value:
    side = (x.shape[2] - size) // 2 + 1
    run = builder.add_raw_op if op == "MaxPool" else builder.add_qdq_op
    return run(op, x, shape=(*x.shape[:2], side, side), kernel_shape=[size] * 2, strides=[2, 2])


def _add_int64_constant(builder: OnnxGraphBuilder, *values: int) -> str:
    return builder.add_constant(np.array(values, np.int64))


def _add_reshape(builder: OnnxGraphBuilder, x: Value, *shape: int) -> Value:
    return builder.add_raw_op("Reshape", x, _add_int64_constant(builder, *shape), shape=shape)


def _add_transpose(builder: OnnxGraphBuilder, x: Value, *order: int) -> Value:
    return builder.add_raw_op("Transpose", x, shape=tuple(x.shape[axis] for axis in order), perm=order)


def _build_pointwise_ops(
    builder: OnnxGraphBuilder, rng: Random, side: int, max_width: int, integer: bool
) -> onnx.ModelProto:
    width = _sample_width(rng, max_width)
    x = builder.add_conv(builder.add_input(1, 16, side, side, integer=integer), width)
    x = builder.add_qdq_op("Mul", x, y := builder.add_qdq_op("Sigmoid", x))
    x = builder.add_qdq_op("Add", x, y)
    gate = builder.add_qdq_op("GlobalAveragePool", x, shape=(1, width, 1, 1))
    x = builder.add_qdq_op("Add", builder.add_qdq_op("Mul", x, gate), gate)
    joined = builder.add_qdq_op("Concat", x, y, shape=(1, 2 * width, side, side), axis=1)
    bounds = [_add_int64_constant(builder, bound) for bound in (8, 8 + width, 1)]
    x = builder.add_raw_op("Slice", joined, *bounds, shape=x.shape)
    outputs = [
        builder.add_conv(
            builder.add_raw_op(
                "Pad", x, _add_int64_constant(builder, 0, 0, 0, 0, 0, 0, 1, 1), shape=(1, width, side + 1, side + 1)
            ),
            16,
        )
    ]
    others = builder.dequantize_with_half_scale(x), builder.dequantize_with_half_scale(y)
    outputs.append(
        builder.add_conv(builder.add_qdq_op("Concat", x, *others, shape=(1, 3 * width, side, side), axis=1), 16)
    )
    small = _add_pool(builder, x, "AveragePool", rng.choice((2, 3)))
    outputs += [builder.add_conv(_add_resize(builder, small, side, mode), 16) for mode in ("nearest", "linear")]
    outputs.append(builder.add_conv(_add_pool(builder, x, "MaxPool", 3), 16))
    if integer:
        table = builder.add_constant(np.arange(256).astype(builder.activation_type))
        indices = builder.add_node("Cast", [x.name], to=TensorProto.INT32)
        outputs.append(Value(builder.add_node("Gather", [table, indices]), x.shape, True))
        outputs.append(builder.add_raw_op("Clip", y, builder.add_constant(np.array(3, builder.activation_type))))
        outputs.append(builder.dequantize(joined))
    else:
        outputs += [builder.add_qdq_op(op, x) for op in ("Relu", "HardSigmoid", "Sqrt")]
        outputs.append(builder.add_qdq_op("ReduceSum", x, _add_int64_constant(builder, 2, 3), shape=gate.shape))
    return builder.build_model(*outputs)


def _build_transformer(builder: OnnxGraphBuilder, rng: Random, integer: bool) -> onnx.ModelProto:
    tokens, heads, depth = rng.choice((16, 49, 100, 196)), rng.randint(2, 6), rng.choice((16, 32, 64))
    width = heads * depth
    x = builder.add_input(tokens, width)
    outputs = []
    if builder.opset >= 17:
        affine = [builder.add_constant(np.ones(width, np.float32)) for _ in range(2)]
        x = builder.add_qdq_op("LayerNormalization", x, *affine)
        residual = builder.add_qdq_op("Add", builder.add_input(1, tokens, width), builder.add_input(1, tokens, width))
        outputs.append(builder.add_qdq_op("Relu", builder.add_qdq_op("LayerNormalization", residual, *affine)))
    x = builder.quantize(x) if integer else x
    query, key, value = (
        _add_transpose(builder, _add_reshape(builder, builder.add_linear(x, width), 1, tokens, heads, depth), *order)
        for order in ((0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3))
    )
    scores = builder.add_qdq_op(
        "Softmax", builder.add_qdq_op("MatMul", query, key, shape=(1, heads, tokens, tokens)), axis=-1
    )
    mixed = builder.add_qdq_op("MatMul", scores, value, shape=value.shape)
    x = builder.add_linear(_add_reshape(builder, _add_transpose(builder, mixed, 0, 2, 1, 3), tokens, width), 4 * width)
    outputs.append(builder.add_linear(builder.add_linear(x, _sample_width(rng, width + 16, 1)), width))
    outputs.append(builder.add_qdq_op("Erf", builder.dequantize(x)))
    outputs.append(builder.add_raw_op("Gather", x, builder.add_constant(np.arange(tokens)[::-1].copy())))
    outputs.append(_add_transpose(builder, _add_reshape(builder, x, tokens, 2, width, 2), 3, 1, 2, 0))
    return builder.build_model(*outputs)
