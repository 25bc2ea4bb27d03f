"""The check of the preprocessing against the model, on scikit-learn's digits as one-channel image files."""

import functools

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

import slimc
from slimc.data import Preprocessing, open_data
from slimc.driver.preprocessing_alternatives import convert_inputs
from slimc.driver.preprocessing_check import check_preprocessing
from slimc.evaluation.tasks import Classification
from slimc.frontend.capture import capture_model
from slimc.frontend.loading import describe_model
from tests.helpers import classifiers
from tests.helpers.compile import run_command

SHAPE = (1, 1, 8, 8)
DIGITS = load_digits()
PIXELS, LABELS = (torch.tensor(DIGITS.images) * 255 / 16).byte(), torch.tensor(DIGITS.target)
SIGNED, UNIT, RAW = Preprocessing(0.5, 0.5), Preprocessing(0, 1), Preprocessing(0, 1, scale=1)


@pytest.fixture(scope="module")
def digit_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("digits")
    for index in range(260):
        (directory := root / ("train" if index < 60 else "val") / str(int(LABELS[index]))).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(PIXELS[index].numpy()).save(directory / f"{index}.png")
    return root


@functools.cache
def train_digit_model(preprocessing, has_batchnorm, step_count=150):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(8) if has_batchnorm else nn.Identity()
    model = nn.Sequential(nn.Conv2d(1, 8, 3), norm, nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
    images, optimizer = (
        convert_inputs(PIXELS[:, None].float(), RAW, preprocessing),
        torch.optim.Adam(model.parameters(), 1e-2),
    )
    for batch in torch.randint(260, len(images), (step_count, 32)):
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), LABELS[batch]).backward()
        optimizer.step()
    return capture_model(model.eval(), [SHAPE]), describe_model(model)


def run_check(model, directory, preprocessing, labelled, **options):
    data = open_data(directory, input_shapes=[SHAPE], preprocessing=preprocessing)
    plan = slimc.Plan(data=directory, preprocessing=preprocessing, **options)
    return check_preprocessing(*model, data if labelled else data.drop_labels(), Classification(), plan)


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("has_batchnorm", [True, False])
@pytest.mark.parametrize("preprocessing", [SIGNED, UNIT, Preprocessing()])
def test_check_with_training_preprocessing_passes(digit_directory, preprocessing, has_batchnorm, labelled):
    data = run_check(train_digit_model(preprocessing, has_batchnorm), digit_directory, preprocessing, labelled)
    assert data.preprocessing_source == "as given"


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("has_batchnorm", [True, False])
def test_check_of_untrained_model_passes(digit_directory, has_batchnorm, labelled):
    data = run_check(train_digit_model(UNIT, has_batchnorm, step_count=0), digit_directory, None, labelled)
    assert data.preprocessing_source == "ImageNet's, assumed"


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("preprocessing", [None, UNIT, RAW, Preprocessing(0.3, 0.5)])
def test_check_with_batchnorm_mismatch_names_fitting_options(digit_directory, preprocessing, labelled):
    model = train_digit_model(SIGNED, True)
    with pytest.raises(slimc.InputError, match=r"Use --mean 0\.5 --std 0\.5:.*BatchNorm"):
        run_check(model, digit_directory, preprocessing, labelled)
    run_check(model, digit_directory, preprocessing, labelled, trust_preprocessing=True)


@pytest.mark.parametrize(("labelled", "evidence"), [(True, "scores"), (False, "confidence")])
def test_check_without_batchnorm_detects_mismatch_by_behaviour(digit_directory, labelled, evidence):
    with pytest.raises(slimc.InputError, match=evidence):
        run_check(train_digit_model(SIGNED, False), digit_directory, Preprocessing(0, 8), labelled)


def test_compile_with_wrong_channel_order_exits_with_input_error(tmp_path):
    model = classifiers.train_model(classifiers.Classifier())
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    arguments = (
        "--arch",
        f"{classifiers.__name__}:Classifier",
        "--data",
        classifiers.write_image_directory(tmp_path / "data"),
    )
    result = run_command(
        "compile", tmp_path / "weights.pt", *arguments, "--bgr", "--time", "1s", "-o", tmp_path / "out"
    )
    assert result.status == 2
    assert "Use --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225:" in " ".join(result.err.split())
