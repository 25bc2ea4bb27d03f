"""Int8 lowering: quantization edge cases, and models that onnxruntime would load but compute incorrectly."""

import functools

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnx import numpy_helper
from torch import nn

from slimc import InputError
from slimc.evaluation.tasks import Task
from slimc.frontend.capture import capture_model
from slimc.ir.nodes import get_module
from slimc.ir.quantization import FakeQuantize, IntegerConv, propagate_quant_params
from slimc.ir.verify import compute_relative_error
from slimc.passes.quantization.range_estimation import fit_ranges
from slimc.targets.lowering.onnx_lowering import ExportOptions, lower_to_onnx
from slimc.targets.runtime.batch_inference import build_input_feed, create_ort_runner
from slimc.targets.runtime.sessions import optimize_graph
from tests.helpers import graph_checks
from tests.helpers.graph_checks import ARM, X86, check_int8_export, quantize_graph, run_onnx_model
from tests.helpers.nets import (
    Net,
    capture_with_inputs,
    make_classifier_head,
    make_conv,
    make_conv_bn,
    make_residual,
    make_squeeze_excite,
    wrap_in_convs,
)

each_target = pytest.mark.parametrize("target", graph_checks.TARGETS.values(), ids=graph_checks.TARGETS)


@functools.cache
def capture_residual_net():
    """Capture a network with square weights, on which a shape check cannot detect a scale on the wrong axis."""
    torch.manual_seed(0)
    blocks = (
        make_conv_bn(3, 16),
        nn.ReLU(),
        make_residual(make_conv_bn(16, 16), nn.ReLU6(), make_conv_bn(16, 16)),
        nn.AvgPool2d(2),
    )
    return capture_with_inputs(nn.Sequential(*blocks, make_classifier_head(16), nn.ReLU(), nn.Linear(10, 10)))


class OnnxInspector:
    def __init__(self, model):
        self.nodes = model.graph.node
        self.producers = {node.output[0]: node for node in self.nodes}
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}

    def get_layer_inputs(self):
        """Return the DequantizeLinear nodes of the input, weight and bias of each Conv and Gemm."""
        return [
            [self.producers[name] for name in node.input] for node in self.nodes if node.op_type in ("Conv", "Gemm")
        ]

    def get_scale(self, node):
        return self.constants[node.input[1]]


def test_int8_model_has_small_non_weight_overhead():
    graph, inputs = capture_residual_net()
    model = lower_to_onnx(quantize_graph(graph, inputs, X86), X86)
    inspector = OnnxInspector(model)
    assert model.ByteSize() - sum(array.nbytes for array in inspector.constants.values()) < 1000 * len(
        inspector.get_layer_inputs()
    )


@each_target
def test_weight_and_bias_encoding_matches_kernel_requirements(target):
    graph, inputs = capture_residual_net()
    inspector = OnnxInspector(lower_to_onnx(quantize_graph(graph, inputs, target), target))
    assert len(inspector.get_layer_inputs()) == 5
    for x, weight, bias in inspector.get_layer_inputs():
        quantized_weight = inspector.constants[weight.input[0]]
        assert np.array_equal(inspector.get_scale(bias), inspector.get_scale(x) * inspector.get_scale(weight))
        assert [(a.name, a.i) for a in weight.attribute] == [("axis", 0)] and len(inspector.get_scale(weight)) == len(
            quantized_weight
        )
        assert (
            np.abs(quantized_weight.astype(int)).reshape(len(quantized_weight), -1).max(1) == target.weight_limit
        ).all()
        assert not inspector.constants[weight.input[2]].any() and inspector.constants[bias.input[0]].dtype == np.int32
        assert inspector.constants[x.input[2]].dtype == target.activation_type


@each_target
def test_int8_model_has_no_pattern_that_prevents_fusion_or_loading(target):
    graph, inputs = capture_residual_net()
    model = lower_to_onnx(quantize_graph(graph, inputs, target), target)
    inspector = OnnxInspector(model)
    quantized = [node.input[0] for node in inspector.nodes if node.op_type == "QuantizeLinear"]
    assert len(set(quantized)) == len(quantized)
    assert "DequantizeLinear" not in {
        inspector.producers[name].op_type for name in quantized if name in inspector.producers
    }
    assert "dilations" not in {
        a.name for node in inspector.nodes if node.op_type == "AveragePool" for a in node.attribute
    }
    assert [value.name for value in model.graph.input] == ["input"]
    assert (model.opset_import[0].version, model.ir_version) == (17, 8)


def test_graph_optimization_changes_outputs_by_under_one_percent():
    graph, inputs = capture_residual_net()
    model = lower_to_onnx(quantize_graph(graph, inputs), X86, ExportOptions(dynamic_batch=True))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (unfused,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(
        None, build_input_feed(model, inputs)
    )
    assert compute_relative_error(run_onnx_model(model, inputs), [torch.from_numpy(unfused)]) < 0.01


def test_float_layer_is_not_quantized_at_load():
    graph, inputs = capture_residual_net()
    fused = check_int8_export(
        quantize_graph(graph, inputs, float_layer_names=["2.body.0.0", "4.2"]), inputs, float_count=2
    )
    assert (fused["QLinearConv"], fused["QGemm"]) == (2, 1)


def test_conv_stays_integer_when_feature_map_is_graph_output():
    graph, inputs = capture_with_inputs(
        Net(lambda m, x: (y := m.a(x).relu(), m.b(y)), a=make_conv(3, 16), b=make_conv(16, 8))
    )
    assert check_int8_export(quantize_graph(graph, inputs), inputs)["QLinearConv"] == 2


def test_global_pool_with_near_zero_output_runs():
    model = nn.Sequential(make_conv(4, 8, 1, bias=False), make_classifier_head(8))
    half = torch.randn(5, 4, 1, 2)
    inputs = [torch.cat([half, -half], 2)]
    quantized = quantize_graph(capture_model(model, [(1, 4, 2, 2)]), inputs)
    assert check_int8_export(quantized, inputs)["QLinearGlobalAveragePool"] == 1


def test_dead_relu_gets_finite_positive_scale():
    graph, inputs = capture_with_inputs(wrap_in_convs(lambda x: F.relu(x - 100)))
    quantized = quantize_graph(graph, inputs)
    assert all(0 < params.scale < np.inf for params in propagate_quant_params(quantized).values())
    model = lower_to_onnx(quantized, X86)
    assert all(np.isfinite(values).all() for values in OnnxInspector(model).constants.values())
    assert compute_relative_error(create_ort_runner(model, X86)(inputs), [graph(*inputs)[0].detach()]) < 0.01


@pytest.mark.parametrize("activation", [nn.Hardswish, nn.SiLU])
def test_depthwise_conv_with_100x_channel_ranges_stays_accurate(activation):
    model = wrap_in_convs(nn.Sequential(make_conv(16, 16, groups=16), activation(), make_squeeze_excite(16)))
    graph, inputs = capture_with_inputs(model)
    graph.module.get_parameter("middle.0.weight").data[::2] *= 0.01
    quantized = quantize_graph(graph, inputs)
    scales = quantized.module.get_submodule("middle.0").compute_weight_scales()
    assert scales.max() > 30 * scales.min()
    assert (
        compute_relative_error(
            create_ort_runner(lower_to_onnx(quantized, X86), X86)(inputs), [graph(*inputs)[0].detach()]
        )
        < 0.03
    )


@pytest.mark.parametrize(
    ("target", "largest"),
    [(X86, 64), (ARM, 64), (ARM.model_copy(update={"weight_limit": 127}), 127)],
    ids=["x86-64", "arm64", "arm64-full-range"],
)
def test_accumulator_does_not_saturate_at_weight_limit(target, largest):
    model = make_conv(64, 64, bias=False, padding=0)
    nn.init.ones_(model.weight)
    inputs = [torch.ones(2, 64, 4, 4)]
    quantized = quantize_graph(capture_model(model, [(1, 64, 4, 4)]), inputs, target)
    assert (get_module(quantized.find_module_nodes(IntegerConv)[0]).quantize_parameters()[0] == largest).all()
    assert (
        compute_relative_error(
            create_ort_runner(lower_to_onnx(quantized, target), target)(inputs), [model(*inputs).detach()]
        )
        < 1 / 255
    )


def test_boxes_and_scores_do_not_share_a_scale():
    def compute(m, x):
        features = m.stem(x).relu()
        return torch.cat([m.boxes(features).sigmoid() * 640, m.scores(features).sigmoid()], 1)

    inputs = [torch.randn(5, 3, 12, 12)]
    graph = capture_model(
        Net(compute, stem=make_conv(3, 16), boxes=make_conv(16, 4), scores=make_conv(16, 3)), [(1, 3, 12, 12)]
    )
    errors = (
        create_ort_runner(lower_to_onnx(quantize_graph(graph, inputs), X86), X86)(inputs)[0] - graph(*inputs)[0]
    ).abs()
    assert errors[:, 4:].max() < 0.02 and errors[:, :4].max() < 0.02 * 640


def test_int8_model_after_qat_is_within_one_step_of_simulation():
    graph, inputs = capture_with_inputs(nn.Sequential(make_conv_bn(3, 16), nn.ReLU()))
    quantized = quantize_graph(graph, inputs)
    before, optimizer = quantized(*inputs)[0].detach(), torch.optim.Adam(quantized.module.parameters(), 1e-2)
    for _ in range(20):
        optimizer.zero_grad()
        F.mse_loss(quantized(*inputs)[0], before / 2).backward()
        optimizer.step()
    model, params = lower_to_onnx(quantized, X86), propagate_quant_params(quantized)[quantized.outputs[0]]
    with torch.no_grad():
        (first,), (second,) = quantized(*inputs), quantized(*inputs)
    assert torch.equal(first, second) and (first - before).abs().max() > 10 * params.scale
    assert (create_ort_runner(model, X86)(inputs)[0] - first).abs().max() <= 1.001 * params.scale
    inspector = OnnxInspector(model)
    stored = {
        (float(inspector.get_scale(n)), int(inspector.constants[n.input[2]]))
        for n in inspector.nodes
        if n.op_type == "QuantizeLinear"
    }
    assert stored == {
        (get_module(n).quant_params.scale, get_module(n).quant_params.zero_point)
        for n in quantized.find_module_nodes(FakeQuantize)
    }


def test_uint8_frame_input_matches_simulation():
    graph, inputs = capture_residual_net()
    options = ExportOptions(dynamic_batch=True, frame_gains=(0.02, 0.03, 0.025), frame_shifts=(-2.5, -4.0, -3.0))
    frames, quantized = options.to_frames(inputs[0]), quantize_graph(graph, inputs)
    expected = [output.detach() for output in quantized(options.from_frames(frames))]
    assert frames.shape == (5, 12, 12, 3) and frames.dtype == torch.uint8
    assert compute_relative_error(run_onnx_model(lower_to_onnx(quantized, X86, options), [frames]), expected) < 0.01


def test_graph_optimization_on_full_disk_raises_input_error():
    resource = pytest.importorskip("resource")
    graph = capture_model(nn.Sequential(make_conv(8, 64)), [(1, 8, 4, 4)])
    model, limits = lower_to_onnx(graph, X86).SerializeToString(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(InputError, match="set TMPDIR"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
        try:
            optimize_graph(model, X86)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_range_estimation_ignores_output_with_zero_weight():
    class FirstOnly(Task):
        def compute_output_weights(self, outputs):
            return [torch.tensor([1.0, 0.0]).view(2, 1, 1)]

    model, x = nn.Sequential(nn.Conv2d(2, 2, 1, bias=False)), torch.rand(8, 2, 6, 6)
    model[0].weight.data = torch.diag(torch.tensor([1.0, 10.0])).view(2, 2, 1, 1)
    quantized = quantize_graph(capture_model(model, [(1, 2, 6, 6)]), [x])
    last = get_module(quantized.find_module_nodes(FakeQuantize)[-1])
    assert 255 * last.quant_params.scale == pytest.approx(10, rel=0.05)
    fit_ranges(quantized, [(x,)], FirstOnly())
    assert 255 * last.quant_params.scale == pytest.approx(1, rel=0.05)
