"""Licence plates drawn in Pillow's own font and degraded as a camera would."""

import csv
import random
import string
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont

ALPHABET = string.digits + string.ascii_uppercase
HEIGHT, WIDTH = 32, 128
SPLITS = {"train": 8000, "val": 1000, "test": 2000}
_LETTERS = "".join(sorted(set(string.ascii_uppercase) - set("IOQ")))  # real plates omit these too
_FORMATS = ("LLDD LLL", "LLL DDDD", "DLLL DDD", "LL DDDL", "DDD LLL")
_BACKGROUND_COLORS = ((235, 235, 230), (240, 200, 40), (200, 220, 240), (30, 60, 160), (25, 25, 25))


def render_plates(directory: Path) -> Path:
    """Render each split into `directory`/SPLIT with a labels.csv of filenames and texts, unless it exists."""
    for split, count in SPLITS.items():
        labels_path = directory / split / "labels.csv"
        if labels_path.exists():
            continue
        labels_path.parent.mkdir(parents=True, exist_ok=True)
        rng, rows = random.Random(split), [("file", "text")]
        for index in range(count):
            image, text, _ = draw_plate(rng)
            image.save(labels_path.with_name(f"{index:05}.jpg"), quality=rng.randint(50, 95))
            rows.append((f"{index:05}.jpg", text))
        with labels_path.open("w", newline="") as stream:
            csv.writer(stream).writerows(rows)
    return directory


def draw_plate(rng: random.Random) -> tuple[Image.Image, str, list[float]]:
    """Return an image, its text, and each character's position as a fraction of the width."""
    choices = {"L": _LETTERS, "D": string.digits, " ": " "}
    text = "".join(rng.choice(choices[kind]) for kind in rng.choice(_FORMATS))
    background = tuple(value + rng.randint(-15, 15) for value in rng.choice(_BACKGROUND_COLORS))
    foreground = (rng.randint(0, 60) if sum(background) > 380 else rng.randint(200, 255),) * 3
    width, height = 2 * WIDTH, 2 * HEIGHT
    image = Image.new("RGB", (width, height), background)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(rng.randint(34, 42))
    draw.rounded_rectangle((2, 2, width - 3, height - 3), 6, outline=foreground, width=2)
    draw.text((width / 2, height / 2), text, foreground, font, "mm", stroke_width=rng.randint(0, 1))

    corners = ((0, 0), (0, height), (width, height), (width, 0))
    quad = [value for x, y in corners for value in (x + rng.uniform(-10, 10), y + rng.uniform(-9, 9))]
    fill_color = tuple(rng.randint(0, 255) for _ in range(3))
    image = image.transform(image.size, Image.Transform.QUAD, quad, Image.Resampling.BILINEAR, fillcolor=fill_color)
    image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 2.2))).reduce(2)
    image = ImageEnhance.Contrast(image).enhance(rng.uniform(0.4, 1.1))
    light = np.linspace(rng.uniform(0.4, 1.2), rng.uniform(0.4, 1.2), WIDTH)[:, None]
    noise = np.random.default_rng(rng.getrandbits(32)).normal(0, rng.uniform(0, 12), (HEIGHT, WIDTH, 3))
    image = Image.fromarray((np.asarray(image) * light + noise).clip(0, 255).astype(np.uint8))

    edges = (width - font.getlength(text)) / 2 + np.array([font.getlength(text[:end]) for end in range(len(text) + 1)])
    left, right = (quad[0] + quad[2]) / 2, (quad[4] + quad[6]) / 2
    positions = ((edges[:-1] + edges[1:]) / 2 - left) / (right - left)
    return (
        image,
        text.replace(" ", ""),
        [position for position, character in zip(positions.tolist(), text, strict=True) if character != " "],
    )
