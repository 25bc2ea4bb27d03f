"""Distillation losses, teachers, and the temperature and learning-rate trials."""

import math

import pytest
import torch
from torch import nn

import slimc
from slimc.evaluation.tasks import Classification, Task
from slimc.passes import Distill, FineTune
from slimc.train.feature_losses import HeadsLoss
from slimc.train.losses import LabelLoss, SoftLoss, Step
from slimc.train.teacher import DistillationBatch
from tests.helpers.classifiers import (
    TRAIN,
    VAL,
    Classifier,
    create_conv_block,
    create_head,
    generate_samples,
    train_model,
)
from tests.helpers.compile import CALIBRATE, compile_model, read_report, run_command
from tests.helpers.passes import (
    DATA,
    STEPS_PER_EPOCH,
    get_pass_names,
    has_note,
    make_distill_entry,
    make_prune_entry,
    run_passes,
)

# At temperature 2, the teacher's probabilities are (3/4, 1/4) and the student's (1/2, 1/2).
TEACHER_LOGITS, STUDENT_LOGITS = torch.tensor([[2 * math.log(3), 0.0]]), torch.zeros(1, 2)
SOFT_LOSS, HARD_LOSS = 2**2 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5)), math.log(2)


def build_small_student():
    return nn.Sequential(create_conv_block(3, 8, stride=2), create_conv_block(8, 8, stride=2), create_head(8, 4))


def build_step(progress, labels):
    return Step(Classification(), DistillationBatch((), labels, [TEACHER_LOGITS]), [STUDENT_LOGITS], {}, progress)


def test_distill_loss_with_soft_weight_schedule_matches_closed_form(classifier):
    options = Distill(temperature=2, soft_weight=0.3, first_soft_weight=0.1)
    terms = [
        term for term in options.build_loss_terms(*run_passes(classifier)) if isinstance(term, SoftLoss | LabelLoss)
    ]
    early, late = (
        float(sum(term(build_step(progress, torch.tensor([0]))) for term in terms)) for progress in (0.24, 0.25)
    )
    assert (early, late) == pytest.approx((0.1 * SOFT_LOSS + 0.9 * HARD_LOSS, 0.3 * SOFT_LOSS + 0.7 * HARD_LOSS))


def test_detector_loss_uses_kl_for_classes_and_mse_for_boxes():
    scores, zeros = (x[:, :, None].expand(1, 2, 5) for x in (TEACHER_LOGITS, STUDENT_LOGITS))
    boxes = torch.tensor([[1.0, 5.0]])  # their variance is 4
    step = Step(Task(), DistillationBatch((), None, [scores, boxes]), [zeros, boxes + 1], {}, 0.0)
    assert float(HeadsLoss({0: 1}, temperature=2)(step)) == pytest.approx(SOFT_LOSS + 1 / 4)


def test_distill_with_class_outputs_and_features_reduces_both_losses():
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.classes, self.boxes = (
                create_conv_block(3, 16, stride=2),
                nn.Conv2d(16, 3, 1),
                nn.Conv2d(16, 4, 1),
            )

        def forward(self, x):
            x = self.trunk(x)
            return {"classes": self.classes(x), "boxes": self.boxes(x)}

    recovery = make_distill_entry(
        steps=8 * STEPS_PER_EPOCH, rate=0.01, class_outputs={"classes": 1}, features={"trunk": "trunk"}
    )
    _, context = run_passes(
        Detector().eval(), make_prune_entry(ratio=0.5, refit=False), recovery, data=(TRAIN[0], VAL[0])
    )
    first, last = context.trainer.log[0]["losses"], context.trainer.log[-1]["losses"]
    assert set(first) == {"HeadsLoss", "FeatureLoss"}
    assert last["HeadsLoss"] < 0.6 * first["HeadsLoss"]
    assert last["FeatureLoss"] < 0.3 * Distill.feature_weight  # most of the teacher's map is explained


@pytest.mark.parametrize("labelled", [True, False])
def test_distill_with_untrained_student_learns_from_frozen_teacher(classifier, labelled):
    # The student's feature map is 8x4x4 and the teacher's is 32x8x8.
    distillation = make_distill_entry(steps=10 * STEPS_PER_EPOCH, rate=0.01, soft_weight=1, features={"1": "block"})
    data = DATA if labelled else (TRAIN[0], VAL[0])
    graph, context = run_passes(build_small_student(), distillation, data=data, teacher=classifier)
    assert (graph(VAL[0])[0].argmax(1) == VAL[1]).float().mean() > 0.9
    assert context.trainer.log[-1]["losses"]["FeatureLoss"] < context.trainer.log[0]["losses"]["FeatureLoss"]
    assert has_note(context, "The teacher scores 100.0" if labelled else "agreement is measured with the teacher")
    teacher = context.trainer.teacher.graph.module
    assert not teacher.training
    assert all(tensor.grad is None and not tensor.requires_grad for tensor in teacher.parameters())


def test_distill_with_external_teacher_matches_its_predictions(classifier):
    shifted = train_model(Classifier(), (TRAIN[0], (TRAIN[1] + 1) % 4))
    graph, _ = run_passes(classifier, make_distill_entry(steps=30, rate=0.01), data=(TRAIN[0], VAL[0]), teacher=shifted)
    assert (graph(VAL[0])[0].argmax(1) == (VAL[1] + 1) % 4).float().mean() > 0.9


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        (
            lambda: nn.Sequential(create_conv_block(3, 4), create_head(4, 7)),
            r"shapes \[\(1, 7\)\] and the model's \[\(1, 4\)\]",
        ),
        (lambda: nn.Sequential(build_small_student(), nn.Softmax(1)), "End both the same way"),
        (build_small_student, "The teacher scores .* about what guessing"),
        (lambda: "missing.pt", "The teacher cannot be used"),
    ],
)
def test_compile_with_incompatible_teacher_raises_input_error(classifier, teacher, message):
    with pytest.raises(slimc.InputError, match=message):
        compile_model(classifier, DATA, teacher=teacher())


def test_cli_with_teacher_and_size_budgets_reports_violations(weights, project, tmp_path):
    (tmp_path / "plan.toml").write_text('[[passes]]\nname = "calibrate"\nforms = {}\n')
    outcome = run_command(
        *("compile", *weights, "--data", project / "images", "--plan", tmp_path / "plan.toml", "--time", "5s"),
        *("--teacher", weights[0], "--teacher-arch", weights[2], "--max-size", "2kB", "--max-parameters", "1.5k"),
        *("-o", tmp_path / "out"),
    )
    assert (outcome.status, read_report(tmp_path / "out")["status"]) == (1, "missed")
    for text in (
        "The teacher scores 100.0",
        "bytes, over the budget of 2,000",
        "parameters, over the budget of 1,500",
    ):
        assert text in outcome.out


def test_assistant_after_pruning_replaces_teacher(classifier):
    graph, context = run_passes(
        classifier,
        make_prune_entry(widths={"stem.0": 24}),
        make_distill_entry(steps=3),
        "assistant",
        make_prune_entry(ratio=0.75),
    )
    assert context.trainer.teacher.graph.module.get_submodule("stem.0").out_channels == 24
    assert get_pass_names(graph.history)[-2:] == ["assistant", "prune-channels"]


@pytest.mark.parametrize("cache", [True, False])
def test_assistant_cache_option_controls_teacher_cache(classifier, cache):
    _, context = run_passes(classifier, {"name": "assistant", "cache": cache}, make_distill_entry(steps=3))
    assert bool(context.trainer.teacher.cache_entries) == cache


def test_temperature_sweep_trains_with_lowest_loss_temperature(classifier):
    sweep = make_distill_entry(steps=12, temperatures=[3.5, 5, 6], rate=3e-3)
    graph, context = run_passes(
        classifier, make_prune_entry(ratio=0.5, refit=False), sweep, max_drop=100, data=(TRAIN[0], VAL[0])
    )
    trials = [entry for entry in context.trainer.log if entry["stage"] == "sweep"]
    assert [trial["temperature"] for trial in trials] == [3.5, 5, 6]
    assert len({trial["loss"] for trial in trials}) == 3
    best = min(trials, key=lambda trial: trial["loss"])["temperature"]
    assert (graph.history[-1]["temperature"], graph.history[-1]["steps"]) == (best, 12)
    assert "temperatures" not in graph.history[-1]


def get_rate_trials(context):
    return {entry["rate"]: entry["loss"] for entry in context.trainer.log if entry["stage"] == "rate"}


@pytest.fixture(scope="module")
def pruned_with_large_dataset(classifier):
    return run_passes(classifier, make_prune_entry(ratio=0.75, refit=False), data=(generate_samples(400, seed=2), VAL))


@pytest.mark.parametrize(("rate", "most_rate", "selected_rate"), [(1e-4, 1e-3, 9e-4), (1e-4, 2e-4, 1e-4)])
def test_rate_trials_with_low_rate_increase_it_up_to_most_rate(
    pruned_with_large_dataset, rate, most_rate, selected_rate
):
    graph, context = pruned_with_large_dataset
    tuned = Distill(rate=rate, most_rate=most_rate, batch_size=4).tune_options(graph, context.score(graph), context)
    assert (tuned.rate, tuned.most_rate) == (selected_rate, None)


def test_rate_trials_stop_when_loss_increases(classifier):
    graph, context = run_passes(classifier, data=(generate_samples(400, seed=2)[0], VAL[0]))
    selected_rate = Distill(rate=0.01, most_rate=100, batch_size=4).find_learning_rate(graph, context)
    trials = get_rate_trials(context)
    assert selected_rate < 1 and trials[selected_rate] <= 1.05 * min(trials.values())


@pytest.mark.parametrize(
    "options", [{"batch_size": 8}, {"batch_size": 4, "steps": 500}, {"batch_size": 4, "epochs": 5}]
)
def test_rate_trials_with_small_dataset_or_short_run_are_skipped(pruned_with_large_dataset, options):
    graph, context = pruned_with_large_dataset
    context.trainer.log.clear()
    assert Distill(rate=1e-4, most_rate=1e-3, **options).find_learning_rate(graph, context) == 1e-4
    assert not context.trainer.log


def test_fine_tune_uses_only_labels_and_derives_rate_from_drop(classifier):
    graph, context = run_passes(classifier, {"name": "fine-tune", "steps": STEPS_PER_EPOCH})
    assert set(context.trainer.log[0]["losses"]) == {"LabelLoss"}
    scores = (type(context.evaluator.original)(0, 0, drop, 0, 0, None, None) for drop in (1, 5, 40))
    rates = [FineTune(original_rate=0.1).tune_options(graph, score, context).rate for score in scores]
    assert rates == pytest.approx([0.01, 0.002, 0.001])
    with pytest.raises(slimc.InputError, match="needs labels"):
        compile_model(classifier, VAL[0], ["fine-tune", CALIBRATE])
