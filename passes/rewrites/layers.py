"""Construction of convolution and linear layers from weight tensors."""

from typing import Any

import torch
from torch import Tensor, nn


def get_bias(module: Any) -> Tensor:
    return torch.zeros(len(module.weight)) if module.bias is None else module.bias.detach()


def _set_parameters(module: Any, weight: Tensor, bias: Tensor) -> Any:
    module.weight, module.bias = (
        nn.Parameter(t.detach().clone(memory_format=torch.contiguous_format)) for t in (weight, bias)
    )
    return module


def make_conv(
    weight: Tensor, bias: Tensor, like: nn.Conv2d | None = None, kind: type = nn.Conv2d, **options: Any
) -> Any:
    """Return a convolution with the stride, padding, dilation and groups of `like`, overridden by `options`."""
    options = {key: getattr(like, key) for key in ("stride", "padding", "dilation", "groups") if like} | options
    inputs = weight.shape[1] * options.get("groups", 1)
    return _set_parameters(kind(inputs, len(weight), tuple(weight.shape[2:]), device="meta", **options), weight, bias)


def make_linear(weight: Tensor, bias: Tensor, kind: type = nn.Linear) -> Any:
    return _set_parameters(kind(weight.shape[1], len(weight), device="meta"), weight, bias)


def rebuild_layer(module: Any, weight: Tensor, bias: Tensor, kind: type | None = None) -> Any:
    """Return a convolution or linear layer configured like `module`, with copies of `weight` and `bias`."""
    if isinstance(module, nn.Linear):
        return make_linear(weight, bias, kind or nn.Linear)
    return make_conv(weight, bias, module, kind or nn.Conv2d)


def make_per_channel_conv(gain: Tensor, shift: Tensor) -> nn.Conv2d:
    return make_conv(gain.view(-1, 1, 1, 1), shift, groups=len(gain))
