"""End-to-end tests of each task, from the model and the data directory to the report."""

import shutil
from dataclasses import replace

import pytest
import torch
from torch import nn

from slimc import InputError
from slimc.data.augmentation import UNCACHED_SLOT, Augmentation
from slimc.evaluation.evaluator import create_torch_runner
from slimc.passes.analysis.gradient_probe import backpropagate_noise
from slimc.report.changed_predictions import find_changed_predictions, find_worst_class
from slimc.train.teacher import Teacher
from tests.helpers import synthetic_datasets
from tests.helpers.compile import CALIBRATE, HALVE, compile_model, run_onnx_model
from tests.helpers.passes import has_note, make_distill_entry, run_passes
from tests.helpers.synthetic_datasets import NAMES, UNIT, Detector, OcrModel, Segmenter
from tests.passes.test_docs import run_examples

PASSES = [HALVE, make_distill_entry(steps=6), CALIBRATE, {"name": "qat", "steps": 2}]


@pytest.fixture(scope="module")
def data_directories(tmp_path_factory):
    writers = {
        "detection": synthetic_datasets.write_yolo,
        "segmentation": synthetic_datasets.write_masks,
        "ctc": synthetic_datasets.write_texts,
    }
    return {task: write(tmp_path_factory.mktemp(task)) for task, write in writers.items()}


def run_task_passes(model, data, *passes, **options):
    return run_passes(model, *passes, data=data, preprocessing=UNIT, **options)


CASES = [
    ("detection", Detector, NAMES, "mAP50", "HeadMapsLoss"),
    ("segmentation", Segmenter, ["none", *NAMES], "mIoU", "HeadMapsLoss"),
    ("ctc", OcrModel, ["RG"], "sequence accuracy", "LabelLoss"),
]


@pytest.mark.parametrize(("task", "model", "names", "metric", "term"), CASES)
def test_compile_with_task_labels_infers_task_and_meets_constraints(
    data_directories, tmp_path, task, model, names, metric, term
):
    result = compile_model(model(), data_directories[task], PASSES, preprocessing=UNIT, class_names=names, max_drop=10)
    report, accuracy = result.report, result.report["accuracy"]
    expected_status = "unverified" if task == "ctc" else "met"  # 12 right-or-wrong samples cannot verify 10 points
    assert (report["task"], accuracy["metric"], report["status"]) == (task, metric, expected_status)
    assert accuracy["original"] > 95
    assert accuracy["drop_interval"][0] <= accuracy["drop"] <= accuracy["drop_interval"][1]
    assert (report["channels_removed"], report["preprocessing"]["resize"]) == (0.5, "stretch")
    assert term in report["training"][0]["losses"]
    assert metric in (result.save(tmp_path) / "report.html").read_text()


@pytest.mark.parametrize(("task", "model", "names"), [case[:3] for case in CASES])
def test_report_with_suppressed_class_names_it_as_worst(data_directories, task, model, names):
    graph, context = run_task_passes(model(), data_directories[task], class_names=names)
    without_green = graph.copy()
    without_green.module.get_submodule("scores").bias.data[-1] = -99
    score = context.evaluator.evaluate_model(create_torch_runner(without_green, context.trainer.device_config))
    assert find_worst_class(score, context.data) == {
        "name": names[-1][-1 if task == "ctc" else 0 :],
        "drop": pytest.approx(100, abs=5),
    }
    changed = find_changed_predictions(score, context.evaluator, context.data)
    example = changed["examples"][0]
    assert changed["count"] == 12
    assert [("G" if task == "ctc" else "green") in example[key] for key in ("label", "original", "compiled")] == [
        1,
        1,
        0,
    ]


@pytest.mark.parametrize(("task", "model", "names"), [case[:3] for case in CASES])
def test_task_inference_without_labels_defaults_to_regression(data_directories, tmp_path, task, model, names):
    shutil.copytree(data_directories[task], tmp_path / "a", ignore=shutil.ignore_patterns("labels*", "masks"))
    _, context = run_task_passes(model(), tmp_path / "a")
    assert context.evaluator.task.name == "regression"
    assert has_note(context, f"--task {task}")
    _, context = run_task_passes(model(), tmp_path / "a", task=task)
    assert (context.evaluator.task.name, context.evaluator.original.accuracy, context.evaluator.original.agreement) == (
        task,
        None,
        100,
    )


@pytest.mark.parametrize(
    ("task", "model", "options", "message"),
    [
        ("detection", Detector, {"class_names": NAMES[::-1]}, r"scores 0\.0 mAP50 .* almost none"),
        ("segmentation", Segmenter, {"preprocessing": {"mean": 2, "std": 1}}, "does not fit the model"),
        (
            "segmentation",
            Segmenter,
            {"preprocessing": {"mean": 2, "std": 1}, "trust_preprocessing": True},
            "guessing among 3 classes",
        ),
        ("ctc", OcrModel, {"class_names": "GR"}, "reads '[RG]{3}' as '[RG]{3}'"),
        ("ctc", OcrModel, {}, "Give its alphabet"),
        ("ctc", OcrModel, {"class_names": "ABCDE"}, "lists 5 symbols"),
        ("detection", Segmenter, {}, "--task detection needs"),
        ("segmentation", OcrModel, {"example_inputs": (1, 3, 8, 48)}, "--task segmentation needs"),
        ("detection", Detector, {"passes": [{"name": "fine-tune"}, CALIBRATE]}, "only for scoring"),
    ],
)
def test_compile_with_mismatched_task_raises_input_error(data_directories, task, model, options, message):
    with pytest.raises(InputError, match=message):
        compile_model(model(), data_directories[task], task=task, **{"preprocessing": UNIT} | options)


@pytest.mark.parametrize("layout", ["rows", "pair"])
def test_evaluator_with_other_box_layouts_scores_before_and_after_nms(data_directories, layout):
    graph, context = run_task_passes(Detector(layout), data_directories["detection"])
    evaluator, run = context.evaluator, create_torch_runner(graph, context.trainer.device_config)
    assert (evaluator.original.accuracy, context.data.class_names[-2:]) == (100, NAMES)

    def detect_red_only(inputs):
        red = evaluator.task.decoder.classes[0]
        detections = [rows[rows[:, 4] == red] for rows in evaluator.task.decoder.decode_detections(run(inputs))]
        return [(rows[:, :4], rows[:, 5], rows[:, 4].long()) for rows in detections]

    assert evaluator.evaluate_detections(detect_red_only).drop == 50


def test_segmentation_with_downsampled_output_keeps_accuracy(data_directories):
    assert (
        run_task_passes(Segmenter(upsamples=False), data_directories["segmentation"])[1].evaluator.original.accuracy
        > 95
    )


@pytest.mark.parametrize(
    ("layout", "blank", "activation"),
    [
        ("NCT", "last", lambda x: x),
        ("NTC", "last", lambda x: x.log_softmax(1)),
        ("NCT", "first", lambda x: x.softmax(1)),
        ("TNC", "first", lambda x: x.log_softmax(1)),
    ],
)
def test_ctc_from_outputs_infers_layout_and_blank(data_directories, layout, blank, activation):
    model = OcrModel(layout, blank, activation)
    graph, context = run_task_passes(
        model, data_directories["ctc"], make_distill_entry(steps=2), class_names="RG", task="ctc"
    )
    assert (context.evaluator.original.accuracy, context.score(graph).accuracy) == (100, 100)
    assert context.data.class_names.index("") == (0 if blank == "first" else 2)
    assert not context.trainer.teacher.augmentation.flips
    unnamed = type(context.evaluator.task).from_outputs(
        graph, graph(*context.data.val.read_batch(range(4)).inputs), None
    )
    assert unnamed == replace(context.evaluator.task, alphabet=None)


@pytest.mark.parametrize(("task", "model"), [case[:2] for case in CASES[:2]])
def test_dense_teacher_cache_with_augmentation_matches_uncached_targets(data_directories, task, model):
    graph, context = run_task_passes(model(), data_directories[task])
    teacher, image_counts, indices = context.trainer.teacher, [], list(range(16))
    augmentation = replace(teacher.augmentation | Augmentation(0.6, flips=True), color_jitter=0.0)
    teacher.augmentation = augmentation
    first = teacher.graph.module.get_submodule("body.0")
    first.register_forward_hook(
        lambda _, x, y: image_counts.append(int(x[0].flatten(1).any(1).sum()))
    )  # zeros pad a batch
    sampled_params = [augmentation.sample_params(16, torch.Generator().manual_seed(step), 0.8) for step in range(80)]
    batch = [teacher.compute_targets(indices, params, graph) for params in sampled_params][-1]
    uncached_count = sum(
        int((params.slots == UNCACHED_SLOT).sum()) for params in sampled_params if params.slots is not None
    )
    assert sum(image_counts) <= 16 * max(1, augmentation.slot_count) + uncached_count < 80 * 16 / 2
    assert context.evaluator.task.compute_sample_agreement(graph(*batch.inputs), batch.outputs).mean() > 0.97
    if batch.labels is not None:
        assert (
            context.evaluator.task.compute_metric(
                context.evaluator.task.decode_outputs(batch.outputs), batch.labels
            ).compute_value()
            > 0.85
        )

    uncached_teacher = Teacher(
        teacher.graph, teacher.samples, context.evaluator.task, context.trainer.device_config, cache=False
    )
    uncached_teacher.augmentation = augmentation
    recomputed = uncached_teacher.compute_targets(indices, sampled_params[-1], graph)
    for name in ("inputs", "outputs", "head_maps"):
        torch.testing.assert_close(getattr(recomputed, name), getattr(batch, name), rtol=0.01, atol=0.01)


def test_augmentation_with_flip_sensitive_teacher_disables_flips(data_directories):
    class LeftHalfOnly(Segmenter):
        def forward(self, image):
            return (
                self.scores(self.body(image))
                + torch.tensor([[50.0] * 8 + [0] * 8, [0] * 16, [0] * 8 + [50] * 8])[:, None]
            )

    images = data_directories["segmentation"] / "train" / "images"
    samples = [torch.rand(3, 32, 32) for _ in range(4)]
    assert run_task_passes(Segmenter(), images, task="segmentation")[1].trainer.teacher.augmentation.flips
    assert not run_task_passes(LeftHalfOnly(), torch.stack(samples), task="segmentation")[
        1
    ].trainer.teacher.augmentation.flips


def test_head_maps_with_two_levels_are_branch_points():
    class TwoLevels(nn.Module):
        def __init__(self):
            super().__init__()
            self.fine, self.coarse = nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, 12, 2, 2)
            self.bins = nn.Conv2d(2, 1, 1)
            self.boxes, self.scores = (
                nn.ModuleList(nn.Sequential(nn.Conv2d(c, 5, 1), nn.SiLU(), nn.Conv2d(5, out, 1)) for c in (8, 12))
                for out in (8, 2)
            )

        def forward(self, image):
            maps = [fine := self.fine(image).relu(), self.coarse(fine).relu()]
            boxes, scores = (
                torch.cat([head(x).flatten(2) for head, x in zip(heads, maps, strict=True)], 2)
                for heads in (self.boxes, self.scores)
            )
            return torch.cat([10 + self.bins(boxes.unflatten(1, (2, 4)).softmax(1))[:, 0], scores.sigmoid()], 1)

    _, context = run_passes(TwoLevels(), data=torch.rand(6, 3, 32, 32), task="detection")
    assert [node.meta["shape"] for node in context.trainer.teacher.head_maps] == [(1, 8, 4, 4), (1, 12, 2, 2)]


def test_gradient_probe_on_detector_concentrates_on_objects(data_directories):
    graph, context = run_task_passes(Detector(), data_directories["detection"])
    (offsets,) = (node for node in graph.nodes if node.target == "offsets")
    inputs = context.data.val.read_batch([0]).inputs
    ((_, x, gradient),) = backpropagate_noise(graph, inputs, [(offsets, 0)], task=context.evaluator.task)
    magnitude, objects = gradient.abs().sum(1), x.amax(1) > 0.5
    assert magnitude[objects].min() > 50 * magnitude[~objects].max()


def test_compile_with_documented_user_loss_and_metric_reports_them():
    rows, model = torch.randn(200, 8), nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
    points = model(rows).detach() + 0.03 * torch.randn(200, 2)
    options = run_examples("tasks.md")["options"]
    result = compile_model(model, ((rows[:150], points[:150]), (rows[150:], points[150:])), PASSES, **options)
    accuracy = result.report["accuracy"]
    outputs = run_onnx_model(result.int8_onnx, rows[150:])["output"]
    assert accuracy["metric"] == "within_reach"
    assert accuracy["compiled"] == pytest.approx(100 * float(options["metric"](outputs, points[150:]).float().mean()))
    assert "LabelLoss" in result.report["training"][0]["losses"]


def test_user_functions_without_labels_receive_original_outputs():
    def compute_similarity(outputs, target):
        return torch.cosine_similarity(outputs, target).mean()

    rows, model = torch.randn(100, 8), nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 6))
    options = {"task": "regression", "metric": compute_similarity, "loss": lambda *pair: 1 - compute_similarity(*pair)}
    graph, context = run_passes(model, HALVE, make_distill_entry(steps=2), data=(rows[:70], rows[70:]), **options)
    score = context.evaluator.evaluate_model(create_torch_runner(graph, context.trainer.device_config))
    assert score.agreement == pytest.approx(
        100 * float(compute_similarity(graph(rows[70:])[0], model(rows[70:])).detach()), abs=1e-3
    )
    assert 0 < score.standard_error < score.drop
    assert "UserLoss" in context.trainer.log[0]["losses"]
    with pytest.raises(InputError, match="a value of at most 1"):
        run_passes(model, data=rows, metric=lambda outputs, target: 97.0)
