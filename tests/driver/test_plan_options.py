"""Validation of plans, and the effect of their options."""

from datetime import timedelta

import numpy as np
import pytest

import slimc
from tests.helpers.classifiers import TRAIN, VAL
from tests.helpers.compile import CALIBRATE, HALVE, compile_model, run_onnx_model

LOWER_RESOLUTION = {"name": "lower-resolution", "size": [12, 12]}


@pytest.mark.parametrize(
    ("passes", "error", "message"),
    [
        (["calibrate", HALVE], slimc.PassOrderError, "prune-channels cannot come after calibrate"),
        (["qat", "calibrate"], slimc.PassOrderError, "Put calibrate before it"),
        (["calibrate", "calibrate"], slimc.PassOrderError, "nothing left to calibrate"),
        ([HALVE], slimc.PassOrderError, "never quantizes"),
        (["prune_channels", "calibrate"], slimc.InputError, "Did you mean 'prune-channels'"),
        ([{"name": "distill", "step": 3}, "calibrate"], slimc.InputError, "Did you mean 'steps'"),
        ([{"name": "distill", "steps": "many"}, "calibrate"], slimc.InputError, "steps = 'many' is wrong"),
        ([HALVE | {"ratio": 50}, "calibrate"], slimc.InputError, "below 1"),
        (["lower-resolution", "calibrate"], slimc.InputError, "lacks an option.*size"),
        ([{"ratio": 0.5}], slimc.InputError, "has no name"),
        ([0.5], slimc.InputError, "Give each pass as a name"),
    ],
)
def test_invalid_passes_raise_before_model_is_loaded(passes, error, message):
    with pytest.raises(error, match=message):
        compile_model("missing.pt", None, passes)


@pytest.mark.parametrize(
    ("given", "seconds"),
    [("90s", 90), ("1h30m", 5400), ("2 Minutes", 120), ("45", 45), (1.5, 1.5), (timedelta(minutes=2), 120)],
)
def test_plan_parses_durations(given, seconds):
    assert slimc.Plan(time=given).seconds == seconds


@pytest.mark.parametrize(
    "fields",
    [
        *({"time": text} for text in ("", "1h30", "1:30", "5ms", "-1", 0, None)),
        *({"max_drop": None}, {"prune": True}, {"percentile": 0.99}, {"seed": 1.5}, {"class_names": "cat,dog"}),
    ],
    ids=str,
)
def test_invalid_plan_field_is_named_in_error(fields):
    with pytest.raises(slimc.InputError, match=next(iter(fields)).replace("_", ".")):
        slimc.Plan(**fields)


def test_plan_converts_numpy_scalars_to_builtins():
    plan = slimc.Plan(latency_ms=np.float32(2), seed=np.int64(3))
    assert (repr(plan.latency_ms), repr(plan.seed)) == ("2.0", "3")


def test_compile_with_non_plan_raises_input_error(classifier):
    with pytest.raises(slimc.InputError, match=r"Pass a slimc\.Plan"):
        slimc.compile(classifier, {"latency_ms": 2})


def test_lower_resolution_is_reported_and_preserves_input_shape(classifier):
    result = compile_model(classifier, (TRAIN, VAL), [LOWER_RESOLUTION, CALIBRATE])
    assert "from 16x16 to 12x12" in result.summary()
    assert run_onnx_model(result.int8_onnx, VAL[0])["output"].shape == (len(VAL[0]), 4)


def test_keep_resolution_overrides_plan_and_budget(classifier):
    with pytest.raises(slimc.InputError, match="--keep-resolution forbids it"):
        compile_model(classifier, (TRAIN, VAL), [LOWER_RESOLUTION, CALIBRATE], keep_resolution=True)
    search = [{"name": "search", "levers": ["resolution"]}, CALIBRATE]
    options = {"latency_ms": 1e-4, "time": "1s", "target": "raspberry-pi-3"}
    free, kept = (
        compile_model(classifier, (TRAIN, VAL), search, keep_resolution=keep, **options) for keep in (False, True)
    )
    assert free.report["resolution"]["inside"] < kept.report["resolution"]["inside"] == [16, 16]


def test_pass_ratio_conflicting_with_prune_is_missed(classifier):
    result = compile_model(classifier, (TRAIN, VAL), [HALVE, CALIBRATE], prune=0.2, max_drop=100)
    assert (result.report["status"], result.passed) == ("missed", False)
    assert "removed 50% of the unlocked channels, not the 20%" in result.summary()


def test_search_plan_replays_to_same_shapes(classifier, tmp_path):
    options = {"latency_ms": 1e-4, "max_drop": 100}
    searched = compile_model(classifier, (TRAIN, VAL), "auto", time="2s", **options)
    replayed = compile_model(classifier, (TRAIN, VAL), searched.save(tmp_path) / "plan.toml", time=0.001, **options)
    assert searched.report["parameters"]["compiled"] < searched.report["parameters"]["original"]
    for key in ("parameters", "widths", "resolution"):
        assert replayed.report[key] == searched.report[key]
    assert all("steps" in step for step in searched.report["plan"] if step["name"] in ("distill", "qat"))
    assert all("forms" in step for step in searched.report["plan"] if step["name"] == "calibrate")
