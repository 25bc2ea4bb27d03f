"""Construction of an architecture that matches a state dict, and strict loading of that state dict."""

import re
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from slimc.errors import InputError
from slimc.frontend.architectures import Architecture
from slimc.frontend.checkpoints import format_selection_note, is_ema_key
from slimc.frontend.parametrizations import fold_parametrizations, get_plain_key
from slimc.frontend.safe_deserialization import WRAPPERS
from slimc.utils.text import format_truncated_list

type Weights = Mapping[str, Tensor]

# An uncommon class count, so that shape mismatches reveal which axes scale with the class count.
_PROBE_CLASS_COUNT = 13
_COUNTER_SUFFIXES = ("num_batches_tracked", "total_ops", "total_params", "n_averaged")


def build_with_weights(architecture: Architecture, weights: Weights, prefix: str | None, notes: list[str]) -> nn.Module:
    weights = _strip_compile_prefixes(weights)
    module = unwrap_module(architecture.build_module(_PROBE_CLASS_COUNT, 3, weights))
    plain_weights = {get_plain_key(key): tensor for key, tensor in weights.items()}
    prefix = _find_prefix(module.state_dict(), weights | plain_weights, prefix, notes)
    selected_weights = {key.removeprefix(prefix): tensor for key, tensor in weights.items() if key.startswith(prefix)}
    selected_weights, folded_keys = fold_parametrizations(module, selected_weights)
    _check_keys(module, selected_weights)

    sizes = _infer_class_and_channel_counts(module.state_dict(), selected_weights)
    if sizes != (_PROBE_CLASS_COUNT, 3):
        module = unwrap_module(architecture.build_module(*sizes, weights))
        _check_keys(module, selected_weights)
    _resize_first_and_last_layers(module, selected_weights, notes)

    state = module.state_dict()  # includes the version metadata that some layers require
    if mismatches := [
        f"{key} is {tuple(selected_weights[key].shape)}, not {tuple(state[key].shape)}"
        for key in _find_shape_mismatches(state, selected_weights)
    ]:
        raise InputError(
            f"The weight shapes do not match the architecture: {format_truncated_list(mismatches, 4)}. "
            "Pass the --arch that they were trained with."
        )
    ignored = [key for key in weights if not key.startswith(prefix)]
    ignored += [prefix + key for key in selected_weights if key not in state]
    state.update((key, selected_weights[key]) for key in state.keys() & selected_weights.keys())
    for key, tied_key in _find_tied_keys(module, selected_weights).items():
        state[key] = selected_weights[tied_key]
    module.float().load_state_dict(state)
    if prefix:
        notes.append(f"Removed the prefix {prefix!r} from the weights' keys.")
    if folded_keys:
        notes.append(f"Computed the effective weights of the parametrized {format_truncated_list(folded_keys)}.")
    if ignored:
        notes.append(
            f"Ignored {len(ignored)} tensor(s) that are not part of the network: {format_truncated_list(ignored)}."
        )
    return module


def unwrap_module(module: nn.Module) -> nn.Module:
    """Return the network inside DataParallel, torch.compile and EMA wrappers."""
    child = module._modules.get(WRAPPERS.get(type(module).__name__, ""))
    return module if child is None else unwrap_module(child)


def _strip_compile_prefixes(weights: Weights) -> dict[str, Tensor]:
    """Remove the `_orig_mod.` key segments added by torch.compile, which can wrap any submodule."""
    return {re.sub(r"(^|(?<=\.))_orig_mod\.", "", key): tensor for key, tensor in weights.items()}


def _find_prefix(state: Weights, weights: Weights, required_prefix: str | None, notes: list[str]) -> str:
    """Return the key prefix of `weights` that matches the most keys of `state`."""
    start = f"{required_prefix}." if required_prefix else ""
    counts = Counter(
        key[:index]
        for key in weights
        if key.startswith(start)
        for index in [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        if index >= len(start) and key[index:] in state
    )
    best = [prefix for prefix, count in counts.items() if count == max(counts.values())] or [start]
    if len(best) == 1:
        return best[0]
    names = {prefix: prefix.rstrip(".") for prefix in best}
    ema_prefixes = [prefix for prefix in best if is_ema_key(prefix)]
    if len(best) == 2 and len(ema_prefixes) == 1:
        notes.append(format_selection_note(names.pop(ema_prefixes[0]), list(names.values())))
        return ema_prefixes[0]
    if "" in best or max(counts.values()) < len([key for key in state if not key.endswith(_COUNTER_SUFFIXES)]):
        return min(best, key=len)  # if incomplete, `_check_keys` reports the missing keys
    raise InputError(
        f"The weights match the architecture under the prefixes {format_truncated_list(list(names.values()))}. Choose "
        "one with --weights-key."
    )


def _check_keys(module: nn.Module, weights: Weights) -> None:
    state = module.state_dict()
    provided = weights.keys() | _find_tied_keys(module, weights).keys()
    missing = [key for key in state if key not in provided and not key.endswith(_COUNTER_SUFFIXES)]
    known = state.keys() | dict(module.named_buffers()).keys()  # some buffers are computed rather than loaded
    unexpected = [key for key in weights if key not in known and not key.endswith(_COUNTER_SUFFIXES)]
    if missing:
        unexpected_hint = f" They have {format_truncated_list(unexpected, 4)} instead." if unexpected else ""
        raise InputError(
            f"The weights lack {len(missing)} of the architecture's {len(state)} tensors: "
            f"{format_truncated_list(missing)}."
            f"{unexpected_hint} Pass the --arch that they were trained with."
        )
    # ResNet-34 has every key of ResNet-18, so unexpected keys inside the network's layers are an error.
    children = dict(module.named_children())
    if nested_keys := [key for key in unexpected if (child := key.split(".")[0]) in children or child.isdigit()]:
        raise InputError(
            f"The weights have {len(nested_keys)} unexpected key(s): {format_truncated_list(nested_keys)}. "
            "Pass the --arch that they were trained with."
        )


def _find_tied_keys(module: nn.Module, weights: Weights) -> dict[str, str]:
    """Map each missing key to a provided key of the same parameter. safetensors stores a tied tensor once."""
    state = module.state_dict(keep_vars=True)
    provided = {id(tensor): key for key, tensor in state.items() if key in weights}
    return {key: provided[id(tensor)] for key, tensor in state.items() if key not in weights and id(tensor) in provided}


def _find_shape_mismatches(state: Weights, weights: Weights) -> list[str]:
    sized = [key for key in state if not nn.parameter.is_lazy(state[key]) and not key.endswith(_COUNTER_SUFFIXES)]
    return [key for key in sized if key in weights and weights[key].shape != state[key].shape]


def _differs_only_on_axis(axis: int, built: Tensor, provided: Tensor) -> bool:
    size_pairs = enumerate(zip(built.shape, provided.shape, strict=False))
    return built.ndim == provided.ndim and [
        index for index, (built_size, provided_size) in size_pairs if built_size != provided_size
    ] == [axis]


def _infer_class_and_channel_counts(probe: Weights, weights: Weights) -> tuple[int, int]:
    """Return the (class count, input channel count) of `weights`."""
    class_count, channel_count = _PROBE_CLASS_COUNT, 3
    for key in _find_shape_mismatches(probe, weights):
        built, provided = probe[key], weights[key]
        if _differs_only_on_axis(0, built, provided) and len(built) % _PROBE_CLASS_COUNT == 0:
            class_count = max(
                1, len(provided) * _PROBE_CLASS_COUNT // len(built)
            )  # detectors: one row per anchor and class
        elif _differs_only_on_axis(1, built, provided) and built.ndim > 2 and built.shape[1] == 3:
            channel_count = provided.shape[1]
        elif _differs_only_on_axis(1, built, provided) and built.shape[1] == _PROBE_CLASS_COUNT:
            class_count = provided.shape[1]
    return class_count, channel_count


def _resize_first_and_last_layers(module: nn.Module, weights: Weights, notes: list[str]) -> None:
    """Resize the first layer's inputs and the last layer's outputs, for a builder without count parameters."""
    layers = [(name, layer) for name, layer in module.named_modules() if type(layer) in (nn.Conv2d, nn.Linear)]
    for (name, layer), axis in zip(layers[:1] + layers[-1:], (1, 0), strict=False):
        provided = weights.get(f"{name}.weight".lstrip("."))
        assert isinstance(layer, nn.Conv2d | nn.Linear)
        if (
            provided is None
            or getattr(layer, "groups", 1) != 1
            or not _differs_only_on_axis(axis, layer.weight, provided)
        ):
            continue
        side, unit = ("out", "in")[axis], "features" if isinstance(layer, nn.Linear) else "channels"
        setattr(layer, f"{side}_{unit}", provided.shape[axis])
        layer.weight = nn.Parameter(torch.empty(provided.shape))
        if layer.bias is not None:
            layer.bias = nn.Parameter(torch.empty(len(provided)))
        notes.append(f"Resized {name} to the {provided.shape[axis]} {side}put(s) that its weights have.")
