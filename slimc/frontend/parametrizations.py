"""Effective weights of a state dict that was saved with pruning masks or other parametrizations attached."""

import re
from collections.abc import Mapping
from itertools import count

import torch
from torch import Tensor, nn

from slimc.errors import InputError

_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def get_plain_key(key: str) -> str:
    """Return the key that the tensor stored under `key` would have without its parametrization."""
    return re.sub(r"(_orig|_v)+$", "", re.sub(r"parametrizations\.(\w+)\.original0?$", r"\1", key))


def fold_parametrizations(module: nn.Module, weights: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """Replace the entries of each parametrization that `module` lacks by the tensor that they compute in eval mode.

    Return the new weights and the keys of the computed tensors.
    """
    remaining, folded = dict(weights), {}
    for key in module.state_dict():
        if key not in weights:
            layer = module.get_submodule(key.rpartition(".")[0])
            try:
                tensor = _pop_effective_tensor(remaining, key, int(isinstance(layer, _TRANSPOSED_CONVOLUTIONS)))
            except (RuntimeError, KeyError, IndexError) as error:
                raise _create_unknown_parametrization_error(key) from error
            if tensor is not None:
                folded[key] = tensor
    return remaining | folded, list(folded)


def _pop_effective_tensor(weights: dict[str, Tensor], key: str, output_axis: int) -> Tensor | None:
    """Remove the entries that define `key` from `weights`, and return its value. Hooks may be nested."""
    if key in weights:
        return weights.pop(key).float()
    if not any(name.startswith(f"{key}_") for name in weights):
        return _pop_parametrized_tensor(weights, key, output_axis)
    if (original := _pop_effective_tensor(weights, f"{key}_orig", output_axis)) is not None:
        if f"{key}_mask" in weights:
            return original * weights.pop(f"{key}_mask")
        return _apply_spectral_norm(original, weights.pop(f"{key}_u"), weights.pop(f"{key}_v"), output_axis)
    magnitude, direction = (_pop_effective_tensor(weights, f"{key}_{suffix}", output_axis) for suffix in "gv")
    return None if magnitude is None or direction is None else _apply_weight_norm(magnitude, direction)


def _pop_parametrized_tensor(weights: dict[str, Tensor], key: str, output_axis: int) -> Tensor | None:
    """Evaluate the chain that `torch.nn.utils.parametrize` stored for `key`. Each step is known by its buffers."""
    layer_name, dot, name = key.rpartition(".")
    prefix = f"{layer_name}{dot}parametrizations.{name}."
    entries = {x.removeprefix(prefix): weights.pop(x).float() for x in list(weights) if x.startswith(prefix)}
    if not entries:
        return None
    has_weight_norm = "original0" in entries
    if has_weight_norm:
        tensor = _apply_weight_norm(entries.pop("original0"), entries.pop("original1"))
    else:
        tensor = entries.pop("original")
    for index in count(int(has_weight_norm)):
        if f"{index}._u" in entries:
            tensor = _apply_spectral_norm(tensor, entries.pop(f"{index}._u"), entries.pop(f"{index}._v"), output_axis)
        elif f"{index}.mask" in entries:
            tensor = tensor * entries.pop(f"{index}.mask")
        elif f"{index}.base" in entries:
            tensor = _apply_orthogonal_map(tensor, entries.pop(f"{index}.base"))
        elif entries or index == 0:
            raise _create_unknown_parametrization_error(key)
        else:
            break
    return tensor


def _apply_weight_norm(magnitude: Tensor, direction: Tensor) -> Tensor:
    axes = [axis for axis, size in enumerate(magnitude.shape) if size == 1] if magnitude.ndim else None
    norm = direction.abs() if axes == [] else torch.linalg.vector_norm(direction, dim=axes, keepdim=True)
    return direction * magnitude / norm


def _apply_spectral_norm(weight: Tensor, left: Tensor, right: Tensor, output_axis: int) -> Tensor:
    return weight / (left.float() @ weight.movedim(output_axis, 0).flatten(1) @ right.float())


def _apply_orthogonal_map(original: Tensor, base: Tensor) -> Tensor:
    """Apply torch's default map: a state dict does not record `orthogonal_map`."""
    holder = nn.Module()
    holder.weight = nn.Parameter(torch.ones_like(original))
    nn.utils.parametrizations.orthogonal(holder)
    holder.load_state_dict({"parametrizations.weight.original": original, "parametrizations.weight.0.base": base})
    return holder.weight.detach()


def _create_unknown_parametrization_error(key: str) -> InputError:
    return InputError(
        f"{key} was saved with a parametrization whose function the file does not record. Give --arch a function that "
        "registers it, or call torch.nn.utils.parametrize.remove_parametrizations before saving."
    )
