"""The resized pixels against OpenCV, torchvision and the manual's deployment function; 16-bit images."""

import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from slimc.data import Preprocessing, open_data
from slimc.data.image_files import decode_image
from slimc.data.image_transform import ImageInput

SIZES = [(37, 53), (128, 96), (64, 48), (20, 13), (301, 190), (33, 32)]


def create_noise(width, height, channels=3, dtype=np.uint8):
    return np.random.default_rng(width).integers(np.iinfo(dtype).max, size=(height, width, channels), dtype=dtype)


def read_input(path, shape, preprocessing):
    image_input = ImageInput(shape, preprocessing)
    return image_input.normalize_batch([image_input.resize_to_pixels(decode_image(str(path)))])[0].permute(1, 2, 0)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("channels", [1, 3])
def test_opencv_linear_letterbox_equals_cv2(size, channels):
    cv2 = pytest.importorskip("cv2")
    pixels, ratio = create_noise(*size, channels).squeeze(), min(64 / size[0], 48 / size[1])
    width, height = (round(side * ratio) for side in size)
    resized = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)
    borders = [round(padding / 2 + bias) for padding in (48 - height, 64 - width) for bias in (-0.1, 0.1)]
    expected = cv2.copyMakeBorder(resized, *borders, cv2.BORDER_CONSTANT, value=(114,) * 3)
    image_input = ImageInput((1, channels, 48, 64), Preprocessing(resize="letterbox", interpolation="opencv-linear"))
    np.testing.assert_array_equal(image_input.resize_to_pixels(Image.fromarray(pixels)).squeeze(), expected)


@pytest.mark.parametrize("size", [(37, 53), (128, 96), (301, 190)])
@pytest.mark.parametrize("resized_side", [28, 29, 32])
def test_crop_with_uneven_margins_matches_torchvision(size, resized_side):
    image = Image.fromarray(create_noise(*size))
    expected = np.asarray(transforms.CenterCrop(28)(transforms.Resize(resized_side)(image)))
    pixels = ImageInput((1, 3, 28, 28), Preprocessing(crop_fraction=28 / resized_side)).resize_to_pixels(image)
    np.testing.assert_allclose(pixels.astype(int), expected, atol=1, rtol=0)


@pytest.mark.parametrize("resize", ["crop", "stretch", "letterbox"])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest", "opencv-linear"])
@pytest.mark.parametrize(("channels", "order", "fraction"), [(3, "rgb", 0.875), (3, "bgr", 1), (1, "rgb", 0.95)])
def test_deployment_function_equals_scored_pixels(tmp_path, resize, interpolation, channels, order, fraction):
    if interpolation == "opencv-linear":
        pytest.importorskip("cv2")
    page = (Path(__file__).parents[2] / "docs/preprocessing.md").read_text().partition("## Deployment")[2]
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], names := {})
    (tmp_path / "train").mkdir(), (tmp_path / "val").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "train/0.png")
    for index, size in enumerate(SIZES):
        exif = Image.Exif()
        exif[0x0112] = index + 1
        Image.fromarray(create_noise(*size)).save(tmp_path / f"val/{index}.jpg", exif=exif)
    preprocessing = Preprocessing(0, 1, 1, order, fraction, resize, interpolation)
    data = open_data(tmp_path, input_shapes=[(1, channels, 24, 32)], preprocessing=preprocessing)
    for index, scored in enumerate(data.val.read_batch(range(len(SIZES))).inputs[0]):
        pixels = names["read_pixels"](tmp_path / f"val/{index}.jpg", preprocessing.as_dict(), channels, 24, 32)
        np.testing.assert_array_equal(pixels, scored.permute(1, 2, 0))


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bit_grey_image_keeps_full_precision(tmp_path, suffix):
    counts = 20000 + create_noise(8, 8, 1).astype(np.uint16)
    Image.fromarray(counts[..., 0]).save(path := tmp_path / f"a.{suffix}")
    standardized = read_input(path, (1, 1, 8, 8), Preprocessing(20000, 30, scale=1))
    np.testing.assert_allclose(standardized, (counts - 20000) / 30, atol=1e-3)
    np.testing.assert_allclose(read_input(path, (1, 3, 8, 8), Preprocessing(0, 1)), counts.repeat(3, 2) / 65535, 1e-6)
    expected = torch.nn.functional.interpolate(
        torch.from_numpy(counts.astype(np.float32)).view(1, 1, 8, 8), 5, mode="bilinear", antialias=True
    )
    np.testing.assert_allclose(
        read_input(path, (1, 1, 5, 5), Preprocessing(0, 1, 1))[..., 0], expected[0, 0], atol=0.51
    )


def test_16_bit_rgb_png_keeps_full_precision(tmp_path):
    pixels = create_noise(8, 8, 3, np.uint16)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
    content = b"".join(struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    (path := tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + content)
    np.testing.assert_array_equal(read_input(path, (1, 3, 8, 8), Preprocessing(0, 1, 1)), pixels)


@pytest.mark.parametrize(("suffix", "compression"), [("png", None), ("tif", 1), ("tif", 5)])
@pytest.mark.parametrize("channels", [3, 4])
def test_16_bit_colour_image_from_opencv_keeps_full_precision(tmp_path, suffix, compression, channels):
    cv2 = pytest.importorskip("cv2")
    pixels = create_noise(8, 8, channels, np.uint16)
    options = [cv2.IMWRITE_TIFF_COMPRESSION, compression] if compression else []
    cv2.imwrite(str(path := tmp_path / f"a.{suffix}"), pixels, options)
    np.testing.assert_array_equal(read_input(path, (1, channels, 8, 8), Preprocessing(0, 1, 1, "bgr")), pixels)
