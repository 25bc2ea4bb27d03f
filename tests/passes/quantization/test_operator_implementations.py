"""The kernels that onnxruntime fuses each operator into, with uint8 and int8 activations."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from slimc.ir.nodes import get_module
from slimc.ir.verify import compute_relative_error
from slimc.passes.int8.autotune import IMPLEMENTATION_CHOICES, apply_implementations
from tests.helpers import graph_checks
from tests.helpers.nets import (
    Attention,
    Net,
    capture_with_inputs,
    make_classifier_head,
    make_conv,
    make_conv_bn,
    make_residual,
    make_token_block,
    wrap_function,
    wrap_in_convs,
)

each_target = pytest.mark.parametrize("target", graph_checks.TARGETS.values(), ids=graph_checks.TARGETS)
DATA_MOVEMENT_OPS = {"Transpose", "Reshape", "Pad", "Slice", "SpaceToDepth", "Identity"}
BOUNDARY_OPS = {"QuantizeLinear": 1, "DequantizeLinear": 1}


def make_binary_net(function, after=16):
    return wrap_in_convs(
        Net(lambda m, x: function(x, m.other(x)), other=make_conv(16, 16, dilation=2, padding=2)), after=after
    )


def make_pooled_net(function):
    return wrap_in_convs(lambda x: function(F.max_pool2d(x, 2)))


# (model factory, expected kernels other than convolutions and data movement)
FUSIONS = {
    "conv-bn-relu-add": (lambda: wrap_in_convs(make_residual(make_conv_bn(16, 16), nn.ReLU())), {"QLinearAdd"}),
    "relu6": (lambda: wrap_in_convs(lambda x: F.relu6(8 * x)), set()),
    "hardtanh": (lambda: wrap_in_convs(lambda x: F.hardtanh(8 * x, -1, 2)), set()),
    "lone-relu": (lambda: make_pooled_net(F.relu), {"NhwcMaxPool", "Clip"}),
    "lone-norm": (lambda: wrap_in_convs(nn.Sequential(nn.ReLU(), nn.BatchNorm2d(16))), set()),
    "sub": (lambda: make_binary_net(lambda x, y: x - y.relu()), {"QLinearAdd"}),
    "mul": (lambda: make_binary_net(torch.mul), {"QLinearMul"}),
    "constant": (lambda: wrap_in_convs(lambda x: x + torch.linspace(-1, 1, 144).view(12, 12)), {"QLinearAdd"}),
    "concat": (lambda: make_binary_net(lambda x, y: torch.cat([x, y], 1), 32), {"QLinearConcat"}),
    "mean": (lambda: wrap_in_convs(lambda x: x.mean((2, 3), keepdim=True)), {"QLinearGlobalAveragePool"}),
    "average": (lambda: wrap_in_convs(nn.AvgPool2d(3, 2, 1)), {"QLinearAveragePool"}),
    "average-ceil": (
        lambda: wrap_in_convs(nn.AvgPool2d(3, 2, 1, ceil_mode=True)),
        {"QLinearAveragePool", "QLinearMul"},
    ),
    "sigmoid": (lambda: wrap_in_convs(nn.Sigmoid()), {"QLinearSigmoid"}),
    "leaky-relu": (lambda: wrap_in_convs(nn.LeakyReLU(0.1)), {"QLinearLeakyRelu"}),
    "hardsigmoid": (lambda: wrap_in_convs(lambda x: F.hardsigmoid(3 * x)), {"Clip"}),
    "hardswish": (lambda: wrap_in_convs(nn.Hardswish()), {"Clip", "QLinearMul"}),
    "silu": (lambda: wrap_in_convs(nn.SiLU()), {"QLinearSigmoid", "QLinearMul"}),
    "uneven-pad": (lambda: wrap_in_convs(nn.ZeroPad2d((0, 1, 0, 1))), set()),
    "channel-pad": (lambda: wrap_in_convs(lambda x: F.pad(x, (0, 0, 0, 0, 8, 8)), after=32), set()),
    "nearest": (lambda: wrap_in_convs(nn.Upsample(scale_factor=2)), {"Gather"}),
    "shuffle": (lambda: wrap_in_convs(nn.ChannelShuffle(2)), {"Gather"}),
    "space-to-depth": (lambda: wrap_in_convs(nn.PixelUnshuffle(2), after=64), {"Gather"}),
    "transposed": (lambda: wrap_in_convs(nn.ConvTranspose2d(16, 16, 2, 2)), {"DepthToSpace"}),
    "transposed-overlapping": (lambda: wrap_in_convs(nn.ConvTranspose2d(16, 16, 3, 2, 1, 1)), {"DepthToSpace"}),
}


@functools.cache
def capture_cached(build):
    torch.manual_seed(0)
    return capture_with_inputs(build())


def check_close_to_float(quantized, graph, inputs):
    with torch.no_grad():
        assert compute_relative_error(quantized(*inputs), graph(*inputs)) < 0.05


@each_target
@pytest.mark.parametrize("name", FUSIONS)
def test_int8_model_has_no_interior_float_operator(name, target):
    build, kernels = FUSIONS[name]
    graph, inputs = capture_cached(build)
    quantized = graph_checks.quantize_graph(graph, inputs, target)
    fused = graph_checks.check_int8_export(quantized, inputs, target)
    assert {op: fused.pop(op, 0) for op in BOUNDARY_OPS} == BOUNDARY_OPS
    assert set(fused) - DATA_MOVEMENT_OPS <= {"QLinearConv", *kernels}
    check_close_to_float(quantized, graph, inputs)


def make_attention_net():
    return wrap_in_convs(make_token_block(Attention(16, 2)))


def make_stem_net():
    return nn.Sequential(wrap_function(lambda x: x), make_conv(3, 16, 5, stride=2), nn.ReLU(), make_classifier_head(16))


def make_upsampling_net():
    return nn.Sequential(make_conv(3, 16), nn.ReLU(), make_conv(16, 4), nn.Upsample(scale_factor=4, mode="bilinear"))


def make_activation_factory(kind):
    return lambda: wrap_in_convs(kind())


# (model factory, an operator expected in the fused graph for each implementation)
IMPLEMENTATION_CASES = {
    "stem": (make_stem_net, {"zero-channel": "Pad"}),
    "widths": (lambda: wrap_in_convs(make_conv(13, 13, groups=13), 13), {}),
    "linear": (make_attention_net, {"gemm": "QGemm"}),
    "conv_transpose": (FUSIONS["transposed"][0], {"shuffle": "DepthToSpace", "float": "ConvTranspose"}),
    "upsample": (FUSIONS["nearest"][0], {"gather": "Gather", "resize": "Resize"}),
    "interpolate": (make_upsampling_net, {"bands": "MatMul", "resize": "Resize"}),
    "matmul": (make_attention_net, {"integer": "QLinearMatMul"}),
    "softmax": (make_attention_net, {"integer": "QLinearSoftmax", "float": "Softmax"}),
    "silu": (make_activation_factory(nn.SiLU), {"integer": "QLinearSigmoid", "table": "Gather"}),
    "hardswish": (
        make_activation_factory(nn.Hardswish),
        {"integer": "QLinearMul", "float": "HardSigmoid", "table": "Gather"},
    ),
    "gelu": (make_activation_factory(nn.GELU), {"integer": "QLinearSigmoid", "float": "Erf", "table": "Gather"}),
    "mish": (make_activation_factory(nn.Mish), {"float": "Softplus", "table": "Gather"}),
    "elu": (make_activation_factory(nn.ELU), {"float": "Elu", "table": "Gather"}),
    "tanh": (make_activation_factory(nn.Tanh), {"float": "Tanh", "table": "Gather"}),
}


@each_target
@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        (name, implementation)
        for name, choice in IMPLEMENTATION_CHOICES.items()
        for implementation in choice.implementations
    ],
)
def test_each_implementation_matches_float_model(name, implementation, target):
    build, expected_ops = IMPLEMENTATION_CASES[name]
    graph, inputs = capture_cached(build)
    assert IMPLEMENTATION_CHOICES[name].is_applicable(graph, target)
    if (name, implementation) != ("gelu", "integer"):  # the one approximation
        graph_checks.assert_outputs_close(
            apply_implementations(graph, target, {name: implementation})(*inputs), graph(*inputs)
        )
    quantized = graph_checks.quantize_graph(graph, inputs, target, {name: implementation})
    fused = graph_checks.check_int8_export(
        quantized, inputs, target, float_count=(name, implementation) == ("conv_transpose", "float")
    )
    assert expected_ops.get(implementation, "QLinearConv") in fused
    check_close_to_float(quantized, graph, inputs)


@pytest.mark.parametrize("implementation", IMPLEMENTATION_CHOICES["stem"].implementations)
def test_rewritten_stem_has_multiple_of_four_input_channels(implementation):
    first = apply_implementations(
        capture_cached(make_stem_net)[0], graph_checks.X86, {"stem": implementation}
    ).find_module_nodes(nn.Conv2d)[0]
    assert get_module(first).in_channels % 4 == (3 if implementation == "plain" else 0)
