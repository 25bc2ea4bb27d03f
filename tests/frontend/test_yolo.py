"""YOLO checkpoints, with a fake ultralytics package unless a test imports the real one."""

import ast
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import onnx
import pytest
import torch

import slimc
from slimc.errors import InputError
from slimc.frontend.capture import capture_model
from slimc.frontend.loading import load_model
from slimc.ir.detector import split_boxes_and_scores
from slimc.ir.nodes import get_operands, get_single_user
from slimc.ir.ops import movement
from slimc.ir.quantization import propagate_quant_params
from slimc.passes.transforms.resolution import resize_graph_input
from slimc.targets.lowering.onnx_lowering import lower_to_onnx
from tests.helpers import detectors, graph_checks
from tests.helpers.compile import CALIBRATE, compile_model, run_onnx_model
from tests.helpers.model_files import TouchOnUnpickle, save_model_file

SHAPE = (1, 3, 48, 64)


@pytest.fixture
def fake_ultralytics(monkeypatch):
    """Register the test YOLO classes as the `ultralytics` package."""
    for name in ("ultralytics", detectors.PACKAGE):
        module = module_from_spec(ModuleSpec(name, None))
        vars(module).update({key: item for key, item in vars(detectors).items() if isinstance(item, type)})
        monkeypatch.setitem(sys.modules, name, module)


@pytest.fixture(scope="module")
def captured():
    torch.manual_seed(0)
    model = detectors.build_yolo()
    return model, capture_model(model, [SHAPE])


def assert_same_predictions(graph, actual, expected):
    graph_checks.assert_outputs_close(
        *(split_boxes_and_scores(graph.signature.detector, [x]) for x in (actual, expected))
    )


def test_yolo_graph_and_onnx_match_model_decoding(captured):
    (model, graph), x = captured, detectors.generate_images(5)
    assert_same_predictions(graph, *graph_checks.round_trip_graph(graph)(x), model(x)[0])
    assert_same_predictions(
        graph,
        *graph_checks.run_onnx_model(graph_checks.check_float_export(graph, [x], dynamic_batch=True), [x]),
        model(x)[0],
    )
    assert graph_checks.round_trip_graph(graph).signature == graph.signature


def test_yolo_end_to_end_head_without_bins_uses_nms_head(fake_ultralytics, tmp_path):
    model, x = detectors.build_yolo(bins=1), detectors.generate_images(2)
    model.model[-1].one2one_cv2 = model.model[-1].cv2
    loaded = load_model(save_model_file({"model": model}, tmp_path))
    assert "needs NMS" in loaded.notes[-1]
    graph = capture_model(loaded.module, [SHAPE])
    assert_same_predictions(
        graph, *graph_checks.run_onnx_model(lower_to_onnx(graph, graph_checks.X86), [x[:1]]), model(x[:1])[0]
    )


def test_yolo_channel_groups_lock_only_prediction_layers(captured):
    _, graph = captured
    assert {"model.0.2.both.0", "model.0.2.both.0:2", "model.2.cv2.0.0.0"} <= graph_checks.get_prunable_groups(
        graph
    ).keys()
    assert {name for name in graph_checks.get_locks(graph) if "cv" in name} == {
        f"model.2.cv{a}.{b}.1" for a in "23" for b in "01"
    }
    graph_checks.check_pruning(graph, [detectors.generate_images(2)])


def test_yolo_lower_resolution_returns_boxes_in_input_pixels(captured):
    (model, graph), x = captured, detectors.generate_images(2)
    smaller = resize_graph_input(resize_graph_input(graph, (40, 56)), (24, 32))
    expected = model(torch.nn.functional.interpolate(x, (24, 32), mode="bilinear"))[0]
    expected[:, :4] *= 2
    levels = (level.unflatten(2, size) for level, size in zip(expected.split(48, 2), [(6, 8), (3, 4)], strict=True))
    repeated = [level.repeat_interleave(2, 2).repeat_interleave(2, 3).flatten(2) for level in levels]
    assert_same_predictions(graph, *smaller(x), torch.cat(repeated, 2))
    graph_checks.check_float_export(smaller, [x])


def test_yolo_boxes_under_autocast_stay_float32(captured):
    with torch.autocast("cpu", torch.bfloat16):
        boxes = captured[1](detectors.generate_images(1))[0][:, :4]
    assert float((boxes != boxes.bfloat16()).float().mean()) > 0.9


def test_yolo_int8_model_keeps_accuracy_and_shares_concat_quant_params(captured):
    (model, graph), x = captured, detectors.generate_images(8)
    quantized = graph_checks.quantize_graph(graph, [x])
    counts = graph_checks.check_int8_export(quantized, [x])
    assert (counts["Resize"], counts["QLinearConcat"], counts["Softmax"]) == (0, 1, 3)
    errors = (
        run_onnx_model(lower_to_onnx(quantized, graph_checks.X86).SerializeToString(), x)["output0"] - model(x)[0]
    ).abs()
    assert errors[:, :4].mean() < 0.15 and errors[:, 4:].mean() < 0.005
    concat, quant_params = quantized.find_function_nodes(movement.concat)[0], propagate_quant_params(quantized)
    assert {quant_params[part] for part in get_operands(concat)} == {quant_params[get_single_user(concat)]}


def test_yolo_checkpoint_without_options_compiles_and_prunes_by_region(fake_ultralytics, tmp_path):
    model = detectors.build_yolo().half()
    model.criterion = TouchOnUnpickle(tmp_path / "ran")
    path = save_model_file({"model": None, "ema": model, "train_args": {"imgsz": [45, 64]}}, tmp_path)
    loaded = load_model(path)
    assert (loaded.input_shapes, loaded.class_names) == ((SHAPE,), ["cat", "dog", "hen"])
    assert (loaded.preprocessing.resize, loaded.preprocessing.std) == ("letterbox", (1.0,))

    prune_pass = {"name": "prune-channels", "regions": {"model.2": 0.5}}
    x = detectors.generate_images(24)
    result = compile_model(path, torch.utils.data.TensorDataset(x), [prune_pass, CALIBRATE])
    student = slimc.load(result.save(tmp_path / "out"))
    widths = [student.network.get_submodule(name).out_channels for name in ("model.0.0.0", "model.2.cv3.1.0.0")]
    assert widths == [16, 8] and not (tmp_path / "ran").exists()
    assert_same_predictions(result.student, run_onnx_model(result.float_onnx, x)["output0"], student(x))
    assert_same_predictions(result.student, torch.export.load(tmp_path / "out" / "model.pt2").module()(x), student(x))
    metadata = {entry.key: entry.value for entry in onnx.load_from_string(result.int8_onnx).metadata_props}
    assert [ast.literal_eval(metadata[key]) for key in ("names", "stride", "imgsz")] == [model.names, 8, [48, 64]]


def test_yolo_fused_layer_allows_only_fused_forward(fake_ultralytics, tmp_path):
    model, x = detectors.build_yolo(), detectors.generate_images(1)
    split_block = model.model[0][2]
    split_block.forward = split_block.forward_fuse
    torch.testing.assert_close(load_model(save_model_file(model, tmp_path)).module(x)[0], model(x)[0])
    split_block.forward = split_block.float
    with pytest.raises(InputError, match="--trust-code"):
        load_model(save_model_file(model, tmp_path))


def test_yolo_unsupported_inputs_raise_input_error(fake_ultralytics, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="Pose head"):
        load_model(save_model_file(detectors.build_yolo(head=detectors.Pose), tmp_path))
    model = detectors.build_yolo()
    with pytest.raises(InputError, match="multiples of 8"):
        capture_model(model, [(1, 3, 50, 64)])
    path = save_model_file({"model": model}, tmp_path)
    model.model[-1].stride[0] = 2
    with pytest.raises(InputError, match="decodes its boxes or scores differently"):
        capture_model(model, [SHAPE])
    model.model[-1].cv2 = None
    with pytest.raises(InputError, match="only an end-to-end head"):
        capture_model(model, [SHAPE])
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    with pytest.raises(InputError, match="pip install ultralytics"):
        load_model(path)


def test_yolo11_onnx_in_ultralytics_predictor_matches_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "false")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    from ultralytics import YOLO

    model = detectors.calibrate_batchnorm(
        tasks.DetectionModel("yolo11n.yaml", nc=2, verbose=False).eval(), (128, 128)
    ).half()
    path = save_model_file({"model": model, "train_args": {"imgsz": 128, "task": "detect"}}, tmp_path)
    loaded = load_model(path)
    graph = capture_model(loaded.module, loaded.input_shapes)
    assert resize_graph_input(graph, (96, 96)) is not None
    onnx.save(lower_to_onnx(graph, graph_checks.X86), tmp_path / "model.onnx")
    x = detectors.generate_images(1, (128, 128))
    actual, expected = (
        YOLO(file)(x, conf=0.001, max_det=5, verbose=False)[0] for file in (tmp_path / "model.onnx", path)
    )
    assert actual.names == expected.names and len(actual.boxes) == 5
    torch.testing.assert_close(actual.boxes.data, expected.boxes.data, atol=0.05, rtol=1e-3)
