"""A small PyTorch network, and a helper that compiles it."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import slimc


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 64, 3, 2, 1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(
            nn.Conv2d(64, 64, 3, padding=1),
            nn.ReLU6(),
            nn.Conv2d(64, 64, 3, padding=1, groups=64),
            nn.Hardswish(),
            nn.Conv2d(64, 64, 1),
        )
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.block(x)).relu().mean((2, 3)))


def compile_network(**options):
    torch.manual_seed(0)
    model = Network().eval()
    data = tuple(TensorDataset(x, model(x).argmax(1)) for x in torch.randn(2, 64, 3, 16, 16))
    return slimc.compile(model, slimc.Plan(data=data, max_drop=100, progress=False, **{"time": "30s", **options}))
