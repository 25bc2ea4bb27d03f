"""Conversion of image files to input tensors, and synthetic images."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from slimc.data import Preprocessing, find_common_image_size, open_data
from slimc.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from slimc.errors import InputError
from tests.helpers.images import RAW, open_raw_data, read_all_samples, write_directories, write_image


@pytest.fixture
def val_directory(tmp_path):
    """Return an empty validation directory whose sibling training directory has one image."""
    write_image(tmp_path / "train/0.png")
    (tmp_path / "val").mkdir()
    return tmp_path / "val"


def read_val_image(directory, shape=(1, 3, 8, 8), preprocessing=RAW):
    return open_raw_data(directory.parent, shape, preprocessing=preprocessing).val.read_batch([0]).inputs[0][0]


@pytest.mark.parametrize("size", [(16, 16), (16, 23), (25, 16)])
@pytest.mark.parametrize("crop_fraction", [1.0, 0.875])
def test_crop_of_presized_image_matches_torchvision_center_crop(val_directory, size, crop_fraction):
    path = write_image(val_directory / "a.png", size)
    steps = [transforms.CenterCrop(16), transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
    expected = transforms.Compose(steps)(Image.open(path))
    torch.testing.assert_close(
        read_val_image(val_directory, (1, 3, 16, 16), Preprocessing(crop_fraction=crop_fraction)), expected
    )


def test_crop_of_large_image_matches_torchvision_resize_and_crop(val_directory):
    path = write_image(val_directory / "a.png", (64, 96))
    steps = transforms.Compose([transforms.Resize(16), transforms.CenterCrop(8), transforms.PILToTensor()])
    pixels = read_val_image(val_directory, preprocessing=Preprocessing((0,), (1,), 1, crop_fraction=0.5))
    torch.testing.assert_close(pixels, steps(Image.open(path)).float(), atol=1, rtol=0)


def test_stretch_resizes_without_cropping(val_directory):
    path = write_image(val_directory / "a.png", (8, 32))
    expected = transforms.functional.pil_to_tensor(Image.open(path).resize((8, 8), Image.Resampling.BILINEAR))
    assert torch.equal(
        read_val_image(val_directory, preprocessing=Preprocessing(0, 1, 1, resize="stretch")), expected.float()
    )


def test_bgr_preprocessing_is_applied_and_round_trips_through_json(val_directory):
    Image.new("RGB", (8, 8), (10, 20, 30)).save(val_directory / "a.png")
    caffe = Preprocessing(mean=(3, 2, 1), std=(1,), scale=1, channel_order="bgr")
    assert read_val_image(val_directory, preprocessing=caffe)[:, 0, 0].tolist() == [27, 18, 9]
    recorded = json.loads(json.dumps(open_raw_data(val_directory.parent, preprocessing=caffe).preprocessing.as_dict()))
    assert Preprocessing(**recorded) == caffe.broadcast_to_channels(3)


def create_palette_image():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 255, 0, 0])
    return image


@pytest.mark.parametrize(
    ("image", "name", "rgb", "grey"),
    [
        (Image.new("RGB", (8, 8), (255, 0, 0)), "a.bmp", (255, 0, 0), 76),
        (Image.new("L", (8, 8), 90), "a.png", (90, 90, 90), 90),
        (Image.new("1", (8, 8), 1), "a.png", (255, 255, 255), 255),
        (create_palette_image(), "a.gif", (255, 0, 0), 76),
        (Image.new("RGBA", (8, 8), (255, 0, 0, 255)), "a.png", (255, 0, 0), 76),
        (Image.new("RGBA", (8, 8), (255, 0, 0, 0)), "a.png", (255, 255, 255), 255),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "a.jpg", (255, 0, 0), 76),
        (Image.fromarray(np.full((8, 8), 0x8001, np.uint16)), "a.png", (0x8001,) * 3, 0x8001),
    ],
)
def test_image_in_any_mode_converts_to_rgb_and_grayscale(val_directory, image, name, rgb, grey):
    image.save(val_directory / name)
    assert read_val_image(val_directory)[:, 0, 0].tolist() == pytest.approx(rgb, abs=2)
    assert read_val_image(val_directory, (1, 1, 8, 8))[:, 0, 0].tolist() == pytest.approx([grey], abs=2)


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_exif_orientation_applies_to_size_and_pixels(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    for shade in (250, 240):
        stored = Image.new("RGB", (40, 20))
        stored.paste((shade,) * 3, (0, 0, 20, 20))  # the left half, which ends up on top
        stored.save(tmp_path / f"{shade}.{suffix}", exif=exif)
    assert find_common_image_size(tmp_path) == (40, 20)
    data = open_raw_data(tmp_path, (1, 3, 40, 20))
    for samples in (data.train, data.val):
        image = samples.read_batch([0]).inputs[0][0]
        assert image[:, :15].min() > 200
        assert image[:, 25:].max() < 50


def test_read_batch_returns_new_channels_last_float32_tensor(tmp_path):
    train = open_raw_data(write_directories(tmp_path, {"a": 5})).train
    first = train.read_batch([1, 0]).inputs[0]
    expected = first.clone()
    assert first.dtype == torch.float32
    assert first.is_contiguous(memory_format=torch.channels_last)
    first.zero_()
    assert torch.equal(train.select_subset([0, 1]).read_batch([1, 0]).inputs[0], expected)


def test_pixel_cache_respects_cache_bytes(tmp_path):
    data = open_raw_data(write_directories(tmp_path, {"train": 6, "val": 1}), cache_bytes=4 * 8 * 8 * 3)
    before = read_all_samples(data.train).inputs[0]
    for path in tmp_path.glob("train/*"):
        write_image(path, tag=200)
    still_cached = (read_all_samples(data.train).inputs[0] == before).flatten(1).all(1)
    assert still_cached.tolist() == [True] * 3 + [False] * 3  # the fourth cache entry is for validation


def test_broadcast_to_channels_averages_default_and_rejects_wrong_length():
    assert Preprocessing().broadcast_to_channels(1).as_dict()["mean"] == [0.449]
    with pytest.raises(InputError, match="--mean has 2 values"):
        Preprocessing(mean=(1, 2)).broadcast_to_channels(3)


@pytest.mark.parametrize(
    "fields",
    [{"std": (0,)}, {"mean": ("x",)}, {"mean": ()}, {"scale": 0}, {"crop_fraction": 2}, {"channel_order": "x"}],
)
def test_preprocessing_with_invalid_field_raises_input_error(fields):
    with pytest.raises(InputError, match=next(iter(fields)).split("_")[0]):
        Preprocessing(**fields)


def test_synthetic_images_are_seeded_and_spatially_correlated():
    data, same_seed, other_seed = (open_raw_data(None, (1, 3, 64, 48), seed=seed) for seed in (0, 0, 1))
    images = data.train.read_batch(range(8)).inputs[0]
    assert (data.kind, data.train.labelled, images.shape) == ("synthetic", False, (8, 3, 64, 48))
    assert torch.equal(images, same_seed.train.read_batch(range(8)).inputs[0])
    assert not torch.equal(images, other_seed.train.read_batch(range(8)).inputs[0])
    assert not torch.equal(images, data.val.read_batch(range(8)).inputs[0])
    pixel_std = images.std((2, 3)).mean()
    assert 0.05 < images.diff().abs().mean() / pixel_std < 0.5  # 1.1 for noise, and 0 for a blank image
    assert pixel_std > 25


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(1, 16)], "not an image.*Plan"),
        ([(1, 2, 8, 8)], "not an image"),
        ([(1, 3, 8, 8), (1, 2, 8, 8)], "2 inputs.*Plan"),
        ([(1, 3, 10**5, 10**5)], "at most"),
        ([(1, 3, 0, 8)], "positive"),
    ],
)
def test_synthetic_data_with_unsupported_shapes_raises_input_error(shapes, message):
    with pytest.raises(InputError, match=message):
        open_data(None, input_shapes=shapes, preprocessing=None)
