"""End-to-end compiles of different model and data types."""

import copy
import json
import random

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import slimc
from tests.helpers.classifiers import (
    CLASS_COLORS,
    IMAGES,
    TRAIN,
    VAL,
    Classifier,
    create_conv,
    create_conv_block,
    create_head,
    generate_frames,
    train_model,
)
from tests.helpers.compile import (
    CALIBRATE,
    FIXED_STEP_PASSES,
    HALVE,
    assert_close_to_range,
    compile_model,
    run_onnx_model,
)


def create_mlp(outputs):
    return nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, outputs))


def read_metadata(result):
    return {entry.key: json.loads(entry.value) for entry in onnx.load_from_string(result.int8_onnx).metadata_props}


def test_compile_preserves_model_data_and_rng_state(classifier, tmp_path):
    model = copy.deepcopy(classifier).train().requires_grad_(False)
    model.stem.eval()
    data = copy.deepcopy((TRAIN, VAL))

    def capture_state():
        modes = [m.training for m in model.modules()], [(p.requires_grad, p.stride()) for p in model.parameters()]
        rng_states = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        return modes, rng_states, [tensor.tolist() for tensor in model.state_dict().values()]

    before = capture_state()
    result = compile_model(
        model, tuple(DataLoader(TensorDataset(*part), 16, shuffle=True) for part in data), FIXED_STEP_PASSES
    )
    slimc.load(result.save(tmp_path))
    assert capture_state() == before
    assert torch.equal(data[0][0], TRAIN[0])
    assert result.report["accuracy"]["original"] == 100
    assert all(p.requires_grad for p in result.model.parameters())


def test_compile_ignores_caller_dtype_and_inference_mode(tmp_path):
    model, rows = create_mlp(3).double(), np.random.default_rng(0).normal(size=(40, 20))
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            result = compile_model(model, rows, FIXED_STEP_PASSES)
            student = slimc.load(result.save(tmp_path))
            assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    inputs = torch.tensor(rows).float()
    assert_close_to_range(run_onnx_model(result.float_onnx, inputs)["output"], student(inputs), 1e-4)
    assert next(model.parameters()).dtype == torch.float64


def test_training_under_caller_autocast_uses_updated_weights():
    model, rows = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 2)), torch.randn(200, 4)
    prune_pass = HALVE | {"refit": False}
    with torch.autocast("cpu"):
        before, after = (
            compile_model(model, rows, [prune_pass, *training, CALIBRATE], task="regression").report["accuracy"]["drop"]
            for training in ([], [{"name": "distill", "steps": 200, "rate": 3e-3}])
        )
    assert after < before / 4


def test_compile_without_labels_limits_agreement(classifier):
    aggressive_passes = [HALVE | {"ratio": 0.97, "refit": False}, CALIBRATE]
    result = compile_model(classifier, IMAGES, aggressive_passes, min_agreement=0.99)
    accuracy = result.report["accuracy"]
    agrees = run_onnx_model(result.int8_onnx, VAL[0])["output"].argmax(1) == classifier(VAL[0]).argmax(1)
    assert (accuracy["original"], accuracy["compiled"], accuracy["limit"]) == (None, None, 1)
    assert accuracy["agreement"] == pytest.approx(100 * agrees.double().mean().item())
    assert result.report["status"] == "missed"
    assert "--task regression" in result.summary()


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.colour, self.distance, self.head = create_conv(3, 16), create_conv(2, 16), create_head(16, 4)

    def forward(self, image, depth):
        return self.head((self.colour(image) + self.distance(depth)).relu())


def test_multiple_inputs_infer_shapes_from_data():
    inputs = TRAIN[0], torch.randn(len(TRAIN[0]), 2, 16, 16)
    result = compile_model(TwoInputs(), TensorDataset(*inputs), FIXED_STEP_PASSES)
    assert result.report["inputs"] == {"image": [1, 3, 16, 16], "depth": [1, 2, 16, 16]}
    assert_close_to_range(run_onnx_model(result.float_onnx, *inputs)["output"], result.model(*inputs), 1e-4)


@pytest.mark.parametrize(
    ("examples", "message"), [(None, "once for each input"), ([(1, 3, 8, 8), (1, 2, 8, 8)], "Pass data for all")]
)
def test_second_input_requires_shape_and_data(examples, message):
    with pytest.raises(slimc.InputError, match=message):
        compile_model(TwoInputs(), None, example_inputs=examples)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.scores, self.mask, self.size = (
            create_conv_block(3, 32),
            create_head(32, 4),
            create_conv(32, 2),
            create_head(32, 1),
        )

    def forward(self, x):
        x = self.trunk(x)
        return {"out": self.scores(x), "aux": (self.mask(x), self.size(x))}


def test_nested_outputs_preserve_names_widths_and_structure(tmp_path):
    directory = compile_model(Nested(), IMAGES, FIXED_STEP_PASSES).save(tmp_path)
    outputs = run_onnx_model(directory / "model.onnx", VAL[0])
    shapes = [(name, tuple(value.shape[1:])) for name, value in outputs.items()]
    assert shapes == [("out", (4,)), ("aux_0", (2, 16, 16)), ("aux_1", (1,))]
    expected = {"out": outputs["out"], "aux": (outputs["aux_0"], outputs["aux_1"])}
    for student in (slimc.load(directory), torch.export.load(directory / "model.pt2").module()):
        torch.testing.assert_close(student(VAL[0]), expected, atol=1e-4, rtol=0)


class TrainingHead(Classifier):
    def __init__(self):
        super().__init__()
        self.extra = create_head(32, 4)

    def forward(self, image):
        features = F.dropout(self.stem(image), 0.5, self.training)
        scores = self.head(self.block(features))
        return (scores, self.extra(features)) if self.training else scores


def test_training_only_head_is_omitted(classifier):
    model = TrainingHead()
    model.load_state_dict(classifier.state_dict(), strict=False)
    result = compile_model(model.train(), (TRAIN, VAL), FIXED_STEP_PASSES)
    assert list(run_onnx_model(result.int8_onnx, VAL[0])) == ["output"]
    assert (result.report["accuracy"]["original"], result.report["channels_removed"]) == (100, 0.5)


def test_segmenter_preserves_class_count_and_resolution():
    model = nn.Sequential(
        create_conv_block(3, 32, stride=2), create_conv(32, 5), nn.Upsample(scale_factor=2, mode="bilinear")
    ).eval()
    data = tuple(TensorDataset(x, model(x).argmax(1)) for x in IMAGES)
    result = compile_model(model, data, FIXED_STEP_PASSES)
    masks = run_onnx_model(result.int8_onnx, VAL[0])["output"]
    assert masks.shape == (len(VAL[0]), 5, 16, 16)
    assert (masks.argmax(1) == data[1].tensors[1]).double().mean() > 0.6


def test_regressor_infers_shape_and_task_from_data():
    rows = torch.randn(200, 20)
    model = create_mlp(3)
    result = compile_model(
        model, DataLoader(TensorDataset(rows, torch.randn(200, 3)), 8), "auto", time="2s", max_drop=5
    )
    report = result.report
    assert (report["task"], report["status"], report["accuracy"]["compiled"]) == ("regression", "met", None)
    assert (report["inputs"], report["input_shape_origin"]) == ({"input": [1, 20]}, "from the data")
    assert (run_onnx_model(result.int8_onnx, rows)["output"] - model(rows)).std() < 0.15 * model(rows).std()


def test_single_probability_output_is_binary_classification():
    rows = torch.randn(200, 20)
    labels = (rows[:, 0] > 0).long()
    model = train_model(
        nn.Sequential(create_mlp(1), nn.Sigmoid()), (rows, labels[:, None].float()), F.binary_cross_entropy
    )
    report = compile_model(model, (rows, labels)).report
    assert report["task"] == "classification"
    assert min(report["accuracy"]["original"], report["accuracy"]["compiled"]) > 90


def test_conv1d_model_matches_original():
    model = nn.Sequential(nn.Conv1d(2, 16, 5), nn.BatchNorm1d(16), nn.ReLU(), nn.MaxPool1d(2), nn.Conv1d(16, 3, 3))
    signals = torch.randn(40, 2, 64)
    result = compile_model(model.eval(), TensorDataset(signals))
    assert_close_to_range(run_onnx_model(result.float_onnx, signals)["output"], model(signals), 1e-4)
    assert (run_onnx_model(result.int8_onnx, signals)["output"] - model(signals)).std() < 0.05 * model(signals).std()


def test_compile_with_two_samples_is_not_met(classifier):
    result = compile_model(classifier, (TRAIN[0][:2], TRAIN[1][:2]), FIXED_STEP_PASSES)
    assert result.report["data"] == {"kind": "labelled", "train": 1, "val": 1}
    assert result.report["status"] != "met"
    assert result.report["accuracy"]["drop_bound"] == 100


def test_dynamic_batch_matches_at_every_size(classifier):
    result = compile_model(classifier, (TRAIN, VAL), example_inputs=VAL[0][:1], dynamic_batch=True)
    for content, tolerance in ((result.float_onnx, 1e-4), (result.int8_onnx, 0.1)):
        session = onnxruntime.InferenceSession(content)
        for images in (VAL[0][:1], VAL[0][:2], VAL[0][:5]):
            assert_close_to_range(
                torch.tensor(session.run(None, {"image": images.numpy()})[0]), classifier(images), tolerance
            )


class FixedBatch(Classifier):
    def forward(self, image):
        return super().forward(image).view(1, 4)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (FixedBatch(), {"dynamic_batch": True}, "batch size"),
        (nn.ReLU(), {}, "uses no weights"),
        (create_conv(3, 4), {"passes": FIXED_STEP_PASSES}, "no channels that can be removed"),
        (create_conv(3, 4), {"task": "classification"}, "one row of scores"),
        (create_conv(3, 4), {"example_inputs": torch.zeros(1, 3, 16, 16).byte()}, "models that take floats"),
        (create_conv(3, 4), {"uint8_input": True}, "how they were made from pixels"),
        (create_conv(3, 4), {"uint8_input": True, "preprocessing": {"mean": 0, "std": 1}}, "cannot make from pixels"),
        (create_conv(3, 4), {"preprocessing": {"means": 0}}, "a dict with some of: mean, std"),
        (Classifier().state_dict(), {}, r"Pass a torch\.nn\.Module"),
    ],
)
def test_unsupported_model_or_option_raises_input_error(model, options, message):
    with pytest.raises(slimc.InputError, match=message):
        compile_model(model, IMAGES, **options)


@pytest.mark.parametrize("data", [((TRAIN[0], TRAIN[1] + 1), VAL), (TRAIN, (VAL[0], VAL[1] + 1))], ids=["train", "val"])
def test_out_of_range_label_raises_input_error(classifier, data):
    with pytest.raises(slimc.InputError, match="has the label 4, but the model has 4 classes"):
        compile_model(classifier, data, FIXED_STEP_PASSES)


def test_torchscript_raises_input_error():
    with pytest.raises(slimc.InputError, match="TorchScript"):
        compile_model(torch.jit.ScriptModule(), IMAGES)


def test_model_preprocessing_is_recorded_only_when_applied(classifier):
    model = copy.deepcopy(classifier)
    model.pretrained_cfg = {"mean": (0.5, 0.5, 0.5), "std": (0.25, 0.25, 0.25)}
    from_pixels = compile_model(
        model, generate_frames(32, seed=0), example_inputs=(1, 3, 16, 16), trust_preprocessing=True
    )
    assert read_metadata(from_pixels)["preprocessing"]["std"] == [0.25] * 3
    from_tensors = compile_model(model, (TRAIN, VAL))
    assert from_tensors.report["preprocessing"] is None
    assert "preprocessing" not in read_metadata(from_tensors)


def test_model_class_order_overrides_alphabetical_order(classifier, project):
    model = copy.deepcopy(classifier)
    model.classes, last = list(CLASS_COLORS)[::-1], model.head[2]
    last.load_state_dict({name: tensor.flip(0) for name, tensor in last.state_dict().items()})
    result = compile_model(model, project / "images", trust_preprocessing=True)
    assert (result.report["accuracy"]["original"], read_metadata(result)["class_names"]) == (100, model.classes)
