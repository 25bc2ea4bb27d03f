"""When quantization-aware training runs."""

import pytest

from tests.helpers.classifiers import TRAIN, VAL
from tests.helpers.compile import CALIBRATE, HALVE, compile_model


@pytest.mark.parametrize(
    ("earlier_passes", "options"), [([], {"max_drop": 10}), ([], {"max_parameters": 10**6}), ([HALVE], {})]
)
def test_qat_with_nothing_to_recover_is_skipped(classifier, earlier_passes, options):
    passes = [*earlier_passes, CALIBRATE, {"name": "qat", "epochs": 1}]
    assert compile_model(classifier, (TRAIN, VAL), passes, time="10h", **options).report["training"] == []


def test_qat_with_steps_always_trains(classifier):
    assert compile_model(classifier, (TRAIN, VAL), [CALIBRATE, {"name": "qat", "steps": 1}], max_drop=10).report[
        "training"
    ]


def test_qat_after_lossy_calibration_trains(classifier):
    inputs, labels = TRAIN
    outliers = inputs.clone()
    outliers[:, :, 0, 0] = 1e4  # widens the calibrated ranges until the validation images round to zero
    passes = [CALIBRATE, {"name": "qat", "epochs": 1}]
    assert compile_model(classifier, ((outliers, labels), VAL), passes, time="10h").report["training"]
