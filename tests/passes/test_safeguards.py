"""Recovery from divergence, collapse and excessive pruning."""

import pytest
import torch

from slimc.passes import Loss
from tests.helpers.classifiers import VAL
from tests.helpers.passes import (
    STEPS_PER_EPOCH,
    get_group_widths,
    get_pass_names,
    has_note,
    make_distill_entry,
    make_prune_entry,
    run_passes,
)


class FaultInjectionLoss(Loss):
    """Returns a faulty loss in the first training attempt, once progress reaches `start`."""

    start, attempts = 0.0, 0

    def attach(self, student):
        self.attempts += 1
        return ()

    def value(self, step):
        scores = step.outputs[0]
        return (
            self.compute_faulty_loss(scores) if self.attempts == 1 and step.progress >= self.start else 0 * scores.sum()
        )


class CollapseLoss(FaultInjectionLoss):
    name = "one-class"

    def compute_faulty_loss(self, scores):
        return (scores - torch.tensor([1.0, 0, 0, 0])).square().mean()


class NanLoss(FaultInjectionLoss):
    name = "not-a-number"

    def compute_faulty_loss(self, scores):
        return scores.sum() * torch.nan


class DelayedCollapseLoss(CollapseLoss):
    name, start = "late-harm", 0.15


@pytest.mark.parametrize(
    ("loss", "symptom"), [("one-class", "The student collapsed to one class"), ("not-a-number", "The loss diverged")]
)
def test_trainer_retries_with_lower_learning_rate_after_divergence(classifier, loss, symptom):
    recovery = make_distill_entry(steps=30, rate=0.05, batch_size=16, losses={loss: 1e3})
    graph, context = run_passes(classifier, make_prune_entry(ratio=0.5, refit=False), recovery)
    assert f"{symptom} in distill at rate 0.05, so it was undone." in context.notes
    assert get_pass_names(graph.history) == ["prune-channels", "distill"]
    assert (graph(VAL[0])[0].argmax(1) == VAL[1]).float().mean() > 0.9


def test_trainer_detects_finite_loss_divergence(classifier):
    _, context = run_passes(classifier, make_distill_entry(steps=40, rate=20.0, batch_size=16))
    assert has_note(context, "in distill at rate 20, so it was undone")


def test_distill_without_improvement_returns_input_graph(classifier):
    graph, context = run_passes(classifier, make_distill_entry(steps=4, rate=0.05, losses={"one-class": 1e3}))
    assert graph is context.original
    assert has_note(context, "did not improve the model")


def test_early_stopping_restores_best_epoch(classifier):
    recovery = make_distill_entry(epochs=12, patience=3, rate=0.06, losses={"late-harm": 1e3})
    graph, context = run_passes(classifier, make_prune_entry(ratio=0.75, refit=False), recovery)
    drops = [entry["drop"] for entry in context.trainer.log]
    assert graph.history[-1]["steps"] == STEPS_PER_EPOCH * len(drops) < STEPS_PER_EPOCH * 12
    assert context.score(graph).drop == min(drops) < drops[-1]
    assert all({"losses", "accuracy", "scales"} <= set(entry) for entry in context.trainer.log)


OVERPRUNING_PLAN = (
    make_prune_entry(default_ratio=0.97),
    make_distill_entry(steps=2),
    {"name": "step-back", "recovery": {"steps": 6}},
)


def test_step_back_lowers_default_ratio_when_max_drop_is_exceeded(classifier):
    graph, context = run_passes(classifier, *OVERPRUNING_PLAN)
    assert 2 < sum(get_group_widths(graph).values()) < 64
    assert context.score(graph).drop <= 2
    assert has_note(context, "stepped back")
    assert get_pass_names(graph.history).count("prune-channels") == 1


def test_step_back_with_explicit_ratio_keeps_ratio(classifier):
    graph, context = run_passes(classifier, *OVERPRUNING_PLAN, prune=0.94)
    assert sum(get_group_widths(graph).values()) == 4
    assert context.score(graph).drop > 2


def test_prune_in_rounds_returns_last_round_within_max_drop(classifier):
    rounds = {"name": "prune-in-rounds", "step": 0.7, "cut": {"default_ratio": 0.97}, "recovery": {"steps": 2}}
    graph, context = run_passes(classifier, rounds)
    assert [point["drop"] > 2 for point in context.curve] == [False, True]
    assert sum(get_group_widths(graph).values()) == 48
    assert has_note(context, "The round at 97% lost")
