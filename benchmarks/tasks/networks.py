"""The segmenter and the OCR model, importable through `--arch`."""

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation as Block


class Segmenter(nn.Module):
    """A U-Net on ResNet-18 that predicts at a quarter of the input's size and enlarges its logits."""

    def __init__(self, num_classes: int = 11, pretrained: bool = False) -> None:
        super().__init__()
        self.encoder = timm.create_model("resnet18.a1_in1k", pretrained, features_only=True, out_indices=(1, 2, 3, 4))
        self.reduce = Block(512, 128, 1)
        self.decoder = nn.ModuleList([Block(128 + 256, 128), Block(128 + 128, 64), Block(64 + 64, 64)])
        self.classifier = nn.Conv2d(64, num_classes, 1)

    def forward(self, image: Tensor) -> Tensor:
        *skips, x = self.encoder(image)
        x = self.reduce(x)
        for block, skip in zip(self.decoder, reversed(skips), strict=True):
            x = block(torch.cat([F.interpolate(x, size=skip.shape[2:]), skip], 1))
        return F.interpolate(self.classifier(x), size=image.shape[2:], mode="bilinear")


class PlateRecognizer(nn.Module):
    """CRNN's convolutions with LPRNet's wide one for context: logits (N, steps, classes), with the blank as class 0."""

    def __init__(self, num_classes: int = 37) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(Block(3, 32), nn.MaxPool2d(2)),
            *(Block(32, 64), nn.MaxPool2d(2)),
            *(Block(64, 128), Block(128, 128), nn.MaxPool2d((2, 1))),
            *(Block(128, 256), nn.MaxPool2d((2, 1))),
            Block(256, 256, (2, 5), padding=(0, 2)),
        )
        self.classifier = nn.Conv2d(256, num_classes, 1)

    def forward(self, image: Tensor) -> Tensor:
        return self.classifier(self.features(image)).squeeze(2).transpose(1, 2)
