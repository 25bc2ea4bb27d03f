"""Selection of the network among a checkpoint's entries."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from slimc.errors import InputError
from slimc.frontend.safe_deserialization import UntrustedObject
from slimc.utils.text import format_truncated_list

MAX_CHECKPOINT_DEPTH = 4
_MODEL_KEY_TOKENS = {"state", "dict", "statedict", "model", "net", "network", "module", "weights", "params", "ema"}
_TRAINING_KEY_TOKENS = {
    "optimizer",
    "optimizers",
    "optimiser",
    "optim",
    "opt",
    "scheduler",
    "scaler",
    "callbacks",
    "rng",
}


@dataclass(frozen=True)
class Network:
    """A module or state dict found under `key`. `prefix` is the rest of `--weights-key`, a key prefix in it."""

    key: str
    content: nn.Module | UntrustedObject | Mapping[str, Tensor]
    prefix: str | None = None

    def get_weights(self) -> Mapping[str, Tensor]:
        if isinstance(self.content, nn.Module):
            return self.content.state_dict()
        return self.content.weights if isinstance(self.content, UntrustedObject) else self.content


def find_network(checkpoint: Any, weights_key: str | None, notes: list[str]) -> Network | None:
    """Return the entry named by `weights_key`; by default the EMA weights if present, else the regular weights."""
    found = {network.key: network for network in _iterate_networks(checkpoint, ())}
    if not found:
        return None
    matching_keys = [key for key in found if key and weights_key and f"{weights_key}.".startswith(f"{key}.")]
    if weights_key and matching_keys:
        key = max(matching_keys, key=len)
        prefix = weights_key[len(key) + 1 :] or None
    else:
        # If `weights_key` is only a key prefix, look it up in the non-EMA weights.
        key, prefix = _select_default_key(list(found), prefer_ema=weights_key is None), weights_key
    other_keys = [other for other in found if other != key]
    if prefix and not any(name.startswith(f"{prefix}.") for name in found[key].get_weights()):
        choices = list(filter(None, found)) or sorted({name.split(".")[0] for name in found[key].get_weights()})
        raise InputError(
            f"The file has no entry or key prefix {weights_key!r}. Set --weights-key to one of: "
            f"{format_truncated_list(choices)}."
        )
    if other_keys and weights_key is None:
        notes.append(format_selection_note(key, other_keys))
    elif key:
        notes.append(f"Used the weights under {key!r}.")
    if key and (ignored := [name for name in checkpoint if not f"{key}.".startswith(f"{name}.")]):
        notes.append(f"Ignored the checkpoint's other entries: {format_truncated_list(ignored)}.")
    return Network(key, found[key].content, prefix)


def is_ema_key(key: str) -> bool:
    return "ema" in _tokenize_key(key)


def format_selection_note(key: str, other_keys: list[str]) -> str:
    kind = "moving-average (EMA) weights" if is_ema_key(key) else "weights"
    return f"Used the {kind} under {key!r}, not those under {format_truncated_list(other_keys)}; --weights-key chooses."


def _select_default_key(keys: list[str], prefer_ema: bool) -> str:
    model_keys = [key for key in keys if key and _tokenize_key(key) <= _MODEL_KEY_TOKENS] or keys
    best = [key for key in model_keys if is_ema_key(key) == prefer_ema] or model_keys
    if len(best) > 1:
        raise InputError(
            f"The file holds several networks: {format_truncated_list(best)}. Choose one with --weights-key."
        )
    return best[0]


def _iterate_networks(value: Any, path: tuple[str, ...]) -> Iterator[Network]:
    key = ".".join(path)
    if isinstance(value, nn.Module):
        if not path or any(True for _ in value.parameters()):  # not a saved loss or transform
            yield Network(key, value)
    elif isinstance(value, UntrustedObject):
        if value.weights or not path:
            yield Network(key, value)
    elif isinstance(value, Mapping) and len(path) < MAX_CHECKPOINT_DEPTH:
        entries = {name: item for name, item in value.items() if isinstance(name, str)}
        tensors = {name: item for name, item in entries.items() if isinstance(item, Tensor)}
        if any(tensor.ndim > 1 for tensor in tensors.values()):
            yield Network(key, tensors)
        for name, item in entries.items():
            if not _tokenize_key(name) & _TRAINING_KEY_TOKENS:
                yield from _iterate_networks(item, (*path, name))


def _tokenize_key(key: str) -> set[str]:
    return set(re.findall(r"[a-z]+", key.lower()))
