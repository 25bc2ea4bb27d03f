"""Directory layouts, class order, splits and invalid files."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image

from slimc.data import find_common_image_size
from slimc.data.splitting import split_holdout
from slimc.errors import InputError
from tests.helpers.images import (
    open_raw_data,
    read_all_samples,
    read_labels_by_tag,
    read_tags,
    write_directories,
    write_image,
)


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("train", "val"),
        ("Training", "Validation"),
        ("train2017", "val2017"),
        ("seg_train/seg_train", "seg_val/seg_val"),
        ("unzipped/train", "unzipped/valid"),
        ("images/train", "images/val"),
    ],
)
def test_open_data_with_common_split_names_finds_train_and_val(tmp_path, train, val):
    data = open_raw_data(write_directories(tmp_path, {f"{train}/a": 2, f"{train}/b": 2, f"{val}/a": 1, f"{val}/B": 1}))
    assert (read_tags(data.train), sorted(read_tags(data.val))) == ([0, 1, 2, 3], [4, 5])
    assert read_labels_by_tag(data) == {0: 0, 1: 0, 2: 1, 3: 1, 4: 0, 5: 1}
    assert (data.kind, data.class_names) == ("labelled", ["a", "b"])


def test_open_data_with_val_and_test_uses_val(tmp_path):
    data = open_raw_data(write_directories(tmp_path, {"train/a": 1, "train/b": 1, "test/a": 1, "val/b": 1}))
    assert read_labels_by_tag(data) == {0: 0, 1: 1, 3: 1}


def test_open_data_with_directory_pair_uses_second_as_val(tmp_path):
    write_directories(tmp_path, {"x/a": 1, "x/b": 1, "y/a": 1, "y/b": 1})
    assert read_tags(open_raw_data((tmp_path / "x", str(tmp_path / "y"))).val) == [2, 3]


def test_open_data_with_one_directory_splits_by_seed_and_class(tmp_path):
    write_directories(tmp_path, {"bus": 30, "car": 10, "train": 5})
    data = open_raw_data(tmp_path)
    assert data.class_names == ["bus", "car", "train"]
    assert read_all_samples(data.val).labels.bincount().tolist() == [6, 2, 1]
    assert sorted(read_tags(data.train) + read_tags(data.val)) == list(range(45))
    assert (
        read_tags(data.val) == read_tags(open_raw_data(tmp_path).val) != read_tags(open_raw_data(tmp_path, seed=1).val)
    )


@pytest.mark.parametrize("seed", range(20))
def test_split_holdout_with_any_seed_returns_stratified_partition(seed):
    rng = np.random.default_rng(seed)
    classes = rng.integers(0, rng.integers(1, 9), rng.integers(2, 300))
    train, val = split_holdout(np.arange(len(classes)), classes, seed, [])
    assert sorted([*train, *val]) == list(range(len(classes)))
    assert min(len(train), len(val)) >= 1
    expected_counts = np.bincount(classes) * len(val) / len(classes)
    assert np.abs(np.bincount(classes[val], minlength=len(expected_counts)) - expected_counts).max() <= 1


def test_open_data_with_unlabelled_test_split_holds_out_training_images(tmp_path):
    data = open_raw_data(write_directories(tmp_path, {"train/a": 5, "train/b": 5, "test": 3}))
    assert sorted(read_labels_by_tag(data)) == list(range(10))


@pytest.mark.parametrize("others", [{}, {"masks": 5}])
def test_open_data_without_class_directories_is_unlabelled(tmp_path, others):
    data = open_raw_data(write_directories(tmp_path, {"images" if others else ".": 5} | others))
    assert (data.kind, data.class_names, read_all_samples(data.val).labels) == ("unlabelled", None, None)
    assert sorted(read_tags(data.train) + read_tags(data.val)) == list(range(5))


def test_drop_labels_returns_unlabelled_splits(tmp_path):
    data = open_raw_data(write_directories(tmp_path, {"monday": 3, "tuesday": 3})).drop_labels()
    assert (data.kind, data.train.select_subset([0]).read_batch([0]).labels) == ("unlabelled", None)


def test_open_data_excludes_validation_duplicates_from_train(tmp_path):
    write_directories(tmp_path, {"train": 2, "val": 3})
    shutil.copy(tmp_path / "val/0.png", tmp_path / "train/copy.png")
    assert read_tags(open_raw_data(tmp_path).train) == [0, 1]
    duplicated = open_raw_data((tmp_path / "val", tmp_path / "val"))
    assert sorted(read_tags(duplicated.train) + read_tags(duplicated.val)) == [2, 3, 4]


def test_open_data_ignores_hidden_entries(tmp_path):
    write_directories(tmp_path, {"a": 2, "b": 2, ".ipynb_checkpoints": 1, "a/.ipynb_checkpoints": 1, "__MACOSX/a": 1})
    write_image(tmp_path / "b/b.JPG")
    for name in (".DS_Store", "a/._a.jpg", "a/Thumbs.db"):
        (tmp_path / name).write_bytes(b"\0\5\26\7")
    (tmp_path / "a/loop").symlink_to(tmp_path / "a")
    data = open_raw_data(tmp_path)
    assert (data.class_names, len(data.train) + len(data.val)) == (["a", "b"], 5)
    assert "Skipped" not in str(data.notes)


def test_numeric_class_directories_sort_lexicographically_unless_overridden(tmp_path):
    write_directories(tmp_path, {"1": 1, "2": 1, "10": 1})
    data = open_raw_data(tmp_path)
    assert read_labels_by_tag(data) == {0: 0, 1: 2, 2: 1}
    assert "0=1, 1=10, 2=2" in str(data.notes)
    assert read_labels_by_tag(open_raw_data(tmp_path, class_names=["0", "1", "2", "10"])) == {0: 1, 1: 2, 2: 3}
    assert open_raw_data(tmp_path, class_names=["x", "y", "z"]).class_names == ["x", "y", "z"]
    with pytest.raises(InputError, match=r"not among the classes 1, 2: 10.*--classes"):
        open_raw_data(tmp_path, class_names=["1", "2"])


def test_empty_class_directory_keeps_its_index(tmp_path):
    (write_directories(tmp_path, {"a": 1, "c": 1}) / "b").mkdir()
    assert read_labels_by_tag(open_raw_data(tmp_path)) == {0: 0, 1: 2}


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "webp", "tif"])
def test_open_data_skips_and_reports_truncated_and_empty_files(tmp_path, suffix):
    paths = [write_image(tmp_path / f"{index}.{suffix}", (64, 64)) for index in range(51)]
    paths[0].write_bytes(paths[0].read_bytes()[: paths[0].stat().st_size // 2])
    paths[1].write_bytes(paths[1].read_bytes() + b"a camera's own trailer")
    (tmp_path / "empty.jpg").touch()
    data = open_raw_data(tmp_path)
    assert len(data.train) + len(data.val) == 50
    (note,) = [note for note in data.notes if note.startswith("Skipped 2 ")]
    assert str(paths[0]) in note
    assert "empty.jpg (empty file)" in note


def test_open_data_skips_oversized_image_and_fifo(tmp_path):
    Image.new("1", (9000, 9000)).save(write_directories(tmp_path, {".": 2}) / "huge.png")
    os.mkfifo(tmp_path / "pipe.jpg")
    notes = str(open_raw_data(tmp_path).notes)
    assert "huge.png (9000x9000 is over the limit" in notes
    assert "pipe.jpg (missing, or not a regular file)" in notes


def test_read_batch_replaces_unreadable_file_from_same_split(tmp_path):
    data = open_raw_data(write_directories(tmp_path, {"train/a": 1, "train/b": 2, "val/a": 1}))
    (tmp_path / "train/a/0.png").unlink()
    assert (read_tags(data.train), read_all_samples(data.train).labels.tolist()) == ([1, 1, 2], [1, 1, 1])
    assert sum("train/a/0.png" in note for note in data.notes) == 1
    with pytest.raises(InputError, match=r"No usable image is left.*0\.png"):
        data.train.select_subset([0]).read_batch([0])


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        (["a.jpg"], ".", r"No usable image is left.*a\.jpg"),
        (["a.txt"], ".", "contains no images"),
        ([], "absent", "does not exist"),
        (["a.zip"], "a.zip", "neither a directory nor a CSV"),
        (["d/" * 20 + "a.jpg"], ".", "directories deep"),
    ],
)
def test_open_data_with_invalid_path_raises_input_error(tmp_path, files, source, message):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=message):
        open_raw_data(tmp_path / source)


def test_open_data_with_one_image_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="at least 2"):
        open_raw_data(write_directories(tmp_path, {".": 1}))


@pytest.mark.parametrize(
    ("sizes", "expected"), [([(6, 9), (6, 9)], (6, 9)), ([(6, 9), (9, 6)], None), ([(2, 641), (2, 641)], None)]
)
def test_find_common_image_size_requires_equal_sizes_within_limit(tmp_path, sizes, expected):
    for index, size in enumerate(sizes):
        write_image(tmp_path / f"{index}.png", size)
    assert find_common_image_size(tmp_path) == expected
