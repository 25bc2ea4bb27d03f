"""Seeded random networks of the supported operators."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.oracles import randomize_parameters
from tests.helpers.nets import (
    Attention,
    Net,
    make_classifier_head,
    make_conv,
    make_conv_bn,
    make_residual,
    make_squeeze_excite,
    make_token_block,
    wrap_function,
)

ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.SiLU, nn.GELU, nn.Hardswish, nn.LeakyReLU, nn.Mish, nn.Tanh, nn.PReLU)
WIDTHS = (8, 12, 16, 20, 24)


class BlockSampler:
    """Each block method takes an input width and returns (layers, output width). Blocks preserve the spatial size."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def sample_width(self):
        return self.random.choice(WIDTHS)

    def sample_activation(self):
        return self.random.choice(ACTIVATIONS)()

    def sample_branch(self, width, out):
        block, middle = self.random.choice(SIMPLE_BLOCKS)(self, width)
        return nn.Sequential(*block, make_conv(middle, out, 1))

    def make_conv_block(self, width):
        kind, out = self.random.choice([make_conv, make_conv_bn]), self.sample_width()
        return [kind(width, out, self.random.choice([1, 3])), self.sample_activation()], out

    def make_depthwise_block(self, width):
        out = width * self.random.choice([1, 2])
        return [make_conv_bn(width, out, self.random.choice([3, 5]), groups=width), self.sample_activation()], out

    def make_grouped_block(self, width):
        return [
            make_conv(width, out := self.sample_width(), groups=self.random.choice([2, 4])),
            self.sample_activation(),
        ], out

    def make_norm_block(self, width):
        norms = nn.BatchNorm2d(width), nn.GroupNorm(2, width), nn.InstanceNorm2d(width, affine=True)
        return [self.random.choice(norms), self.sample_activation()], width

    def make_gated_block(self, width):
        return [make_squeeze_excite(width, 6, self.random.choice([nn.Sigmoid, nn.Hardsigmoid]))], width

    def make_shuffle_block(self, width):
        return [nn.ChannelShuffle(self.random.choice([2, 4]))], width

    def make_resampling_block(self, width):
        down = self.random.choice([nn.MaxPool2d(2), nn.AvgPool2d(3, 2, 1), make_conv(width, width, stride=2)])
        ups = (
            nn.Upsample(scale_factor=2, mode=self.random.choice(["nearest", "bilinear"])),
            nn.ConvTranspose2d(width, width, 4, 2, 1),
            nn.Sequential(make_conv(width, 4 * width, 1), nn.PixelShuffle(2)),
        )
        return [down, self.random.choice(ups)], width

    def make_residual_block(self, width):
        return [make_residual(self.sample_branch(width, width)), self.sample_activation()], width

    def make_parallel_block(self, width):
        parts = {"a": make_conv_bn(width, width), "b": make_conv_bn(width, width, 1), "c": nn.BatchNorm2d(width)}
        return [Net(lambda m, x: m.a(x) - m.b(x) + m.c(x), **parts), self.sample_activation()], width

    def make_concat_block(self, width):
        out = self.sample_width()
        return [Net(lambda m, x: torch.cat([m.a(x), x], 1), a=self.sample_branch(width, out))], width + out

    def make_split_block(self, width):
        def compute(m, x):
            first, rest = x.split([4, width - 4], 1)
            return torch.cat([rest, m.a(first)], 1)

        return [Net(compute, a=self.sample_branch(4, 8))], width + 4

    def make_attention_block(self, width):
        mlp = make_residual(nn.LayerNorm(width), nn.Linear(width, 20), self.sample_activation(), nn.Linear(20, width))
        return [make_token_block(make_residual(Attention(width, self.random.choice([1, 2, 4]))), mlp)], width

    def make_unknown_operator_block(self, width):
        functions = (
            lambda x: torch.lerp(x, x.relu(), 0.3),
            lambda x: F.max_pool3d(x, (1, 3, 3), 1, (0, 1, 1)),
            lambda x: x.cumsum(1) / x.shape[1],
            lambda x: torch.where(x > 0, x, 0.1 * x),
            lambda x: F.local_response_norm(x, 3),
            lambda x: F.max_pool2d(F.pad(x, [2] * 4), 3, 1, dilation=2),
        )
        return [wrap_function(self.random.choice(functions))], width

    def make_batch_mixing_block(self, width):
        functions = (
            lambda x: x / (x.square().mean() + 1e-3),
            lambda x: x - x.mean((0, 2, 3), keepdim=True),
            lambda x: (x - x.mean()) / (x.std() + 1e-3),
            lambda x: x / (x.abs().max() + 1e-3),
        )
        norm = nn.BatchNorm2d(width, track_running_stats=False)
        return [self.random.choice([*map(wrap_function, functions), norm])], width


SIMPLE_BLOCKS = [
    BlockSampler.make_conv_block,
    BlockSampler.make_depthwise_block,
    BlockSampler.make_grouped_block,
    BlockSampler.make_norm_block,
    BlockSampler.make_gated_block,
    BlockSampler.make_shuffle_block,
]
BLOCKS = [
    *SIMPLE_BLOCKS,
    BlockSampler.make_resampling_block,
    BlockSampler.make_residual_block,
    BlockSampler.make_parallel_block,
    BlockSampler.make_concat_block,
    BlockSampler.make_split_block,
]
BLOCKS += [BlockSampler.make_attention_block]


def make_random_net(seed):
    """Return a network for 3x8x8 inputs. Any `len(BLOCKS)` consecutive seeds cover every block type."""
    sampler = BlockSampler(seed)
    layers = [make_conv_bn(3, 12, stride=2), nn.ReLU(), make_conv(12, width := sampler.sample_width())]
    for block in sampler.random.sample([BLOCKS[seed % len(BLOCKS)], *sampler.random.choices(BLOCKS, k=3)], 4):
        block_layers, width = block(sampler, width)
        layers += block_layers
    flat = nn.Sequential(wrap_function(lambda x: x.reshape(-1, 16 * width)), nn.Linear(16 * width, 10))
    return nn.Sequential(*layers, sampler.random.choice([make_classifier_head(width), flat, make_conv(width, 5)]))


FEATURES = ("unknown_operator", "batch_mixing", "global_skip", "unusual_statistics", "large_map")


def make_unusual_net(seed):
    """Return a network in eval mode and its input size. Any `len(FEATURES)` consecutive seeds cover every feature."""
    sampler = BlockSampler(seed)
    features = {FEATURES[seed % len(FEATURES)], *sampler.random.sample(FEATURES, sampler.random.randrange(3))}
    blocks = sampler.random.choices(SIMPLE_BLOCKS if "large_map" in features else BLOCKS, k=2)
    blocks += [BlockSampler.make_unknown_operator_block] * ("unknown_operator" in features)
    blocks += [BlockSampler.make_batch_mixing_block] * ("batch_mixing" in features)
    # The first layer is always prunable.
    layers = [make_conv_bn(3, 24), sampler.sample_activation(), make_conv(24, width := sampler.sample_width())]
    for block in sampler.random.sample(blocks, len(blocks)):
        block_layers, width = block(sampler, width)
        layers += block_layers
    if "global_skip" in features:
        model = make_residual(*layers, make_conv(width, 3))
    else:
        pools = "large_map" in features or sampler.random.random() < 0.5
        model = nn.Sequential(*layers, make_classifier_head(width) if pools else make_conv(width, 5))
    size = (3, 64, 64) if "large_map" in features else (3, 8, 8)
    randomize_parameters(model, [torch.randn(4, *size)])
    for norm in model.modules() if "unusual_statistics" in features else ():
        if isinstance(norm, nn.BatchNorm2d) and norm.track_running_stats:
            mean, variance = sampler.random.choice([(0, 1), (0, 1e-3), (-2, 1), (0.2, 100)])
            norm.running_mean.fill_(mean), norm.running_var.fill_(variance)
    return model, size
