"""Image preprocessing settings."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from slimc.errors import InputError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
LETTERBOX_GREY = 114  # the padding value of Ultralytics
OPENCV_LINEAR = "opencv-linear"  # cv2.INTER_LINEAR, which does not antialias; the other filters are Pillow's

_CHOICES = {
    "channel_order": ("rgb", "bgr"),
    "resize": ("crop", "stretch", "letterbox"),
    "interpolation": ("bilinear", "bicubic", "nearest", "lanczos", "box", "hamming", OPENCV_LINEAR),
}


@dataclass(frozen=True)
class Preprocessing:
    """Resize, then `input = (pixel * scale - mean) / std`, with pixels in 0..255.

    16-bit pixels keep their values of 0..65535, and the default `scale` of 1/255 stands for 1/65535.
    `mean` and `std` hold one value, or one per channel in the model's `channel_order`. `resize="crop"` takes
    `crop_fraction` of the largest centred region with the input's aspect ratio. "stretch" resizes the whole image.
    "letterbox" resizes the whole image, preserves its aspect ratio, and pads it with `LETTERBOX_GREY`.
    """

    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    scale: float = 1 / 255
    channel_order: str = "rgb"
    crop_fraction: float = 1.0
    resize: str = "crop"
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        for name in ("mean", "std"):
            object.__setattr__(self, name, _parse_floats(name, getattr(self, name)))
        for name, choices in _CHOICES.items():
            choice = str(getattr(self, name)).lower()
            if choice not in choices:
                raise InputError(f"Preprocessing has {name}={choice!r}. Use one of: {', '.join(choices)}.")
            object.__setattr__(self, name, choice)
        if min(self.std) <= 0:
            raise InputError(f"--std is {self.std}, but inputs are divided by it. Give positive values, or 1 for none.")
        if not 0 < self.scale < math.inf:
            raise InputError(f"--pixel-scale is {self.scale}. Give a positive factor, such as 1 for inputs in 0..255.")
        if not 0 < self.crop_fraction <= 1:
            raise InputError(f"--crop-fraction is {self.crop_fraction}. Give a value above 0 and at most 1.")

    @property
    def scale_16_bit(self) -> float:
        return 1 / 65535 if math.isclose(self.scale, 1 / 255, rel_tol=1e-3) else self.scale

    def broadcast_to_channels(self, channels: int) -> Preprocessing:
        """Return a copy whose `mean` and `std` each have exactly `channels` values."""
        return replace(
            self,
            mean=_broadcast_values("mean", self.mean, IMAGENET_MEAN, channels),
            std=_broadcast_values("std", self.std, IMAGENET_STD, channels),
        )

    def as_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values, which `Preprocessing(**fields)` accepts."""
        return asdict(self) | {"mean": list(self.mean), "std": list(self.std)}


def _parse_floats(name: str, value: Any) -> tuple[float, ...]:
    try:
        values = (float(value),) if isinstance(value, int | float | str) else tuple(map(float, value))
    except TypeError, ValueError:
        values = ()
    if not values or not all(map(math.isfinite, values)):
        raise InputError(f"--{name} is {value!r}. Give one finite number, or one for each channel.")
    return values


def _broadcast_values(
    name: str, values: tuple[float, ...], imagenet_values: tuple[float, ...], channels: int
) -> tuple[float, ...]:
    if len(values) == channels:
        return values
    if len(set(values)) == 1:
        return values[:1] * channels
    if values == imagenet_values and channels == 1:
        return (round(sum(imagenet_values) / 3, 3),)
    raise InputError(
        f"--{name} has {len(values)} values, but the model's input has {channels} channel(s). "
        f"Give --{name} one value, or one for each channel."
    )
