"""The keys of `losses` in training.jsonl and report.json are class names, so renaming a loss changes users' files."""

import json

import pytest

from slimc.train.batchnorm_sparsity import ScalePenalty
from slimc.train.feature_losses import FeatureLoss, HeadMapsLoss, HeadsLoss
from slimc.train.losses import LabelLoss, LastMapLoss, SoftLoss, UserLoss
from tests.helpers.classifiers import TRAIN, VAL
from tests.helpers.compile import CALIBRATE, HALVE, compile_model
from tests.helpers.passes import make_distill_entry

STORED_NAMES = {
    "FeatureLoss": FeatureLoss,
    "HeadMapsLoss": HeadMapsLoss,
    "HeadsLoss": HeadsLoss,
    "LabelLoss": LabelLoss,
    "LastMapLoss": LastMapLoss,
    "ScalePenalty": ScalePenalty,
    "SoftLoss": SoftLoss,
    "UserLoss": UserLoss,
}


@pytest.mark.parametrize(("stored_name", "loss_class"), STORED_NAMES.items())
def test_loss_class_name_matches_stored_name(stored_name, loss_class):
    assert loss_class.__name__ == stored_name


def test_output_files_after_distillation_use_stored_loss_names(classifier, tmp_path):
    result = compile_model(classifier, (TRAIN, VAL), [HALVE, make_distill_entry(steps=2), CALIBRATE])
    output_directory = result.save(tmp_path)
    log_entry = json.loads((output_directory / "training.jsonl").read_text().splitlines()[0])
    report_entry = json.loads((output_directory / "report.json").read_text())["training"][0]
    assert set(log_entry["losses"]) == set(report_entry["losses"]) == {"SoftLoss", "LabelLoss", "LastMapLoss"}
