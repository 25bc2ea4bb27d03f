"""ResNet-20 (He et al., 2016) with projection shortcuts, for small images."""

from torch import nn
from torchvision.models.resnet import BasicBlock


def build_model(num_classes: int = 10) -> nn.Module:
    layers = [nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    layers += [BasicBlock(16, 16) for _ in range(3)]
    for width in (32, 64):
        shortcut = nn.Sequential(nn.Conv2d(width // 2, width, 1, stride=2, bias=False), nn.BatchNorm2d(width))
        layers += [BasicBlock(width // 2, width, 2, shortcut), BasicBlock(width, width), BasicBlock(width, width)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, num_classes))
