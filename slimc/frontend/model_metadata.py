"""A loaded model and its metadata: input shapes, preprocessing and class names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from slimc.data.preprocessing import Preprocessing
from slimc.frontend import yolo
from slimc.frontend.input_settings import get_timm_config, is_transformers_model, read_input_settings

_CLASS_NAME_FIELDS = ("class_names", "classes", "class_to_idx", "names", "label_names", "id2label")


@dataclass(frozen=True)
class LoadedModel:
    """Fields that the model does not declare are None. `input_channels` is inferred from the first convolution."""

    module: nn.Module
    input_shapes: tuple[tuple[int, ...], ...] | None = None
    preprocessing: Preprocessing | None = None
    class_names: list[str] | None = None
    input_channels: int | None = None
    notes: list[str] = field(default_factory=list)
    preprocessing_source: str | None = None


def describe_model(module: nn.Module, checkpoint: Mapping[Any, Any] | None = None) -> LoadedModel:
    """Read the metadata of `module` and `checkpoint` without modifying either."""
    module, checkpoint = yolo.unwrap_yolo(module), checkpoint or {}
    config = vars(module.config) if is_transformers_model(module) else get_timm_config(module)
    channels = _infer_input_channels(module, config)
    notes = yolo.check_head(module) if yolo.is_yolo(module) else []
    settings = read_input_settings(module, checkpoint, channels or 3)
    return LoadedModel(
        module,
        input_shapes=None if settings.size is None else ((1, channels or 3, *settings.size),),
        preprocessing=settings.preprocessing,
        class_names=find_class_names(checkpoint) or find_class_names(vars(module)) or find_class_names(config),
        input_channels=channels,
        notes=notes,
        preprocessing_source=settings.source,
    )


def find_class_names(fields: Mapping[Any, Any]) -> list[str] | None:
    """Return the class names in `fields`, stored as a list, a name-to-index dict or an index-to-name dict."""
    for key in _CLASS_NAME_FIELDS:
        names = fields.get(key)
        if isinstance(names, Mapping):
            by_index = dict(
                pair if isinstance(pair[0], int) else pair[::-1] for pair in names.items() if _is_index_name_pair(pair)
            )
            names = [by_index.get(index) for index in range(len(names))]
        if isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names):
            return list(names)
    return None


def _is_index_name_pair(pair: tuple[Any, Any]) -> bool:
    return set(map(type, pair)) == {int, str}


def _infer_input_channels(module: nn.Module, config: Mapping[str, Any]) -> int | None:
    convolutions = {name: layer for name, layer in module.named_modules() if isinstance(layer, nn.Conv2d)}
    first_conv = convolutions.get(str(config.get("first_conv"))) or next(iter(convolutions.values()), None)
    if first_conv is None:
        return None
    # More than 4 channels means that the input is rearranged first, as in a space-to-depth stem.
    declared_channels = getattr(module, "in_chans", None)
    return (
        declared_channels
        if isinstance(declared_channels, int)
        else first_conv.in_channels
        if first_conv.in_channels <= 4
        else None
    )
