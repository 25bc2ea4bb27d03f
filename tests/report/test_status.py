"""The status, and the reasons and advice that are shown beside it."""

from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch

from slimc.passes import Pass
from tests.helpers.classifiers import CLASS_COLORS, TRAIN, VAL, generate_samples, write_image_directory
from tests.helpers.compile import CALIBRATE, HALVE, compile_model


@dataclass(frozen=True)
class SuppressFirstClass(Pass):
    name: ClassVar[str] = "suppress-first-class"

    def run(self, graph, context):
        graph = graph.copy()
        graph.module.get_submodule("head.2").bias.data[0] -= 100
        return graph


def test_status_with_four_validation_samples_is_unverified(classifier):
    result = compile_model(classifier, (TRAIN, generate_samples(4, seed=1)))
    accuracy, (reason,) = result.report["accuracy"], result.report["unverified_reasons"]
    assert (result.report["status"], accuracy["drop"], accuracy["confidence"]) == ("unverified", 0, 0.9)
    bounds = [accuracy["drop_bound"], *(entry["drop_bound"] for entry in accuracy["bound_forecast"])]
    assert bounds == sorted(set(bounds), reverse=True) and bounds[-1] > accuracy["limit"]
    assert "4 independent validation sample(s)" in reason and f"About {accuracy['required_samples']} " in reason
    assert result.summary().splitlines()[-2:] == [reason, "Status: unverified"]
    confirmed = compile_model(classifier, (TRAIN, generate_samples(accuracy["required_samples"], seed=1)))
    assert confirmed.report["status"] == "met"


def test_status_with_too_few_timed_runs_is_unverified(classifier):
    report = compile_model(classifier, (TRAIN, VAL), max_drop=10, percentile=99.9999, time=0.1).report
    (reason,) = report["unverified_reasons"]
    assert report["status"] == "unverified"
    assert f"{report['latency']['runs']:,} runs were timed" in reason


@pytest.mark.parametrize(("max_class_drop", "status"), [(None, "met"), (20, "missed")])
def test_significant_class_loss_is_shown_and_limited(classifier, max_class_drop, status):
    options = {"max_drop": 50, "max_class_drop": max_class_drop, "class_names": list(CLASS_COLORS)}
    result = compile_model(classifier, (TRAIN, VAL), [SuppressFirstClass(), CALIBRATE], **options)
    assert result.report["status"] == status
    assert result.report["accuracy"]["significant_classes"] == [{"name": "blue", "drop": 100, "samples": 16}]
    assert "blue by 100.0 points on 16 samples" in result.summary().splitlines()[-2]


def test_test_set_is_scored_and_held_to_limit(classifier, tmp_path):
    images = write_image_directory(tmp_path)
    (images / "val").rename(images / "test")
    for name in ("green", "grey"):  # the suppressed class is half of the test set, and a quarter of the rest
        for path in (images / "test" / name).iterdir():
            path.unlink()
    result = compile_model(classifier, images, [SuppressFirstClass(), CALIBRATE], max_drop=40)
    test = result.report["accuracy"]["test"]
    assert (test["samples"], test["original"], test["compiled"]) == (120, 100, 50)
    assert [obstacle[:42] for obstacle in result.report["obstacles"]] == ["On the test set the file loses 50.00 point"]
    assert result.report["evidence"] and all(sentence in result.summary() for sentence in result.report["evidence"])
    assert "Preprocessing: mean 0.485,0.456,0.406;" in result.summary()
    assert result.report["preprocessing_source"].removesuffix(".") in result.summary()


def test_advice_for_untrained_pruned_model_names_distillation(classifier):
    passes = [HALVE | {"ratio": 0.97, "refit": False}, CALIBRATE]
    (obstacle,) = compile_model(classifier, (TRAIN, VAL), passes).report["obstacles"]
    assert "Add distill" in obstacle and "--time" not in obstacle


def test_advice_for_quantization_loss_does_not_name_time():
    """One outlier in each input sets the int8 range, and every other value rounds to zero."""
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 4, bias=False))
    model[1].weight.data[:, 0] = 0
    inputs = torch.randn(128, 3, 4, 4)
    inputs[:, 0, 0, 0] = 1e4
    passes = [CALIBRATE | {"equalize": "off"}]
    (obstacle,) = compile_model(model, inputs, passes, task="classification").report["obstacles"]
    assert "The cause is int8 rounding" in obstacle and "--time" not in obstacle


def test_training_that_lowers_every_score_is_reported(classifier):
    passes = [HALVE, {"name": "distill", "steps": 30, "rate": 0.01, "always_keep": True}, CALIBRATE]
    result = compile_model(
        classifier,
        (TRAIN, VAL),
        passes,
        loss=lambda outputs, labels: 1e4 * outputs.softmax(1).gather(1, labels[:, None]).mean(),
    )
    assert "Training made every candidate worse" in result.summary()
    assert "more time would not help" in result.report["obstacles"][0]
    assert 0 < result.report["training_seconds"] < result.report["seconds"]


def test_accuracy_miss_with_no_time_for_training_advises_a_longer_time(classifier):
    result = compile_model(classifier, (TRAIN, VAL), [SuppressFirstClass(), "distill", CALIBRATE], time=0.001)
    assert result.report["training"] == []
    assert "No time was left for training" in result.summary()


def test_training_with_no_steps_is_not_reported_as_harmful(classifier):
    result = compile_model(classifier, (TRAIN[0], VAL[0]), "auto", task="regression", prune=0.9, time=0.001)
    assert result.report["training"] == []
    assert "No time was left for training" in result.summary() and "candidate worse" not in result.summary()
