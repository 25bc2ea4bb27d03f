"""Small classifiers, and a four-colour dataset that they learn in a few steps."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from slimc.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD

CLASS_COLORS = {"blue": (70, 70, 190), "green": (70, 190, 70), "grey": (128, 128, 128), "red": (190, 70, 70)}
IMAGE_SIZE = 16


def create_conv(in_channels, out_channels, kernel=3, **options):
    return nn.Conv2d(in_channels, out_channels, kernel, padding=kernel // 2, **options)


def create_conv_block(in_channels, out_channels, **options):
    return nn.Sequential(create_conv(in_channels, out_channels, **options), nn.BatchNorm2d(out_channels), nn.ReLU())


def create_head(in_channels, class_count):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(in_channels, class_count))


class Residual(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x):
        return F.relu(x + self.body(x))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = create_conv_block(3, 32, stride=2)
        self.block = Residual(create_conv_block(32, 32), create_conv(32, 32), nn.BatchNorm2d(32))
        self.head = create_head(32, len(CLASS_COLORS))

    def forward(self, image):
        return self.head(self.block(self.stem(image)))


def generate_frames(count, seed):
    """Return `count` uint8 NHWC images and their labels."""
    labels = torch.arange(count) % len(CLASS_COLORS)
    noise = torch.randn(count, IMAGE_SIZE, IMAGE_SIZE, 3, generator=torch.Generator().manual_seed(seed))
    return (torch.tensor(list(CLASS_COLORS.values()))[labels, None, None] + 25 * noise).clamp(0, 255).byte(), labels


def normalize_frames(pixels):
    return ((pixels / 255 - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STD)).permute(0, 3, 1, 2).contiguous()


def generate_samples(count, seed):
    pixels, labels = generate_frames(count, seed)
    return normalize_frames(pixels), labels


TRAIN, VAL = generate_samples(96, seed=0), generate_samples(64, seed=1)
IMAGES = TRAIN[0], VAL[0]


def write_image_directory(root):
    """Write enough validation images to verify a limit of 1 point."""
    for split, (pixels, labels) in {"train": generate_frames(96, seed=0), "val": generate_frames(240, seed=1)}.items():
        for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
            (directory := root / split / list(CLASS_COLORS)[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.asarray(image)).save(directory / f"{index}.png")
    return root


def train_model(model, data=TRAIN, loss=F.cross_entropy):
    inputs, labels = data
    optimizer = torch.optim.Adam(model.train().parameters(), 1e-2)
    for _ in range(5):
        for batch, expected in zip(inputs.split(16), labels.split(16), strict=True):
            optimizer.zero_grad()
            loss(model(batch), expected).backward()
            optimizer.step()
    torch.optim.swa_utils.update_bn([inputs], model)
    return model.eval()
