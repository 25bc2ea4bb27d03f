"""Train a small residual network on scikit-learn's digits, then compile it. Nothing is downloaded."""

import sys

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import slimc


def create_conv_bn(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False), nn.BatchNorm2d(out_channels))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = create_conv_bn(width, width), create_conv_bn(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.second(F.relu(self.first(x))))


def main(time_limit: str = "40s", output_directory: str = "slimc-out") -> int:
    torch.manual_seed(0)
    digits = load_digits()
    images = F.interpolate(torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, size=16, mode="bilinear")
    train, val = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.7, 0.3])

    stages = (
        create_conv_bn(1, 32),
        nn.ReLU(),
        Block(32),
        create_conv_bn(32, 64, stride=2),
        nn.ReLU(),
        Block(64),
        Block(64),
    )
    model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    loader, epochs = DataLoader(train, batch_size=32, shuffle=True), 4
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=epochs * len(loader))
    for _ in range(epochs):
        for batch, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(batch), labels).backward()
            optimizer.step()
            schedule.step()

    result = slimc.compile(model, slimc.Plan(data=(train, val), max_drop=1, time=time_limit))
    print(result.summary())
    print("Saved in", result.save(output_directory))
    return int(result.report["status"] != "met")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
