"""A small SSD, and a small detector with the attributes that slimc reads from a YOLO."""

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.ssd import SSD
from torchvision.ops import Conv2dNormActivation

PACKAGE = "ultralytics.nn.tasks"


def build_conv_block(inputs, outputs, size=3, stride=1):
    return Conv2dNormActivation(inputs, outputs, size, stride, activation_layer=nn.SiLU)


class SplitBlock(nn.Module):
    """Splits its channels as C2f does, and attends over the map as YOLO11 does."""

    __module__ = PACKAGE

    def __init__(self):
        super().__init__()
        self.both, self.inner, self.merge = (
            build_conv_block(32, 32, 1),
            build_conv_block(16, 16),
            build_conv_block(48, 32, 1),
        )

    def forward(self, x):
        left, right = self.both(x).chunk(2, 1)
        return self.merge(torch.cat([left, right, right + self.inner(right)], 1))

    def forward_fuse(self, x):
        return 2 * type(self).forward(self, x)


class Attention(nn.Module):
    __module__ = PACKAGE

    def forward(self, x):
        tokens = x.flatten(2)
        return (tokens @ (tokens.mT @ tokens / 32).softmax(1)).view_as(x) + x


class Detect(nn.Module):
    __module__ = PACKAGE

    def __init__(self, bins):
        super().__init__()
        self.f, self.i, self.type, self.nc, self.stride = [0, 1], 2, "Detect", 3, torch.tensor([4.0, 8.0])
        self.cv2, self.cv3 = (
            nn.ModuleList(nn.Sequential(build_conv_block(32, 16), nn.Conv2d(16, width, 1)) for _ in self.stride)
            for width in (4 * bins, self.nc)
        )

    def forward(self, maps):
        levels = []
        for x, stride, box_tower, class_tower in zip(maps, self.stride, self.cv2, self.cv3, strict=True):
            sides = box_tower(x).unflatten(1, (4, -1))
            if (bins := sides.shape[2]) > 1:
                sides = sides.softmax(2) * torch.arange(bins).view(-1, 1, 1)
            left, top, right, bottom = sides.sum(2).unbind(1)
            rows, columns = torch.arange(x.shape[2])[:, None] + 0.5, torch.arange(x.shape[3]) + 0.5
            box = torch.stack([columns + (right - left) / 2, rows + (bottom - top) / 2, left + right, top + bottom], 1)
            levels.append(torch.cat([box * stride, class_tower(x).sigmoid()], 1).flatten(2))
        return torch.cat(levels, 2), maps


class Pose(Detect):
    __module__ = PACKAGE


class DetectionModel(nn.Module):
    __module__ = PACKAGE

    def __init__(self, bins=8, head=Detect):
        super().__init__()
        fine = nn.Sequential(build_conv_block(3, 16, stride=2), build_conv_block(16, 32, stride=2), SplitBlock())
        self.model = nn.Sequential(fine, nn.Sequential(build_conv_block(32, 32, stride=2), Attention()), head(bins))
        self.names = {0: "cat", 1: "dog", 2: "hen"}

    def forward(self, x):
        coarse = self.model[1](fine := self.model[0](x))
        return self.model[2]([fine + F.interpolate(coarse, scale_factor=2), coarse])


def calibrate_batchnorm(model, size=(48, 64)):
    """Estimate BatchNorm statistics so that activations do not vanish, and return `model` in eval mode."""
    for norm in (layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)):
        norm.momentum = None
        nn.init.uniform_(norm.bias, -0.5, 0.5)
        norm.train()
    with torch.no_grad():
        model(generate_images(4, size))
    return model.eval()


def generate_images(count, size=(48, 64)):
    return F.interpolate(torch.rand(count, 3, 6, 8), size, mode="bilinear")


def build_yolo(**options):
    return calibrate_batchnorm(DetectionModel(**options).eval())


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(
            build_conv_block(3, 16, stride=2), build_conv_block(16, 32, stride=2), build_conv_block(32, 32, stride=2)
        )
        self.coarse, self.out_channels = build_conv_block(32, 32, stride=2), [32, 32]

    def forward(self, x):
        return {"fine": (fine := self.fine(x)), "coarse": self.coarse(fine)}


def build_ssd(steps=None, **options):
    anchors = DefaultBoxGenerator([[2], [2, 3]], steps=steps)
    limits = {"score_thresh": 0.3, "topk_candidates": 40, "detections_per_img": 50}
    return calibrate_batchnorm(SSD(Pyramid(), anchors, (64, 48), 4, **limits | options).eval())
