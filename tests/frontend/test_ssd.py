"""torchvision's SSD, whose ONNX models include NMS."""

import onnx
import pytest
import torch
import torchvision

import slimc
from slimc.errors import InputError
from slimc.frontend.capture import capture_model
from slimc.frontend.loading import load_model
from slimc.frontend.ssd import build_full_width_ssdlite
from slimc.passes.transforms.resolution import resize_graph_input
from slimc.targets.cost_model.features import extract_kernels
from slimc.targets.latency.providers import _compute_output_error
from slimc.targets.lowering.onnx_lowering import ExportOptions, lower_to_onnx
from tests.helpers import detectors, graph_checks
from tests.helpers.compile import CALIBRATE, compile_model, run_command
from tests.helpers.model_files import save_model_file

SHAPE = (1, 3, 48, 64)


def assert_same_detections(onnx_model, model, image):
    """Assert that `onnx_model` and `model` detect the same objects, and return the detection count."""
    with torch.no_grad():
        (expected,) = model(list(image))
    actual = dict(
        zip(
            [output.name for output in onnx_model.graph.output],
            graph_checks.run_onnx_model(onnx_model, [image]),
            strict=True,
        )
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)
    return len(actual["labels"])


@pytest.mark.parametrize(
    ("options", "size", "counts"),
    [
        ({}, (48, 64), [50]),
        ({"topk_candidates": 5, "steps": [7, 20]}, (30, 90), range(5, 16)),
        ({"score_thresh": 0.9999}, (48, 64), [0]),
    ],
    ids=["full", "resized", "nothing"],
)
def test_ssd_float_onnx_matches_torchvision_detections(options, size, counts):
    model = detectors.build_ssd(**options)
    graph = graph_checks.round_trip_graph(capture_model(model, [(1, 3, *size)]))
    for target in (graph_checks.X86, graph_checks.X86_OPSET_13):
        onnx_model = lower_to_onnx(graph, target, ExportOptions())
        assert assert_same_detections(onnx_model, model, detectors.generate_images(1, size)) in counts
    assert "NonMaxSuppression" in {kernel.op for kernel in extract_kernels(onnx_model)}


def test_ssd_pruned_or_resized_keeps_pre_nms_output_shapes():
    model, x = detectors.build_ssd(), detectors.generate_images(5)
    graph = capture_model(model, [SHAPE])
    graph_checks.check_pruning(graph, [x])
    smaller = resize_graph_input(graph, (24, 32))
    assert [output.shape for output in smaller(x)] == [(5, 264, 4), (5, 264, 4)]
    graph_checks.check_float_export(smaller, [x])
    graph_checks.check_int8_export(graph_checks.quantize_graph(smaller, [x]), [x])
    with pytest.raises(InputError, match="--dynamic-batch"):
        lower_to_onnx(graph, graph_checks.X86, ExportOptions(dynamic_batch=True))


def test_ssd_compile_scores_detections_and_writes_loadable_outputs(tmp_path):
    model, x = detectors.build_ssd(), detectors.generate_images(24)
    result = compile_model(model, torch.utils.data.TensorDataset(x), [CALIBRATE])
    output_directory = result.save(tmp_path)
    assert_same_detections(onnx.load(output_directory / "model.onnx"), model, x[:1])
    onnx_model = onnx.load(output_directory / "model.int8.onnx")
    boxes, scores, labels = graph_checks.run_onnx_model(onnx_model, [x[:1]])
    (expected,) = model([x[0]])
    matches = (torchvision.ops.box_iou(expected["boxes"], boxes) > 0.8) & (expected["labels"][:, None] == labels)
    assert matches.any(1).float().mean() > 0.7 and result.report["accuracy"]["agreement"] > 70
    pre_nms_outputs = slimc.load(output_directory)(x)
    torch.testing.assert_close(torch.export.load(output_directory / "model.pt2").module()(x), pre_nms_outputs)
    assert float(pre_nms_outputs["scores"][0, :, 1:].max().detach()) == pytest.approx(float(scores[0]), abs=0.03)
    assert run_command("bench", output_directory / "model.int8.onnx", "--max-seconds", "0.1").status == 0

    # On a remote device, an extra or missing low-score detection contributes only its score to the error.
    outputs = [part.numpy() for part in (boxes, scores / 100, labels)]
    assert _compute_output_error(onnx_model, [part[:-1] for part in outputs], outputs) == pytest.approx(outputs[1][-1])


@pytest.mark.parametrize("full_width", [False, True])
def test_ssdlite_loads_as_a_module_and_as_weights(tmp_path, full_width):
    name = "ssdlite320_mobilenet_v3_large"
    options = {"weights_backbone": None, "num_classes": 5}
    model = build_full_width_ssdlite(5) if full_width else torchvision.models.get_model(name, **options)
    for content, arch in ((model, None), (model.state_dict(), f"torchvision:{name}")):
        loaded = load_model(save_model_file(content, tmp_path), arch=arch)
        assert loaded.input_shapes == ((1, 3, 320, 320),)
        torch.testing.assert_close(loaded.module.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_capture_unsupported_detector_raises_with_class_name():
    backbone = detectors.build_conv_block(3, 8)
    backbone.out_channels = 8
    with pytest.raises(InputError, match=r"RetinaNet selects boxes.*SSD and SSDlite"):
        capture_model(torchvision.models.detection.RetinaNet(backbone, 2), [SHAPE])
