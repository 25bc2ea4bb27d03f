"""Labels that the model cannot use, output directories among the data, and advice on the task."""

import pytest
import torch
from torch import nn

import slimc
from slimc import InputError, Plan
from slimc.driver import data_setup, model_setup
from tests.helpers.classifiers import Classifier, write_image_directory
from tests.helpers.images import write_directories
from tests.helpers.synthetic_datasets import generate_scene, save_file


def load_data(model, **options):
    plan, notes = Plan(**options), []
    data, _ = data_setup.load_data_and_task(model_setup.load_and_capture_model(model, plan), plan, notes)
    return data, " ".join(notes)


def test_output_directories_are_not_classes(tmp_path, classifier):
    directory = write_image_directory(tmp_path) / "train"
    result = slimc.compile(classifier, Plan(data=directory, passes=["calibrate"], time="5s", progress=False))
    for name in ("compiled", "runs/first"):
        result.save(directory / name)
    (directory / "slimc-out").mkdir()
    write_directories(directory, {"compiled": 1})
    data, _ = load_data(classifier, data=directory)
    assert (data.class_names, len(data.train) + len(data.val)) == (["blue", "green", "grey", "red"], 96)


def test_class_count_mismatch_raises_input_error_unless_agreement_is_requested(tmp_path):
    write_directories(tmp_path, {"monday": 3, "tuesday": 3})
    with pytest.raises(InputError, match=r"2 classes \(monday, tuesday\) and the model 4.*--min-agreement"):
        load_data(Classifier(), data=tmp_path)
    assert load_data(Classifier(), data=tmp_path, min_agreement=95)[0].kind == "unlabelled"
    assert load_data(Classifier(), data=tmp_path, task="regression")[0].kind == "unlabelled"


def test_string_labels_for_classifier_raise_input_error():
    with pytest.raises(InputError, match=r"labels cannot be used.*str"):
        load_data(Classifier(), data=[(torch.randn(3, 16, 16), "cat")] * 5, example_inputs=torch.zeros(1, 3, 16, 16))


def test_discovered_table_with_ambiguous_label_column_raises_input_error(tmp_path):
    save_file(write_directories(tmp_path, {"photos": 3}) / "pets.csv", "file,breed,colour\n0.png,a,b\n1.png,a,c\n")
    with pytest.raises(InputError, match="2 columns that could hold the labels"):
        load_data(Classifier(), data=tmp_path)


def test_colour_masks_for_segmenter_raise_input_error(tmp_path):
    for index in range(5):
        for name in ("images", "masks"):
            save_file(tmp_path / name / f"{index}.png", generate_scene(index)[0])
    with pytest.raises(InputError, match="is in colour"):
        load_data(nn.Conv2d(3, 6, 1), data=tmp_path)


@pytest.mark.parametrize(("blank_bias", "expected"), [(0, False), (1, True)])
def test_ctc_is_suggested_only_if_outputs_have_a_blank(blank_bias, expected):
    model = nn.Sequential(nn.Conv2d(3, 24, 4, 4), nn.Flatten(2))
    model[0].bias.data[0] += blank_bias
    assert ("--task ctc" in load_data(model, data=torch.randn(20, 3, 16, 16))[1]) == expected
