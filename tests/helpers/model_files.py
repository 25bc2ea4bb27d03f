"""Small models and checks that the loading tests share."""

from pathlib import Path

import torch
from torch import nn

NET_SOURCE = """
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes=2, in_channels=3, gain=1.0):
        super().__init__()
        self.gain = gain
        self.conv = nn.Conv2d(in_channels, 4, 3)
        self.norm = nn.BatchNorm2d(4)
        self.head = nn.Linear(4, num_classes)

    def forward(self, x):
        return self.head(self.norm(self.conv(x)).relu().mean((2, 3))) * self.gain

def fixed():
    return Net()
"""


def write_net_source(directory: Path) -> str:
    """Write `NET_SOURCE` and return the `--arch` of its class."""
    (directory / "net.py").write_text(NET_SOURCE)
    return f"{directory / 'net.py'}:Net"


def build_net(seed: int = 0, **options) -> nn.Module:
    namespace = {"__name__": "__main__"}
    exec(NET_SOURCE, namespace)
    return randomize_vectors(namespace["Net"](**options), seed)


def build_sequential_net(seed: int = 0) -> nn.Module:
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return randomize_vectors(nn.Sequential(*layers, nn.Linear(4, 2)), seed)


def randomize_vectors(module: nn.Module, seed: int = 0) -> nn.Module:
    """Randomize biases and statistics so that an unloaded tensor is detectable; return `module` in eval mode."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in module.state_dict().values():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.uniform_(0.5, 1.0, generator=generator)
    return module.eval()


def save_model_file(content, directory: Path, **options) -> Path:
    torch.save(content, directory / "model.pt", **options)
    return directory / "model.pt"


def assert_same_outputs(loaded: nn.Module, original: nn.Module, shape=(2, 3, 32, 32), tolerance: float = 0) -> None:
    x = torch.randn(shape)
    with torch.no_grad():
        torch.testing.assert_close(loaded(x), original(x), atol=tolerance, rtol=tolerance)


class TouchOnUnpickle:
    """Creates a file when it is unpickled."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)
