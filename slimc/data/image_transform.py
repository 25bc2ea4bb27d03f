"""Conversion of images to model inputs (colour mode, resize, normalization), with a cache of the resized pixels."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image

from slimc.data.geometry import ResizeTransform, Size
from slimc.data.image_files import read_16_bit_pixels
from slimc.data.preprocessing import LETTERBOX_GREY, OPENCV_LINEAR, Preprocessing
from slimc.data.samples import Batch, Shape
from slimc.errors import InputError

type LabelReader = Callable[[list[int]], torch.Tensor]  # maps sample positions to their stacked labels
CACHE_BYTES = 2**29
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LUMA_WEIGHTS = np.array([[0.299], [0.587], [0.114]], np.float32)  # ITU-R 601, as in Pillow


def is_image_shape(shape: Shape) -> bool:
    return len(shape) == 4 and shape[1] in _MODES


class ImageInput:
    """One NCHW image input of a model."""

    def __init__(self, shape: Shape, preprocessing: Preprocessing | None) -> None:
        if not is_image_shape(shape):
            raise InputError(
                f"An input of shape {shape} is not an image (N,C,H,W with 1, 3 or 4 channels), so slimc cannot read "
                "or generate images for it. Correct --input-shape, or pass tensors in Python: slimc.Plan(data=...)."
            )
        _, self.channels, self.height, self.width = shape
        self.preprocessing = (preprocessing or Preprocessing()).broadcast_to_channels(self.channels)
        mean, std = np.array(self.preprocessing.mean), np.array(self.preprocessing.std)
        # Tiled to the row width: NumPy does not vectorize broadcasting over a last axis of size 3.
        self._gain = np.tile(self.preprocessing.scale / std, (self.width, 1)).astype(np.float32)
        self._gain_16_bit = np.tile(self.preprocessing.scale_16_bit / std, (self.width, 1)).astype(np.float32)
        self._offset = np.tile(-mean / std, (self.width, 1)).astype(np.float32)

    @property
    def draft_side(self) -> int | None:
        """The `longest_side` for `decode_image`. Only antialiased centre crops use reduced-size JPEG decoding."""
        if self.preprocessing.resize != "crop" or self.preprocessing.interpolation == OPENCV_LINEAR:
            return None
        return round(max(self.height, self.width) / self.preprocessing.crop_fraction)

    def resize_to_pixels(self, image: Image.Image) -> np.ndarray:
        """Return `image` as an HWC array in the input's size and channel order: uint16 for 16 bits, else uint8."""
        transform, interpolation = self.compute_transform(image.size), self.preprocessing.interpolation
        fill_value = (LETTERBOX_GREY,) * min(3, self.channels) + (255,) * (self.channels == 4)
        if (values := read_16_bit_pixels(image)) is None:
            image = transform.transform_image(_convert_mode(image, _MODES[self.channels]), interpolation, fill_value)
            pixels = np.asarray(image).reshape(self.height, self.width, self.channels)
        else:  # Pillow has no 16-bit colour mode, so resize each channel as floats
            planes = [
                np.asarray(transform.transform_image(Image.fromarray(plane), interpolation, 257 * fill))
                for plane, fill in zip(_convert_16_bit_channels(values, self.channels), fill_value, strict=True)
            ]
            pixels = np.stack(planes, 2).round().clip(0, 65535).astype(np.uint16)
        if self.preprocessing.channel_order == "bgr" and self.channels > 1:
            return np.ascontiguousarray(pixels[..., [2, 1, 0, 3][: self.channels]])
        return pixels

    def normalize_batch(self, images: Sequence[np.ndarray]) -> torch.Tensor:
        """Normalize results of `resize_to_pixels` into a float32 NCHW batch in channels-last memory format."""
        batch = torch.empty(len(images), self.height, self.width, self.channels, dtype=torch.float32)
        # Process one image at a time, so that the addition reads it from the CPU cache.
        for values, pixels in zip(batch.numpy(), images, strict=True):
            np.multiply(pixels, self._gain_16_bit if pixels.dtype == np.uint16 else self._gain, out=values)
            values += self._offset
        return batch.permute(0, 3, 1, 2)

    def compute_transform(self, size: Size) -> ResizeTransform:
        """Return the transform from an image of `size` (width, height) to the input."""
        return ResizeTransform.from_sizes(size, (self.width, self.height), self.preprocessing)


def _convert_16_bit_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Convert HWC grey, RGB or RGBA `pixels` to float32 planes, one for each of `channels`."""
    colors = pixels[..., :3].astype(np.float32)
    alpha = pixels[..., 3:].astype(np.float32) if pixels.shape[2] == 4 else np.full_like(colors[..., :1], 65535)
    if pixels.shape[2] == 4 and channels != 4:
        colors = colors * (alpha / 65535) + (65535 - alpha)  # over white
    if channels == 1:
        colors = colors @ _LUMA_WEIGHTS if colors.shape[2] == 3 else colors
    else:
        colors = np.concatenate([np.broadcast_to(colors, (*colors.shape[:2], 3)), alpha], 2)[..., :channels]
    return colors.transpose(2, 0, 1)


def _convert_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.has_transparency_data and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def memoize_without_eviction[Value](
    compute_value: Callable[[int], Value], capacity: int, get_size: Callable[[Value], int] = lambda _: 1
) -> Callable[[int], Value]:
    """Wrap `compute_value` with a cache of its first results, up to a total size of `capacity`.

    With shuffled epochs, a fixed subset has the same hit rate as any eviction policy.
    """
    cache: dict[int, Value] = {}
    total_size = 0

    def get_value(position: int) -> Value:
        nonlocal total_size
        if position in cache:
            return cache[position]
        value = compute_value(position)
        if total_size + get_size(value) <= capacity:
            cache[position] = value
            total_size += get_size(value)
        return value

    return get_value


class ImageReader:
    """Reads images through `load_image`, and caches up to `cache_bytes` of resized pixels."""

    repeatable = True

    def __init__(
        self,
        load_image: Callable[[int], Image.Image],
        read_labels: LabelReader | None,
        image_input: ImageInput,
        cache_bytes: int,
    ) -> None:
        self.labelled = read_labels is not None
        self._read_labels = read_labels
        self._input = image_input
        self._get_pixels = memoize_without_eviction(
            lambda position: image_input.resize_to_pixels(load_image(position)),
            cache_bytes,
            lambda pixels: pixels.nbytes,
        )

    def read_batch(self, positions: Sequence[int]) -> Batch:
        inputs = self._input.normalize_batch([self._get_pixels(position) for position in positions])
        return Batch((inputs,), None if self._read_labels is None else self._read_labels(list(positions)))
