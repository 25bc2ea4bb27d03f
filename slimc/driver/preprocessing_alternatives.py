"""The usual normalizations, and conversion of model inputs between them."""

from dataclasses import replace

import torch
from torch import Tensor

from slimc.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing

_NORMALIZATIONS = (
    Preprocessing(IMAGENET_MEAN, IMAGENET_STD),
    Preprocessing((0.5,), (0.5,)),
    Preprocessing((0.0,), (1.0,)),
    Preprocessing((0.5,), (1.0,)),
    Preprocessing((0.0,), (1.0,), scale=1),
    Preprocessing((103.939, 116.779, 123.675), (1.0,), scale=1, channel_order="bgr"),  # Caffe
)
_EQUIVALENCE_TOLERANCE = 0.1  # RMS difference of the inputs, in standard deviations


def list_alternatives(
    current: Preprocessing, stated: Preprocessing | None, images: Tensor, both_orders: bool
) -> list[Preprocessing]:
    """Return the normalizations that give other inputs than `images`, which were made with `current`.

    They are the model's `stated` one, the usual ones, standardization by the images' own statistics, and `current` in
    the other channel order. With `both_orders`, each is listed in both channel orders.
    """
    channels = images.shape[1]
    images = images[..., :: max(1, images.shape[2] // 16), :: max(1, images.shape[3] // 16)]
    pixels = convert_inputs(images, current, Preprocessing((0.0,), (1.0,), scale=1))
    unit_scale = 1 / 65535 if pixels.max() > 256 else 1 / 255
    std, mean = torch.std_mean(pixels * unit_scale, (0, 2, 3))
    options = [*filter(None, [stated]), *_NORMALIZATIONS]
    if mean.isfinite().all() and std.min() > 0:
        options.append(Preprocessing(_round_values(mean), _round_values(std)))
    options = [replace(x, scale=unit_scale) if x.scale == 1 / 255 else x for x in options]
    options = [x for x in options if len(x.mean) in (1, channels) or (channels == 1 and x.mean == IMAGENET_MEAN)]
    if channels > 1:
        options += [swap_channel_order(x) for x in (current, *(options if both_orders else ()))]
    alternatives, seen = [], [images]
    for option in options:
        inputs = convert_inputs(images, current, option)
        if all((inputs - other).square().mean().sqrt() > _EQUIVALENCE_TOLERANCE * other.std() for other in seen):
            alternatives.append(option)
            seen.append(inputs)
    return alternatives


def swap_channel_order(preprocessing: Preprocessing) -> Preprocessing:
    return replace(preprocessing, channel_order="bgr" if preprocessing.channel_order == "rgb" else "rgb")


def _round_values(values: Tensor) -> tuple[float, ...]:
    return tuple(float(f"{value:.5g}") for value in values.tolist())


def convert_inputs(images: Tensor, source: Preprocessing, target: Preprocessing) -> Tensor:
    """Return the inputs that `target` makes from the pixels that `source` made `images` from."""
    channels = images.shape[1]
    (source_gain, source_offset), (gain, offset) = (_compute_affine(x, channels) for x in (source, target))
    if source.channel_order != target.channel_order and channels > 1:
        order = [2, 1, 0, 3][:channels]
        images, source_gain, source_offset = images[:, order], source_gain[order], source_offset[order]
    ratio = gain / source_gain
    return (images * ratio.float()).add_((offset - source_offset * ratio).float())


def _compute_affine(preprocessing: Preprocessing, channels: int) -> tuple[Tensor, Tensor]:
    preprocessing = preprocessing.broadcast_to_channels(channels)
    mean, std = torch.tensor([preprocessing.mean, preprocessing.std], dtype=torch.float64)[..., None, None]
    return preprocessing.scale / std, -mean / std


def format_options(preprocessing: Preprocessing, defaults: Preprocessing) -> str:
    """Return the command-line options that give the normalization of `preprocessing` for a model with `defaults`."""
    mean, std = (
        ",".join(f"{value:g}" for value in (values if len(set(values)) > 1 else values[:1]))
        for values in (preprocessing.mean, preprocessing.std)
    )
    scale = f" --pixel-scale {preprocessing.scale:.8g}" * (preprocessing.scale != defaults.scale)
    return f"--mean {mean} --std {std}{scale}" + " --bgr" * (preprocessing.channel_order == "bgr")
