"""The classes and functions that a model file may reference without `--trust-code`."""

import argparse
import importlib
from typing import Any

import torch

# Layers that are cheap and safe to construct, since a model may store one as a factory.
_LAYER_PACKAGES = ("torch.nn.modules", "torchvision.ops", "timm.layers")
_CLASS_PACKAGES = (
    *_LAYER_PACKAGES,
    "torch.nn.utils.prune",
    "torch.nn.utils.spectral_norm",
    "torch.nn.utils.weight_norm",
    "torchvision.models",
    "torchvision.transforms",
    "timm.models",
)
_FUNCTION_MODULES = {"torch": torch, "torch._C._nn": torch._C._nn, "torch.nn.functional": torch.nn.functional}
_FUNCTIONS = {
    *("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus", "sigmoid", "tanh"),
    *("hardsigmoid", "hardswish", "hardtanh", "softmax", "log_softmax", "interpolate", "avg_pool2d", "max_pool2d"),
}
_TIMM_FUNCTION_MODULES = ("timm.layers.activations", "timm.layers.activations_me")


def find_allowed_global(module: str, name: str) -> Any:
    """Return the allowlisted class, activation function or dtype `module.name`, or None."""
    if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
        return vars(torch)[name]
    if (module, name) == ("argparse", "Namespace"):  # plain attributes, such as the `args` of timm's checkpoints
        return argparse.Namespace
    if module in _FUNCTION_MODULES:
        return getattr(_FUNCTION_MODULES[module], name, None) if name in _FUNCTIONS else None
    if not _is_in_packages(module, _CLASS_PACKAGES):
        return None
    try:
        found = vars(importlib.import_module(module)).get(name)
    except ImportError:
        return None
    # Check the defining module: allowlisted modules also import objects that are not layers.
    defining_module = getattr(found, "__module__", None) or ""
    is_allowed = (
        _is_in_packages(defining_module, _CLASS_PACKAGES)
        if isinstance(found, type)
        else defining_module in _TIMM_FUNCTION_MODULES
    )
    return found if is_allowed else None


def can_bind_arguments(function: Any) -> bool:
    """Return whether a file may bind the arguments of the allowlisted `function` with `functools.partial`."""
    return not isinstance(function, type) or _is_in_packages(function.__module__, _LAYER_PACKAGES)


def _is_in_packages(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)
