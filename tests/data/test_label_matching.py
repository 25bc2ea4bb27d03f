"""Matching of annotation files to images, and of dataset classes to model class indices."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from torch import nn

from slimc import InputError, Plan
from slimc.data import LabelSpec
from slimc.driver import data_setup, model_setup
from tests.data.test_annotations import EXPECTED, MASKS, edit_file, open_annotated_data, read_val_boxes
from tests.helpers.images import read_all_samples
from tests.helpers.synthetic_datasets import (
    SPLITS,
    UNIT,
    OcrModel,
    generate_scene,
    save_file,
    write_coco,
    write_masks,
    write_texts,
    write_voc,
    write_yolo,
)

VAL_MASKS = [generate_scene(index)[1].tolist() for index in SPLITS["val"]]


@pytest.mark.parametrize(("annotated_stem", "unannotated_stem"), [("x.1", "x"), ("x", "X")])
def test_image_without_annotation_does_not_match_similar_filename(tmp_path, annotated_stem, unannotated_stem):
    images, labels = (write_yolo(tmp_path) / kind / "val" for kind in ("images", "labels"))
    (images / "26.png").rename(images / f"{annotated_stem}.png")
    (labels / "26.txt").rename(labels / f"{annotated_stem}.txt")
    (images / "27.png").rename(images / f"{unannotated_stem}.png")
    (labels / "27.txt").unlink()
    assert sorted(read_val_boxes(open_annotated_data(tmp_path))) == sorted([*EXPECTED[:-1], []])


def test_annotation_filename_with_image_extension_matches(tmp_path):
    images, labels = (write_yolo(tmp_path) / kind / "val" for kind in ("images", "labels"))
    for index, suffix in ((26, "bmp"), (27, "png")):
        (images / f"{index}.png").rename(images / f"x.{suffix}")
        (labels / f"{index}.txt").rename(labels / f"x.{suffix}.txt")
    assert read_val_boxes(open_annotated_data(tmp_path)) == EXPECTED


def test_coco_duplicate_filenames_match_by_directory(tmp_path):
    write_coco(tmp_path, images="images", file="{split}.json")
    for image in (tmp_path / "images").glob("*.png"):
        image.with_suffix("").mkdir()
        image.rename(image.with_suffix("") / "frame.png")
    for split in SPLITS:
        edit_file(tmp_path / f"{split}.json", lambda text: text.replace(".png", r"\\frame.png"))
    data = open_annotated_data(tmp_path)
    assert (read_val_boxes(data), len(data.train)) == (EXPECTED, 16)


def test_explicit_coco_file_takes_precedence(tmp_path):
    directory = write_coco(tmp_path) / "annotations"
    content = json.loads((directory / "instances_val2017.json").read_text())
    save_file(directory / "corrected.json", json.dumps(content | {"annotations": content["annotations"][:3]}))
    assert read_val_boxes(open_annotated_data(directory / "corrected.json")) == [EXPECTED[0]] + [[]] * 11


def test_single_coco_training_file_keeps_all_images(tmp_path):
    shutil.rmtree(write_coco(tmp_path, images="{split}", file="{split}/train.json") / "val")
    data = open_annotated_data(tmp_path / "train")
    assert (data.kind, len(data.train), len(data.val)) == ("labelled", 13, 3)


@pytest.mark.parametrize("write_dataset", [write_yolo, write_voc, write_coco])
@pytest.mark.parametrize("names", [["a", "A"], [".", "_"]])
def test_classes_with_same_normalized_name_remain_distinct(tmp_path, write_dataset, names):
    for path in write_dataset(tmp_path).rglob("*"):
        if path.suffix in (".yaml", ".xml", ".json"):
            edit_file(path, lambda text: text.replace("red", names[0]).replace("green", names[1]))
    assert read_val_boxes(open_annotated_data(tmp_path, names=names)) == EXPECTED


def test_yolo_indices_are_kept_only_if_matching_names_agree(tmp_path):
    assert read_val_boxes(open_annotated_data(write_yolo(tmp_path), names=["red", "lime"])) == EXPECTED
    with pytest.raises(InputError, match="not among the model's lime, red: green"):
        open_annotated_data(tmp_path, names=["lime", "red"])


@pytest.mark.parametrize("entry", ["../{}", "/content/set/{}", "{}/", "../{}/"])
@pytest.mark.parametrize("convert_case", [str.lower, str.title])
def test_data_yaml_with_foreign_paths_resolves_by_suffix(tmp_path, entry, convert_case):
    root = write_yolo(tmp_path / "local", layout="{split}")
    save_file(
        root / "data.yaml", "".join(f"{split}: {entry.format(convert_case(split))}\n" for split in SPLITS) + "nc: 2"
    )
    assert read_val_boxes(open_annotated_data(root)) == EXPECTED


def test_data_yaml_in_working_directory_resolves_sibling_path(tmp_path, monkeypatch):
    text = (write_yolo(tmp_path / "cells") / "data.yaml").read_text()
    monkeypatch.chdir(save_file(tmp_path / "configs" / "cells.yaml", f"path: cells\n{text}").parent)
    assert read_val_boxes(open_annotated_data("cells.yaml")) == EXPECTED


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("{split}_images", "{split}_labels/{index}.png"),
        ("{split}", "{split}_masks/{index}.png"),
        ("{split}", "{split}/{index}_mask.png"),
    ],
)
def test_mask_files_are_excluded_from_images(tmp_path, images, masks):
    for split, indices in SPLITS.items():
        for index in indices:
            pixels, mask, _ = generate_scene(index)
            save_file(tmp_path / images.format(split=split) / f"{index}.png", pixels)
            save_file(tmp_path / masks.format(split=split, index=index), mask)
    data = open_annotated_data(tmp_path, MASKS, names=None)
    assert (len(data.train), read_all_samples(data.val).labels.tolist()) == (16, VAL_MASKS)
    for directory in tmp_path.glob("val*"):
        shutil.rmtree(directory)
    data = open_annotated_data(tmp_path, MASKS, names=None)
    assert (data.kind, len(data.train), len(data.val)) == ("labelled", 13, 3)


def test_binary_masks_are_detected_when_foreground_is_rare(tmp_path):
    write_masks(tmp_path, convert=np.zeros_like)
    for index in range(28, 70):
        save_file(tmp_path / "train" / "images" / f"{index}.png", generate_scene(index)[0])
        save_file(tmp_path / "train" / "masks" / f"{index}.png", np.zeros((32, 32), np.uint8))
    defect = generate_scene(17)[1] > 0
    save_file(tmp_path / "val" / "masks" / "17.png", defect * np.uint8(255))
    assert (
        read_all_samples(open_annotated_data(tmp_path, LabelSpec("masks", range(2))).val).labels[1].tolist()
        == defect.tolist()
    )


@pytest.mark.parametrize(("values", "classes"), [((0, 127, 255), 3), ((0, 38, 38), 2), ((1, 2, 2), 2)])
def test_mask_values_outside_class_range_raise_input_error(tmp_path, values, classes):
    write_masks(tmp_path, convert=np.array(values, np.uint8).__getitem__)
    with pytest.raises(InputError, match=f"have the values {values[0]}, {values[1]}"):
        open_annotated_data(tmp_path, LabelSpec("masks", range(classes)), names=None)


@pytest.mark.parametrize(
    ("channels", "target"),
    [
        (3, generate_scene(0)[0]),
        (1, np.asarray(Image.linear_gradient("L"))),
        (1, np.arange(0, 4096, 4, dtype=np.uint16).reshape(32, 32)),
    ],
    ids=["clean image", "depth", "depth in millimetres"],
)
def test_task_inference_with_non_mask_targets_selects_regression(tmp_path, channels, target):
    write_masks(tmp_path, convert=lambda _: target, mask_pattern="{split}/gt/{index}.png")
    source, notes = model_setup.load_and_capture_model(nn.Conv2d(3, channels, 3, padding=1), Plan(data=tmp_path)), []
    data, task = data_setup.load_data_and_task(source, Plan(data=tmp_path), notes)
    assert (task.name, data.kind, len(data.val)) == ("regression", "unlabelled", 12)
    assert "The masks are not used" in str(notes)
    with pytest.raises(InputError, match="The mask"):
        data_setup.load_data_and_task(source, Plan(data=tmp_path, task="segmentation"), [])


def test_training_text_outside_alphabet_raises_input_error(tmp_path):
    edit_file(write_texts(tmp_path) / "train" / "labels.csv", lambda text: text + "X")
    plan = Plan(data=tmp_path, preprocessing=UNIT, class_names=["RG"])
    with pytest.raises(InputError, match="has 'X', which is not in the model's alphabet"):
        data_setup.load_data_and_task(model_setup.load_and_capture_model(OcrModel(), plan), plan, [])
