"""The structure, numerics and reported latency of the exported int8 model."""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from torch import nn

from slimc.passes import Pass, Qat
from slimc.targets.spec import resolve_target
from tests.helpers.classifiers import (
    IMAGES,
    TRAIN,
    VAL,
    Residual,
    create_conv,
    create_conv_block,
    create_head,
    train_model,
)
from tests.helpers.compile import CALIBRATE, FIXED_STEP_PASSES, assert_close_to_range, compile_model, run_onnx_model


def get_initializers(content):
    return [numpy_helper.to_array(tensor) for tensor in onnx.load_from_string(content).graph.initializer]


def get_quantized_weights(content):
    """Return the integer weights and the scales of each convolution."""
    graph = onnx.load_from_string(content).graph
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    producers = {node.output[0]: node for node in graph.node}
    weights = [producers[node.input[1]] for node in graph.node if node.op_type == "Conv" and node.input[1] in producers]
    return [(values[node.input[0]], values[node.input[1]]) for node in weights]


def get_activation_scales(content):
    graph = onnx.load_from_string(content).graph
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    return [float(values[node.input[1]]) for node in graph.node if node.op_type == "QuantizeLinear"]


def list_kernels(content, directory):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(directory / "optimized.onnx")
    onnxruntime.InferenceSession(content, options)
    return [node.op_type for node in onnx.load(directory / "optimized.onnx").graph.node]


@dataclass(frozen=True)
class AlwaysAcceptedQat(Qat):
    def is_better(self, after, before, context):
        return True


@dataclass(frozen=True)
class Simulate(Pass):
    """Evaluates the quantized model twice."""

    refuses: ClassVar = {}
    outputs: list = field(default_factory=list)

    def run(self, graph, context):
        for _ in range(2):
            context.score(graph)
            self.outputs.append(graph(VAL[0])[0].detach())
        return graph


Simulate.name = "simulate"  # set after class creation, so that the pass is not registered


def test_export_after_qat_matches_simulation_and_evaluation_is_stateless():
    model, calibrated, tuned = create_conv_block(3, 16).eval(), Simulate(), Simulate()
    result = compile_model(model, IMAGES, [CALIBRATE, calibrated, AlwaysAcceptedQat(steps=20, rate=1e-2), tuned])
    step = get_activation_scales(result.int8_onnx)[-1]
    assert torch.equal(*tuned.outputs)
    assert (tuned.outputs[0] - calibrated.outputs[0]).abs().max() > 1.5 * step
    assert (run_onnx_model(result.int8_onnx, VAL[0])["output"] - tuned.outputs[0]).abs().max() <= 1.001 * step


def test_residual_network_uses_integer_kernels_and_matches_unoptimized(classifier, tmp_path):
    result = compile_model(classifier, (TRAIN, VAL), [CALIBRATE, AlwaysAcceptedQat(steps=5)])
    ops = list_kernels(result.int8_onnx, tmp_path)
    assert (ops.count("QLinearConv") >= 3, ops.count("QLinearAdd")) == (True, 1)
    assert not {"Conv", "FusedConv", "Gemm"} & set(ops)
    unoptimized = onnxruntime.SessionOptions()
    unoptimized.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert_close_to_range(
        *(run_onnx_model(result.int8_onnx, VAL[0], options=options)["output"] for options in (None, unoptimized)), 0.02
    )
    assert result.report["checks"]["simulation"]["agreement"] >= 99


def test_float_convolution_is_listed_in_report(classifier, tmp_path):
    result = compile_model(classifier, (TRAIN, VAL), [CALIBRATE | {"float_layers": ["block.body.1"]}])
    assert sum(op in ("Conv", "FusedConv") for op in list_kernels(result.int8_onnx, tmp_path)) == 1
    assert [entry["layer"] for entry in result.report["float_ops"] if entry["op"] == "conv"] == ["block.body.1"]
    assert "Layers left in float: block.body.1." in result.summary()


class UnevenGated(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.depthwise, self.head = (
            create_conv_block(3, 16),
            create_conv(16, 16, groups=16),
            create_head(16, 4),
        )
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), create_conv(16, 8, 1), nn.ReLU(), create_conv(8, 16, 1), nn.Sigmoid()
        )
        self.depthwise.weight.data[::2] *= 100

    def forward(self, x):
        x = nn.functional.hardswish(self.depthwise(self.stem(x)))
        return self.head(x * self.gate(x))


def test_uneven_depthwise_weights_get_per_channel_scales_and_correct_status():
    result = compile_model(train_model(UnevenGated()), (TRAIN, VAL), [CALIBRATE, {"name": "qat", "steps": 5}, "rescue"])
    assert all(scales.shape == int_weights.shape[:1] for int_weights, scales in get_quantized_weights(result.int8_onnx))
    accuracy = 100 * (run_onnx_model(result.int8_onnx, VAL[0])["output"].argmax(1) == VAL[1]).double().mean()
    assert result.report["status"] == (
        "unverified" if result.report["accuracy"]["original"] - accuracy <= 2 else "missed"
    )  # 64 samples


@pytest.mark.parametrize(("target", "safe"), [("host", True), ("x86-64", True), ("x86-64-vnni", False)])
def test_weight_range_depends_on_target(target, safe):
    if resolve_target(target).architecture != "x86-64":
        pytest.skip("only x86 saturates")
    model = create_conv(64, 64, bias=False)
    nn.init.ones_(model.weight)
    result = compile_model(model, torch.ones(10, 64, 4, 4), target=target)
    ((int_weights, _),) = get_quantized_weights(result.int8_onnx)
    assert (2 * 255 * int(int_weights.max()) <= np.iinfo(np.int16).max) == safe
    assert result.report["accuracy"]["agreement"] > 95


class BoxesAndScores(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.boxes, self.scores = create_conv_block(3, 16), create_conv(16, 4, 1), create_conv(16, 2, 1)

    def forward(self, x):
        x = self.trunk(x)
        return torch.cat([640 * self.boxes(x).sigmoid(), self.scores(x).sigmoid()], 1).flatten(2)


def test_boxes_and_scores_never_share_a_scale():
    model = BoxesAndScores().eval()
    actual, expected = run_onnx_model(compile_model(model, IMAGES).int8_onnx, VAL[0])["output"], model(VAL[0])
    assert (actual - expected)[:, 4:].abs().max() < 0.02
    assert (actual - expected)[:, :4].abs().max() < 0.02 * 640


def test_dead_relu_gets_positive_scale():
    model = nn.Sequential(create_conv(3, 16), nn.ReLU(), create_conv(16, 4))
    nn.init.constant_(model[0].bias, -100)
    result = compile_model(model, IMAGES, [CALIBRATE, {"name": "qat", "steps": 5}])
    assert min(get_activation_scales(result.int8_onnx)) > 0
    assert all(np.isfinite(values).all() for values in get_initializers(result.int8_onnx))
    assert_close_to_range(run_onnx_model(result.int8_onnx, VAL[0])["output"], model(VAL[0]), 0.02)


def test_pruning_reduces_exported_tensor_shapes():
    model = nn.Sequential(create_conv(3, 64), nn.ReLU(), create_conv(64, 64), nn.ReLU(), create_conv(64, 8))
    result = compile_model(model, IMAGES, FIXED_STEP_PASSES)
    filters = [values for values in get_initializers(result.float_onnx) if values.ndim == 4]
    assert sorted(values.shape[:2] for values in filters) == [(8, 32), (32, 3), (32, 32)]
    assert all(values.any(axis=(1, 2, 3)).all() for values in filters)
    assert len(result.float_onnx) < result.report["size"]["original_bytes"] / 3


def test_pruning_for_budget_aligns_widths_to_target():
    model = nn.Sequential(
        create_conv(3, 16),
        Residual(create_conv_block(16, 96, kernel=1), create_conv_block(96, 96, groups=96), create_conv(96, 16, 1)),
    )
    target = resolve_target("raspberry-pi-3")
    unpruned_ms = compile_model(model, IMAGES, ["calibrate"], target=target).report["latency"]["high_ms"]
    passes = ["prune-channels", "calibrate"]
    report = compile_model(model, IMAGES, passes, target=target, latency_ms=0.8 * unpruned_ms).report
    (width,) = (group["compiled"] for group in report["widths"] if group["original"] == 96)
    assert (width < 96, width % target.width_multiple) == (True, 0)
    assert report["latency"]["high_ms"] <= 0.8 * unpruned_ms


def test_summary_of_slower_model_reports_no_speedup():
    model = nn.Sequential(create_conv(3, 16, stride=2), *(create_conv(16, 16, stride=2) for _ in range(4)))
    result = compile_model(model, torch.randn(5, 3, 224, 224))
    slower = result.report["latency"]["ms"] >= result.report["latency"]["original_ms"]
    assert ("x faster" in result.summary(), "no faster than the float" in result.summary()) == (not slower, slower)
