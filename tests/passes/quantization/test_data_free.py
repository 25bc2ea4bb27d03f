"""Compiling without data."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from slimc.data import open_data
from slimc.data.synthetic import render_dead_leaves
from slimc.evaluation.tasks import Task
from slimc.frontend.capture import capture_model
from slimc.ir.detector import Detector
from slimc.passes.quantization.calibrate import compute_sample_count
from slimc.passes.quantization.data_free import (
    ERROR_TARGET,
    OutputErrorTask,
    find_prediction_layers,
    fit_images_to_batchnorm,
    get_error_limit,
)
from tests.helpers.classifiers import IMAGE_SIZE, VAL, create_conv, create_conv_block, create_head, normalize_frames
from tests.helpers.compile import CALIBRATE, HALVE, assert_close_to_range, compile_model, run_onnx_model

SHAPE = 1, 3, IMAGE_SIZE, IMAGE_SIZE


def compile_without_data(model, passes="auto", **options):
    return compile_model(model, None, passes, example_inputs=SHAPE, **options)


def compute_int8_outputs(result, images, directory):
    result.save(directory / "out")
    return run_onnx_model(directory / "out" / "model.int8.onnx", images)["output"]


def open_synthetic_data(shape=SHAPE):
    return open_data(None, input_shapes=[shape])


def capture_with_batchnorm_statistics(images):
    model = nn.Sequential(create_conv_block(images.shape[1], 16), create_head(16, 4))
    torch.optim.swa_utils.update_bn([images], model)
    return capture_model(model.eval(), [(1, *images.shape[1:])])


def test_compile_without_data_is_accurate_and_finishes_early(classifier, tmp_path):
    result = compile_without_data(classifier, time="10m", target="x86-64", latency_ms=25)
    assert (result.report["status"], result.report["training"]) == ("unverified", [])
    assert result.report["seconds"] < 60
    assert_close_to_range(compute_int8_outputs(result, VAL[0], tmp_path), classifier(VAL[0]), 0.05)


@pytest.mark.parametrize("budget", [{"latency_ms": 1e-5}, {"max_parameters": 1000}])
def test_compile_without_data_misses_budget_that_needs_pruning(classifier, budget):
    report = compile_without_data(classifier, target="arm64", **budget).report
    assert (report["status"], report["channels_removed"], report["resolution"]["inside"]) == (
        "missed",
        0,
        [IMAGE_SIZE] * 2,
    )
    assert ["a directory of unlabelled images is enough" in obstacle for obstacle in report["obstacles"]] == [True]


def test_explicit_pruning_without_data_warns(classifier):
    report = compile_without_data(classifier, [HALVE, CALIBRATE]).report
    assert report["channels_removed"] == 0.5
    assert any("even mild pruning" in note for note in report["notes"])


@pytest.mark.parametrize("size", [(1, 1), (2, 300), (33, 7)])
def test_synthetic_images_support_any_size(size):
    assert np.asarray(render_dead_leaves(*size, np.random.default_rng(0))).shape == (*size, 3)


def test_synthetic_images_match_batchnorm_statistics():
    data = open_synthetic_data((1, 3, 96, 80))
    pink = normalize_frames(torch.tensor([215.0, 180, 190]).view(1, 1, 1, 3))
    training_images = pink + 0.2 * data.val.read_batch(range(100, 164)).inputs[0]
    fitted = fit_images_to_batchnorm(capture_with_batchnorm_statistics(training_images), data)
    (images,) = fitted.train.read_batch(range(64)).inputs
    torch.testing.assert_close(images.mean((0, 2, 3)), training_images.mean((0, 2, 3)), rtol=0, atol=0.1)
    torch.testing.assert_close(images.std((0, 2, 3)), training_images.std((0, 2, 3)), rtol=0.3, atol=0)
    assert not any("preprocessing" in note for note in fitted.notes)


def test_batchnorm_mismatch_adds_preprocessing_note():
    data = fit_images_to_batchnorm(
        capture_with_batchnorm_statistics(255 * torch.rand(8, 1, IMAGE_SIZE, IMAGE_SIZE)),
        open_synthetic_data((1, 1, IMAGE_SIZE, IMAGE_SIZE)),
    )
    assert "--pixel-scale" in data.notes[-1]


def test_outputs_above_synthetic_range_are_not_clipped(tmp_path):
    model = nn.Sequential(create_conv(3, 32), create_conv(32, 32, 7), create_conv(32, 1, 5)).eval()
    checkerboard = (-1.0) ** (torch.arange(IMAGE_SIZE)[:, None] + torch.arange(IMAGE_SIZE))
    for layer in model:
        nn.init.dirac_(layer.weight)
        nn.init.zeros_(layer.bias)
    model[2].weight.data[0, 0] = checkerboard[:5, :5]  # a pattern that no synthetic image contains
    checkerboard_image = 1.9 * checkerboard.expand(SHAPE)
    assert (
        model(checkerboard_image).max() > 1.5 * model(*open_synthetic_data().train.read_batch(range(64)).inputs).max()
    )
    assert_close_to_range(
        compute_int8_outputs(compile_without_data(model, [CALIBRATE]), checkerboard_image, tmp_path),
        model(checkerboard_image),
        0.05,
    )


def test_expensive_output_layer_stays_in_int8():
    light, heavy = (nn.Sequential(create_conv_block(3, 32), create_conv(32, 2, kernel)).eval() for kernel in (1, 3))
    assert [find_prediction_layers(capture_model(model, [SHAPE])) for model in (light, heavy)] == [["1"], []]


def test_rescue_without_data_prefers_accuracy_to_latency_budget(tmp_path):
    model = nn.Sequential(
        create_conv(3, 16),
        create_conv(16, 16, 1),
        create_conv_block(16, 16),
        create_conv_block(16, 16),
        create_conv_block(16, 16),
        create_head(16, 4),
    ).eval()
    with torch.no_grad():  # a large offset, cancelled by the next layer, that dominates the quantization range
        model[0].bias += 3000
        model[1].bias -= 3000 * model[1].weight.sum((1, 2, 3))
        for parameter in model[2:].parameters():
            parameter *= 3 if parameter.dim() > 1 else 1
    result = compile_without_data(model, [CALIBRATE, "rescue"], target="x86-64", latency_ms=1e-5)
    assert ["latency" in obstacle for obstacle in result.report["obstacles"]] == [True]
    assert any("some layers stay in float" in note for note in result.report["notes"])
    assert_close_to_range(compute_int8_outputs(result, VAL[0], tmp_path), model(VAL[0]), 0.1)


def test_data_free_error_normalizes_scores_and_boxes_separately():
    boxes, logits = 300 * torch.rand(4, 4, 50), torch.randn(4, 2, 50) - 9
    task = OutputErrorTask(Detector("yolo", 0.001, 0.7, 100, 100), (1,))
    reference, shifted = (
        task.flatten_per_sample([torch.cat([boxes, (logits + shift).sigmoid()], 1)], 4) for shift in (0, 0.5)
    )
    assert float(task.compute_sample_agreement(shifted, reference).mean()) == pytest.approx(0.5, abs=0.05)


def test_rescue_adds_float_layers_only_with_latency_headroom(monkeypatch):
    monkeypatch.setattr("slimc.passes.quantization.accuracy_fallback.ERROR_TARGET", 0.0)
    model = nn.Sequential(
        create_conv_block(3, 16), *(create_conv_block(16, 16) for _ in range(11)), create_head(16, 4)
    ).eval()
    reports = (
        compile_without_data(model, [CALIBRATE, "rescue"], target="x86-64", latency_ms=ms).report
        for ms in (None, 1e-5, 25)
    )
    assert [len(report["plan"][-1]["float_layers"]) for report in reports] == [0, 0, 4]


def test_calibrate_accepts_equalization_node_in_float_layers(classifier):
    names = ["stem.0", "restored.stem_0"]
    assert (
        compile_without_data(classifier, [CALIBRATE | {"float_layers": names}]).report["plan"][-1]["float_layers"]
        == names
    )


def test_large_input_with_short_time_limit_uses_few_images():
    shape = 1, 3, 1280, 1280
    graph = capture_model(nn.Sequential(create_conv_block(3, 4, stride=4), create_head(4, 2)).eval(), [shape])
    assert [compute_sample_count(graph, seconds) for seconds in (10, 600)] == [2, 12]
    validation_samples = fit_images_to_batchnorm(graph, open_synthetic_data(shape)).val
    assert (len(validation_samples), validation_samples.read_batch([0]).inputs[0].shape) == (3, shape)


def test_error_limit_for_detector_is_below_default():
    graph = capture_model(create_conv(3, 4), [SHAPE])
    detector = Detector("yolo", 0.001, 0.7, 100, 100)
    detector_graph = replace(graph, signature=replace(graph.signature, detector=detector))
    assert get_error_limit(detector_graph, Task()) < ERROR_TARGET < get_error_limit(graph, Task())
