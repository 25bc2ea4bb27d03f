"""Procedural "dead leaves" images, for compiling without data.

Overlapping shapes with power-law sizes have the edges and scale invariance of photographs, so they produce realistic
activation ranges, which white noise does not. Each image samples its own style parameters: channels that respond to
texture, blur, lines or low saturation are inactive on flat discs, and their calibrated ranges would be too narrow.
"""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from slimc.data.image_transform import ImageInput, ImageReader
from slimc.data.samples import DataSplits, Samples

TRAINING_IMAGE_COUNT = 4096
VALIDATION_IMAGE_COUNT = 512
MAX_RENDERED_PIXELS = 640 * 640  # a larger image repeats a tile, since rendering would dominate the compile
_TILE_SIDE = 512
_COVERAGE_RANGE = (0.4, 3)  # total polygon area divided by image area
_MIN_RADIUS_RANGE = (1 / 96, 1 / 8)  # as a fraction of the image side
_VERTEX_COUNTS = (3, 4, 4, 16, 16, 16)
_PALETTE_SIZES = (3, 8, 64)
_OVERSAMPLING = 2  # antialiasing factor


def create_synthetic_data(
    image_input: ImageInput, class_names: Sequence[str] | None, seed: int, cache_bytes: int
) -> DataSplits:
    def load_image(position: int) -> Image.Image:
        return render_dead_leaves(
            image_input.height, image_input.width, np.random.default_rng([seed % 2**64, position])
        )

    reader = ImageReader(load_image, None, image_input, cache_bytes)
    return DataSplits(
        train=Samples(reader, range(VALIDATION_IMAGE_COUNT, VALIDATION_IMAGE_COUNT + TRAINING_IMAGE_COUNT)),
        val=Samples(reader, range(VALIDATION_IMAGE_COUNT)),
        kind="synthetic",
        class_names=None if class_names is None else list(class_names),
        preprocessing=image_input.preprocessing,
        notes=[
            "No data was given, so slimc used procedural images. A directory of unlabelled images (--data) is better."
        ],
    )


def render_dead_leaves(height: int, width: int, rng: np.random.Generator) -> Image.Image:
    """Render random polygons on a uniform background, with spatially varying blur and illumination."""
    if height * width > MAX_RENDERED_PIXELS:
        tile = np.asarray(render_dead_leaves(min(height, _TILE_SIDE), min(width, _TILE_SIDE), rng))
        return Image.fromarray(np.pad(tile, ((0, height - len(tile)), (0, width - tile.shape[1]), (0, 0)), "symmetric"))
    polygons = _sample_polygons(height, width, rng)
    background, *colours = map(tuple, _sample_colours(len(polygons) + 1, rng).tolist())
    image = Image.new("RGB", (_OVERSAMPLING * width, _OVERSAMPLING * height), background)
    draw = ImageDraw.Draw(image)
    for polygon, colour in zip((_OVERSAMPLING * polygons).view(float).tolist(), colours, strict=True):
        draw.polygon(polygon, fill=colour)
    image = image.reduce(_OVERSAMPLING)

    blurred = image.filter(ImageFilter.GaussianBlur(rng.uniform() ** 2 * math.sqrt(height * width) / 40))
    image = Image.composite(image, blurred, _as_image(160 + 200 * _generate_fractal_noise(height, width, 1.5, rng)))
    illumination = np.exp(rng.uniform(0, 0.4) * _generate_fractal_noise(height, width, rng.uniform(), rng))
    return _as_image(np.asarray(image) * illumination[..., None])


def _sample_polygons(height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """Return the vertices of each polygon as x + iy. The radius `r` has a density proportional to `r ** -3`."""
    side = math.sqrt(height * width)
    min_radius, max_radius = side * _sample_log_uniform(_MIN_RADIUS_RANGE, rng), side / 2
    mean_area = 2 * math.pi * min_radius**2 * math.log(max_radius / min_radius)
    sample_shape = math.ceil(_sample_log_uniform(_COVERAGE_RANGE, rng) * height * width / mean_area), 1

    radii = rng.uniform(max_radius**-2, min_radius**-2, sample_shape) ** -0.5
    centres = rng.uniform(0, width, sample_shape) + 1j * rng.uniform(0, height, sample_shape)
    vertex_count = rng.choice(_VERTEX_COUNTS)
    angles = (np.arange(vertex_count) + 0.5) * 2 * np.pi / vertex_count
    stretches = np.exp(rng.uniform(0, rng.uniform(0, 2), sample_shape))
    # The mean rotation is zero or random; the spread ranges from parallel to isotropic.
    rotations = rng.normal(rng.choice([0, rng.uniform(0, np.pi)]), rng.choice([0, 0.3, 3]), sample_shape)
    return centres + radii * (stretches * np.cos(angles) + 1j * np.sin(angles) / stretches) * np.exp(1j * rotations)


def _sample_colours(count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample `count` colours from one palette that, like a photograph, varies more in brightness than in hue."""
    size = rng.choice(_PALETTE_SIZES)
    tint = rng.normal(rng.normal(115, 25), 12, 3)
    brightness = rng.normal(0, rng.uniform(30, 100), (size, 1))
    palette = tint + brightness + rng.normal(0, 90 * rng.uniform() ** 1.5, (size, 3))
    return (rng.choice(palette, count) + rng.normal(0, 12, (count, 1))).clip(0, 255).astype(int)


def _generate_fractal_noise(height: int, width: int, smoothness: float, rng: np.random.Generator) -> np.ndarray:
    """Return unit-variance noise in which each octave has `2 ** smoothness` times the next finer one's amplitude."""
    total = np.zeros((height, width), np.float32)
    for step in (2**octave for octave in range(max(height, width).bit_length())):
        coarse = Image.fromarray(rng.standard_normal((height // step + 2, width // step + 2), np.float32))
        total += np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC)) * step**smoothness
    return (total - total.mean()) / max(float(total.std()), 1e-6)


def _sample_log_uniform(bounds: tuple[float, float], rng: np.random.Generator) -> float:
    return math.exp(rng.uniform(*np.log(bounds)))


def _as_image(values: np.ndarray) -> Image.Image:
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))
