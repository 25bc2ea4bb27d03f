"""Thumbnails of validation images, with predicted boxes or masks."""

import io
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from slimc.data import Preprocessing
from slimc.data.boxes import CLASS

_THUMBNAIL_SIZE, _GAP_PIXELS = 176, 4
_CLASS_COLORS = np.array(
    [
        *((31, 102, 255), (255, 140, 0), (0, 200, 80), (230, 30, 50), (170, 60, 230), (255, 230, 0)),
        *((0, 220, 230), (255, 110, 200), (140, 80, 30), (170, 240, 110), (20, 40, 110), (255, 255, 255)),
    ],
    np.uint8,
)


def create_thumbnail(image: Tensor, preprocessing: Preprocessing | None) -> Image.Image:
    """Invert `preprocessing` on the model input `image`, and resize the result."""
    if preprocessing is None:
        pixels = 255 * (image - image.min()) / (image.max() - image.min()).clamp(min=1e-12)
    else:
        channel_preprocessing = preprocessing.broadcast_to_channels(len(image))
        mean, std = (
            torch.tensor(values)[:, None, None] for values in (channel_preprocessing.mean, channel_preprocessing.std)
        )
        pixels = (image * std + mean) / channel_preprocessing.scale
        pixels = pixels[:3].flip(0) if channel_preprocessing.channel_order == "bgr" else pixels
    thumbnail = Image.fromarray(pixels[:3].expand(3, -1, -1).permute(1, 2, 0).round().clamp(0, 255).byte().numpy())
    return thumbnail.resize([max(1, round(side * _THUMBNAIL_SIZE / max(thumbnail.size))) for side in thumbnail.size])


def draw_boxes(thumbnail: Image.Image, rows: Tensor, input_width: int) -> Image.Image:
    draw = ImageDraw.Draw(annotated := thumbnail.copy())
    for row in rows.tolist():
        color = _CLASS_COLORS[int(row[CLASS]) % len(_CLASS_COLORS)]
        draw.rectangle([edge * thumbnail.width / input_width for edge in row[:4]], outline=tuple(color.tolist()))
    return annotated


def overlay_mask(thumbnail: Image.Image, mask: Tensor) -> Image.Image:
    colors = Image.fromarray(_CLASS_COLORS[mask.numpy() % len(_CLASS_COLORS)])
    return Image.blend(thumbnail, colors.resize(thumbnail.size, Image.Resampling.NEAREST), 0.45)


def encode_jpeg_row(thumbnails: Sequence[Image.Image]) -> bytes:
    """Concatenate equally sized `thumbnails` horizontally, and encode them as JPEG."""
    width, height = thumbnails[0].size
    row = Image.new("RGB", (len(thumbnails) * (width + _GAP_PIXELS) - _GAP_PIXELS, height), "white")
    for index, thumbnail in enumerate(thumbnails):
        row.paste(thumbnail, (index * (width + _GAP_PIXELS), 0))
    row.save(file := io.BytesIO(), "JPEG", quality=85, subsampling=0)  # chroma subsampling would blur box outlines
    return file.getvalue()
