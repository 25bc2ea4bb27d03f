"""What the search leaves for other limits, for an interrupt and for a late failure."""

from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch
from torch import nn

from slimc.passes import Distill, Pass, PruneChannels
from slimc.passes.search.trial_runner import TrialRunner
from tests.helpers.classifiers import TRAIN, create_conv_block, create_head, generate_samples, train_model
from tests.helpers.compile import compile_model

DATA = TRAIN, generate_samples(160, 5)
OPTIONS = {"target": "arm64", "max_drop": 10, "time": "20s"}  # estimated latencies do not depend on the machine's load


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return train_model(nn.Sequential(create_conv_block(3, 64), create_conv_block(64, 96), create_head(96, 4)))


@pytest.fixture(scope="module")
def unpruned_ms(model):
    return compile_model(model, DATA, target="arm64").report["latency"]["high_ms"]


def raise_after_first_trial(monkeypatch, error):
    """End the search as a signal or a failing trial would, once one checkpoint exists."""
    run_trial = TrialRunner.run_trial

    def run_then_raise(*arguments):
        run_trial(*arguments)
        raise error

    monkeypatch.setattr(TrialRunner, "run_trial", run_then_raise)


def test_search_with_several_budgets_delivers_a_file_for_each(model, unpruned_ms):
    budgets = [0.7 * unpruned_ms, 0.45 * unpruned_ms, 2 * unpruned_ms]
    report = compile_model(model, DATA, "auto", **OPTIONS | {"latency_ms": budgets, "time": "8s"}).report
    assert [entry["latency_ms"] for entry in report["budgets"]] == budgets
    assert report["budgets"][0]["file"] == "model.int8.onnx"
    assert all(entry["ms"] <= entry["latency_ms"] for entry in report["budgets"])


def test_later_run_starts_from_stored_checkpoint_and_replays_exactly(model, unpruned_ms, cache_directory):
    options = OPTIONS | {"time": "8s"}
    first = compile_model(model, DATA, "auto", **options, latency_ms=0.7 * unpruned_ms)
    later = compile_model(model, DATA, "auto", **options, latency_ms=0.45 * unpruned_ms)
    first_training = next(step for step in first.report["plan"] if step["name"] == "distill")
    assert first_training in later.report["plan"]
    assert later.report["parameters"]["compiled"] < first.report["parameters"]["compiled"]
    assert compile_model(model, DATA, later.report["plan"], **options).int8_onnx == later.int8_onnx


@pytest.mark.parametrize("accepts", [False, True])
def test_interrupt_offers_best_result_so_far(model, unpruned_ms, monkeypatch, accepts):
    raise_after_first_trial(monkeypatch, KeyboardInterrupt)
    offers = []
    options = OPTIONS | {"latency_ms": 0.6 * unpruned_ms, "time": "5s"}
    options["on_interrupt"] = lambda description: offers.append(description) or accepts
    if accepts:
        assert compile_model(model, DATA, "auto", **options).report["latency"]["high_ms"] <= 0.6 * unpruned_ms
    else:
        with pytest.raises(KeyboardInterrupt):
            compile_model(model, DATA, "auto", **options)
    assert len(offers) == 1


def test_failed_trial_keeps_earlier_checkpoint(model, unpruned_ms, monkeypatch):
    raise_after_first_trial(monkeypatch, MemoryError("out of memory"))
    report = compile_model(model, DATA, "auto", **OPTIONS | {"latency_ms": 0.6 * unpruned_ms, "time": "5s"}).report
    assert report["channels_removed"] > 0
    assert any("MemoryError: out of memory" in note for note in report["notes"])


def test_model_just_inside_budget_is_pruned_to_the_margin(model, unpruned_ms):
    report = compile_model(model, DATA, "auto", **OPTIONS | {"latency_ms": unpruned_ms / 0.99, "time": "4s"}).report
    assert report["latency"]["high_ms"] < 0.98 * unpruned_ms


@dataclass(frozen=True)
class ProposeDamaged(Pass):
    """Return a model that always predicts one class, with a half-width model and the input as its fallbacks."""

    name: ClassVar[str] = "propose-damaged"

    def run(self, graph, context):
        half = context.apply(Distill(steps=20), context.apply(PruneChannels(ratio=0.5), graph))
        damaged = context.apply(PruneChannels(ratio=0.75), half).copy()
        list(damaged.module.parameters())[-1].data[0] += 1000
        return damaged.with_provenance(fallbacks=(graph, half))


@dataclass(frozen=True)
class CopyGraph(Pass):
    name: ClassVar[str] = "copy-graph"

    def run(self, graph, context):
        return graph.copy()


def test_rescue_delivers_fastest_passing_fallback_through_the_plan_as_written(model):
    passes = [ProposeDamaged(), CopyGraph(), {"name": "calibrate", "samples": 20}, "rescue"]
    report = compile_model(model, DATA, passes, **OPTIONS).report
    assert report["channels_removed"] == pytest.approx(0.5, abs=0.03)
    assert report["accuracy"]["drop"] <= 10
    assert [step["name"] for step in report["plan"]][-2:] == ["copy-graph", "calibrate"]
    assert report["plan"][-1]["samples"] == 20
