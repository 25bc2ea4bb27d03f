"""The mapping from image to model input coordinates. Pixels, masks and boxes share one `ResizeTransform`."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from slimc.data.preprocessing import OPENCV_LINEAR, Preprocessing
from slimc.data.resampling import resize_linear

Size = tuple[int, int]  # width and height, as in Pillow


def has_same_aspect_ratio(first: tuple[float, float], second: tuple[float, float]) -> bool:
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) < 0.03


@dataclass(frozen=True)
class ResizeTransform:
    """Crop an image to `crop_box`, resize it to `size`, and paste it at `offset` on a canvas of `canvas_size`."""

    crop_box: tuple[float, float, float, float]  # left, top, right, bottom
    size: Size
    canvas_size: Size
    offset: tuple[int, int] = (0, 0)

    @classmethod
    def from_sizes(cls, image_size: Size, canvas_size: Size, preprocessing: Preprocessing) -> ResizeTransform:
        full_box, ratios = (0, 0, *image_size), (image_size[0] / canvas_size[0], image_size[1] / canvas_size[1])
        if preprocessing.resize == "stretch":
            return cls(full_box, canvas_size, canvas_size)
        if preprocessing.resize == "letterbox":
            size = max(1, round(image_size[0] / max(ratios))), max(1, round(image_size[1] / max(ratios)))
            return cls(full_box, size, canvas_size, ((canvas_size[0] - size[0]) // 2, (canvas_size[1] - size[1]) // 2))
        # crop_fraction never upsamples: an image already resized for the model is only centre-cropped.
        zoom = max(min(ratios) * preprocessing.crop_fraction, min(*ratios, 1))
        # Round as torchvision's Resize and CenterCrop do, and map their crop back to the image.
        limiting_side = image_size[ratios.index(min(ratios))]
        resized_side = int(limiting_side / zoom + 1e-6)
        edges = []
        for side, canvas_side in zip(image_size, canvas_size, strict=True):
            length = max(canvas_side, side * resized_side // limiting_side)
            start = round((length - canvas_side) / 2)
            edges.append((start * side / length, (start + canvas_side) * side / length))
        (left, right), (top, bottom) = edges
        return cls((left, top, right, bottom), canvas_size, canvas_size)

    def transform_image(self, image: Image.Image, interpolation: str, fill_value: int | tuple[int, ...]) -> Image.Image:
        left, top, right, bottom = self.crop_box
        if (right - left, bottom - top) == self.size:
            image = image.crop(self.crop_box)
        elif interpolation == OPENCV_LINEAR:
            image = Image.fromarray(resize_linear(np.asarray(image.crop(self.crop_box)), self.size))
        else:
            image = image.resize(self.size, Image.Resampling[interpolation.upper()], box=self.crop_box)
        if self.size == self.canvas_size:
            return image
        canvas = Image.new(image.mode, self.canvas_size, fill_value)
        canvas.paste(image, self.offset)
        return canvas

    def transform_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Map (left, top, right, bottom) rows from image to input coordinates, clipped to `crop_box`."""
        start, stop = np.reshape(self.crop_box, (2, 2))
        fractions = ((boxes.reshape(-1, 2, 2) - start) / (stop - start)).clip(0, 1)
        return (fractions * self.size + self.offset).reshape(-1, 4)
