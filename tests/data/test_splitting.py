"""Duplicates, near-duplicates and the test split."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets, transforms

from slimc.data import LabelSpec, splitting
from slimc.data.duplicates import UNKNOWN_CLASS, label_components, link_near_duplicates
from slimc.data.signatures import compute_signatures
from slimc.errors import InputError
from tests.helpers.images import open_raw_data, read_all_samples, read_tags, write_directories
from tests.helpers.synthetic_datasets import NAMES, generate_scene, save_file, write_coco, write_voc, write_yolo

SHAPE = (1, 3, 32, 32)


def generate_scenes(count, size=(32, 32), seed=0):
    """Return smooth random images with values from 0 to 255."""
    coarse = torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(seed))
    return 255 * F.interpolate(coarse, size, mode="bilinear")


def convert_to_image(values):
    return Image.fromarray(values.clamp(0, 255).byte().permute(1, 2, 0).numpy())


def read_label_set(samples):
    return set(read_all_samples(samples).labels.flatten().tolist())


def count_groups(inputs, classes=None):
    classes = np.full(len(inputs), UNKNOWN_CLASS) if classes is None else classes
    return label_components(len(inputs), link_near_duplicates(compute_signatures([inputs]), classes)).max() + 1


def test_panning_video_frames_stay_in_one_split_and_share_a_group(tmp_path):
    rows = []
    for clip, scene in enumerate(generate_scenes(20, (64, 80))):
        for frame in range(8):
            name = f"{frame * 20 + clip}.jpg"
            convert_to_image(scene[..., 2 * frame : 2 * frame + 64]).save(tmp_path / name, quality=60)
            rows.append(f"{name},{clip}.5\n")
    data = open_raw_data(save_file(tmp_path / "labels.csv", "".join(rows)), SHAPE)
    assert read_label_set(data.train).isdisjoint(read_label_set(data.val))
    assert (len(data.train), len(data.val), len(set(data.val.groups))) == (128, 32, 4)
    assert "the 32 validation samples count as 4" in str(data.evidence)


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: iter(DataLoader(dataset, 50))])
@pytest.mark.parametrize("shape", [(3, 12, 12), (2, 5000), (200,), (2, 4, 8, 8)])
def test_noisy_repeats_of_any_shape_stay_in_one_split(shape, wrap):
    recordings = torch.arange(30.0).repeat(4)
    inputs = torch.randn(30, *shape)[recordings.long()] + 0.1 * torch.randn(120, *shape)
    data = open_raw_data(wrap(TensorDataset(inputs, recordings)), (1, *shape))
    assert read_label_set(data.train).isdisjoint(read_label_set(data.val))
    assert (len(data.val), len(set(data.val.groups))) == (24, 6)


def test_edited_copies_of_validation_images_are_not_trained_on(tmp_path):
    images = list(map(convert_to_image, generate_scenes(40, (96, 96))))
    for index, image in enumerate(images):
        save_file(tmp_path / ("val" if index < 10 else "train") / f"{index}.png", image)
    save_file(tmp_path / "train/resized.jpg", images[0].resize((50, 50)))
    save_file(tmp_path / "train/brighter.webp", ImageEnhance.Brightness(images[1]).enhance(1.1))
    save_file(tmp_path / "train/cropped.bmp", images[2].crop((2, 2, 96, 96)))
    data = open_raw_data(tmp_path, SHAPE)
    assert (len(data.train), len(data.val)) == (30, 10)
    assert data.evidence == [
        "3 of 33 training samples are duplicates or near-duplicates of validation samples, and were not trained on."
    ]


def test_validation_copy_in_detection_data_is_not_trained_on(tmp_path):
    save_file(write_yolo(tmp_path) / "images/train/copy.bmp", generate_scene(20)[0])
    data = open_raw_data(tmp_path, SHAPE, label_spec=LabelSpec("boxes", range(2)))
    assert (len(data.train), len(data.val)) == (16, 12)


@pytest.mark.parametrize("shape", [(3, 8, 8), (3,)])
def test_equal_splits_in_separate_objects_are_split_again(shape):
    inputs, labels = torch.randn(50, *shape), torch.arange(50)
    data = open_raw_data(
        (TensorDataset(inputs.flip(0), labels.flip(0)), DataLoader(TensorDataset(inputs, labels))), (1, *shape)
    )
    assert (len(data.train), len(read_label_set(data.train) | read_label_set(data.val))) == (40, 50)
    assert "overlap" in data.evidence[0]


def test_overlap_is_found_behind_random_transforms(tmp_path):
    write_directories(tmp_path, {"train/a": 6, "train/b": 6, "val/a": 2, "val/b": 2})
    shutil.copy(tmp_path / "val/a/0.png", tmp_path / "train/a/copy.png")
    augment = transforms.Compose([transforms.RandomRotation((90, 270)), transforms.ToTensor()])
    source = (
        datasets.ImageFolder(tmp_path / "train", augment),
        datasets.ImageFolder(tmp_path / "val", transforms.ToTensor()),
    )
    data = open_raw_data(source)
    assert (len(data.train), data.train.repeatable) == (12, False)


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("count", [200, 1797])
def test_similar_handwritten_digits_are_not_near_duplicates(count, labelled):
    digits = load_digits()
    inputs = torch.tensor(digits.images[:count, None]).float()
    assert count_groups(inputs, digits.target[:count] if labelled else None) == count


def test_small_objects_on_fixed_background_are_not_near_duplicates():
    inputs = generate_scenes(1).repeat(64, 1, 1, 1)
    for index, image in enumerate(inputs):
        top, left = 4 * (index // 8), 4 * (index % 8)
        image[:, top : top + 4, left : left + 4] += 60
    assert count_groups(inputs) == 64


def test_almost_equal_images_are_one_group_unless_their_classes_differ():
    inputs = generate_scenes(1) + 0.3 * torch.randn(64, 3, 32, 32)
    assert (count_groups(inputs), count_groups(inputs, np.arange(64) % 2)) == (1, 64)


def test_near_duplicates_are_found_across_tree_leaves():
    inputs = torch.randn(2000, 100).repeat(2, 1) + 0.03 * torch.randn(4000, 100)
    assert 2000 <= count_groups(inputs) <= 2004


@pytest.mark.parametrize(("repeat_count", "expected_read_count"), [(1, 256), (4, 256 + 2000)])
def test_large_source_is_scanned_in_full_only_if_a_part_has_duplicates(repeat_count, expected_read_count):
    signatures = compute_signatures([torch.randn(2000 // repeat_count, 64).repeat_interleave(repeat_count, 0)])
    read_indices = []

    def read_contents(indices):
        read_indices.extend(indices)
        return splitting.Contents(signatures[indices], np.full(len(indices), UNKNOWN_CLASS))

    train, val, _ = splitting.select_splits([splitting.SplitSource(range(2000), None, read_contents, 256)], 0, [], [])
    assert len(read_indices) == expected_read_count
    assert set(train.indices // repeat_count).isdisjoint(val.indices // repeat_count)


def test_split_holdout_keeps_dominant_group_in_training():
    groups = np.array([0] * 90 + list(range(1, 11)))
    assert all(splitting.split_holdout(groups, None, seed, [])[1].min() >= 90 for seed in range(20))


def test_single_directory_has_evidence_about_the_originals_training_data(tmp_path):
    data = open_raw_data(write_directories(tmp_path, {"a": 5, "b": 5}))
    assert "If the original was trained on them" in data.evidence[0]


@pytest.mark.parametrize("has_table", [False, True])
def test_test_split_without_val_is_not_used_for_validation(tmp_path, has_table):
    write_directories(tmp_path, {"train/a": 5, "train/b": 5, "test/a": 1, "test/b": 2})
    if has_table:
        save_file(
            tmp_path / "labels.csv", "".join(f"{path},{path.parent.name}\n" for path in sorted(tmp_path.rglob("*.png")))
        )
    data = open_raw_data(tmp_path)
    assert (len(data.val), sorted(read_tags(data.train) + read_tags(data.val))) == (2, list(range(10)))
    assert (read_tags(data.test), read_all_samples(data.test).labels.tolist()) == ([10, 11, 12], [0, 1, 1])


@pytest.mark.parametrize("write_dataset", [write_yolo, write_voc, write_coco])
def test_detection_test_split_without_val_is_not_used_for_validation(tmp_path, write_dataset):
    options = {"label_spec": LabelSpec("boxes", range(2)), "class_names": NAMES}
    expected = read_all_samples(open_raw_data(write_dataset(tmp_path), SHAPE, **options).val)
    for path in sorted(tmp_path.rglob("*val*"), reverse=True):
        path.rename(path.with_name(path.name.replace("val", "test")))
    for path in tmp_path.glob("data.yaml"):
        path.write_text(path.read_text().replace("val: images/val", "test: images/test"))
    data = open_raw_data(tmp_path, SHAPE, **options)
    assert (data.kind, len(data.train), len(data.val)) == ("labelled", 13, 3)
    assert torch.equal(read_all_samples(data.test).labels, expected.labels)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, list, lambda dataset: iter(DataLoader(dataset, 16))])
@pytest.mark.parametrize(("column", "description"), [(0, "an input"), (1, "a label")])
def test_non_finite_sample_raises_input_error_with_its_index(column, description, wrap, value):
    train, val = (TensorDataset(torch.randn(100, 3, 8, 8), torch.randn(100)) for _ in range(2))
    val.tensors[column].view(100, -1)[37, -1] = value
    with pytest.raises(InputError, match=f"index 37 of the validation data has {description}"):
        open_raw_data((train, wrap(val)))
