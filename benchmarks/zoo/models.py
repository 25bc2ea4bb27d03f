"""The architectures, and seeded draws of others."""

import itertools
import random
from collections.abc import Iterator

import numpy as np
import timm
import torch
from torch import Tensor, nn

from benchmarks.oracles import randomize_parameters
from slimc.data.synthetic import render_dead_leaves
from slimc.frontend.architectures import find_architecture

CLASS_COUNT = 21
DRAW_SIZE = 10
MAX_PARAMETERS = 30e6
MAX_INPUT_SIZE = 256
_TRIES_PER_FAMILY = 4

# Architecture name to input size in pixels.
ZOO = {
    "torchvision:alexnet": 224,
    "torchvision:vgg11_bn": 224,
    "torchvision:resnet18": 224,
    "torchvision:resnet50": 224,
    "torchvision:resnext50_32x4d": 224,
    "torchvision:densenet121": 224,
    "torchvision:googlenet": 224,
    "torchvision:inception_v3": 299,
    "torchvision:squeezenet1_1": 224,
    "torchvision:mobilenet_v2": 224,
    "torchvision:mobilenet_v3_small": 224,
    "torchvision:mobilenet_v3_large": 224,
    "torchvision:mnasnet1_0": 224,
    "torchvision:shufflenet_v2_x1_0": 224,
    "torchvision:efficientnet_b0": 224,
    "torchvision:efficientnet_v2_s": 224,
    "torchvision:regnet_y_400mf": 224,
    "torchvision:convnext_tiny": 224,
    "torchvision:vit_b_32": 224,
    "torchvision:swin_t": 224,
    "torchvision:lraspp_mobilenet_v3_large": 224,
    "torchvision:deeplabv3_mobilenet_v3_large": 224,
    "torchvision:fcn_resnet50": 224,
    "timm:seresnet50": 224,
    "timm:res2net50_26w_4s": 224,
    "timm:cspresnet50": 256,
    "timm:ghostnet_100": 224,
    "timm:repvgg_a0": 224,
    "timm:mobilenetv4_conv_small": 224,
    "timm:tf_efficientnet_lite0": 224,
    "timm:convnext_atto": 224,
    "timm:vit_tiny_patch16_224": 224,
    "timm:deit_tiny_distilled_patch16_224": 224,
    "timm:mobilevit_xxs": 256,
    "timm:levit_128s": 224,
    "timm:efficientvit_b0": 224,
    "timm:fastvit_t8": 256,
    "timm:edgenext_xx_small": 256,
    "timm:mixer_s32_224": 224,
    "timm:poolformer_s12": 224,
}


def get_input_size(name: str) -> int:
    if name in ZOO or not name.startswith("timm:"):
        return ZOO.get(name, 224)
    settings = timm.get_pretrained_cfg(name.removeprefix("timm:"))
    return 224 if settings is None else settings.input_size[-1]


def build_model(name: str, side: int) -> tuple[nn.Module, Tensor]:
    """Return the model with randomized parameters, and the four images that its statistics come from."""
    torch.manual_seed(0)
    generator = np.random.default_rng(0)
    pixels = torch.from_numpy(np.stack([render_dead_leaves(side, side, generator) for _ in range(4)]))
    images = pixels.movedim(-1, 1).contiguous() / 64 - 2 + 0.5 * torch.randn(4, 3, 1, 1)
    return randomize_parameters(find_architecture(name).build_module(CLASS_COUNT, 3, ()), [images]), images


def sample_architectures(number: int, seed: int = 0) -> list[str]:
    """Return batch `number` (from 1) of a seeded sample, with one model per timm family that is not in `ZOO`."""
    return list(itertools.islice(_sample_one_per_family(seed), (number - 1) * DRAW_SIZE, number * DRAW_SIZE))


def _sample_one_per_family(seed: int) -> Iterator[str]:
    rng, zoo_names = random.Random(seed), {name.partition(":")[2] for name in ZOO}
    families = sorted(timm.list_modules())
    for family in rng.sample(families, len(families)):
        members = timm.list_models(module=family, exclude_filters="test_*")
        if zoo_names.isdisjoint(members):
            candidates = rng.sample(members, min(len(members), _TRIES_PER_FAMILY))
            yield from itertools.islice((f"timm:{name}" for name in candidates if _is_within_size_limits(name)), 1)


def _is_within_size_limits(name: str) -> bool:
    if get_input_size(f"timm:{name}") > MAX_INPUT_SIZE:
        return False
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in timm.create_model(name).parameters()) <= MAX_PARAMETERS
