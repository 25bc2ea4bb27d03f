"""Builders of small test models."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from benchmarks.oracles import randomize_parameters
from slimc.frontend.capture import capture_model
from slimc.ir.verify import EXACT_TOLERANCE, compute_relative_error

IMAGE_SHAPE = (3, 12, 12)


class Net(nn.Module):
    """A module with the attributes `parts`, whose forward pass is `compute(module, x)`."""

    def __init__(self, compute, **parts):
        super().__init__()
        self.compute = compute
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.compute(self, x)


def make_conv(inputs, outputs, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, **{"padding": kernel // 2} | options)


def make_conv_bn(inputs, outputs, kernel=3, **options):
    return nn.Sequential(make_conv(inputs, outputs, kernel, **options), nn.BatchNorm2d(outputs))


def wrap_function(function):
    return Net(lambda _, x: function(x))


def make_residual(*layers):
    return Net(lambda m, x: x + m.body(x), body=nn.Sequential(*layers))


def wrap_in_convs(middle, width=16, after=None):
    """Return `middle`, a layer or function, between two convolutions named `first` and `last`."""
    middle = middle if isinstance(middle, nn.Module) else wrap_function(middle)
    parts = {"first": make_conv(3, width), "middle": middle, "last": make_conv(after or width, 8)}
    return Net(lambda m, x: m.last(m.middle(m.first(x))), **parts)


def make_classifier_head(width):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        batch, count, width = x.shape
        q, k, v = self.qkv(x).reshape(batch, count, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        weights = (q @ k.transpose(-2, -1) * (width / self.heads) ** -0.5).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).reshape(batch, count, width))


def make_token_block(*layers):
    def compute(m, x):
        return m.body(x.flatten(2).transpose(1, 2)).transpose(1, 2).unflatten(2, x.shape[2:])

    return Net(compute, body=nn.Sequential(*layers))


def make_squeeze_excite(width, hidden=8, gate=nn.Sigmoid):
    layers = nn.AdaptiveAvgPool2d(1), make_conv(width, hidden, 1), nn.ReLU(), make_conv(hidden, width, 1), gate()
    return Net(lambda m, x: x * m.gate(x), gate=nn.Sequential(*layers))


def capture_with_inputs(model, *sizes):
    """Randomize the biases and statistics of `model`, capture it, and return the graph and a batch of 5 inputs."""
    inputs = [torch.randn(5, *size) for size in sizes or [IMAGE_SHAPE]]
    graph = capture_model(randomize_parameters(model, inputs), [(1, *x.shape[1:]) for x in inputs])
    with torch.no_grad():
        assert (
            compute_relative_error(graph(*inputs), tree_leaves(model(*(x.clone() for x in inputs)))) <= EXACT_TOLERANCE
        )
    return graph, inputs
