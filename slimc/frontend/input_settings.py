"""The input size and preprocessing that a model or its checkpoint states, for each library that records them."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image
from torch import nn

from slimc.data.preprocessing import OPENCV_LINEAR, Preprocessing
from slimc.frontend import yolo
from slimc.utils.log_suppression import suppress_logs

_UNIT_RANGE = Preprocessing(mean=(0.0,), std=(1.0,))
_TIMM_ARGUMENTS = ("input_size", "img_size", "mean", "std", "interpolation", "crop_pct", "crop_mode")


@dataclass(frozen=True)
class InputSettings:
    size: tuple[int, int] | None = None  # height and width
    preprocessing: Preprocessing | None = None
    source: str | None = None  # of `preprocessing`


def read_input_settings(module: nn.Module, checkpoint: Mapping[Any, Any], channels: int) -> InputSettings:
    if yolo.is_yolo(module):
        preprocessing = replace(_UNIT_RANGE, resize="letterbox", interpolation=OPENCV_LINEAR)
        return InputSettings(yolo.get_training_size(module, checkpoint), preprocessing, "from Ultralytics' predictor")
    if yolo.is_yolo_classifier(module):
        return _read_ultralytics_classifier(module, checkpoint)
    if hasattr(transform := getattr(module, "transform", None), "image_mean"):  # normalizes internally
        size = _parse_size((getattr(transform, "fixed_size", None) or ())[::-1])
        return InputSettings(size, replace(_UNIT_RANGE, resize="stretch"), "from the torchvision detector")
    if is_transformers_model(module):
        settings = _read_image_processor(module.config)
    else:
        settings = _read_timm_settings(get_timm_config(module), checkpoint, channels)
    # A transformer built for another size keeps its pretrained config, so layer attributes take precedence.
    layer_size = _parse_size(getattr(getattr(module, "patch_embed", None), "img_size", None))
    return replace(settings, size=layer_size or _parse_size(getattr(module, "image_size", None)) or settings.size)


def get_timm_config(module: nn.Module) -> Mapping[str, Any]:
    config = getattr(module, "pretrained_cfg", None) or getattr(module, "default_cfg", None)
    return config if isinstance(config, Mapping) else {}


def is_transformers_model(module: nn.Module) -> bool:
    return "transformers" in sys.modules and any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__)


def adapt_to_channels(values: Any, channels: int) -> tuple[float, ...]:
    """Return per-channel `values`, or their average if the model has another number of `channels`."""
    values = (values,) if isinstance(values, int | float) else tuple(values)
    return values if len(values) in (1, channels) else (round(sum(values) / len(values), 3),)


def _parse_size(size: Any) -> tuple[int, int] | None:
    size = (size, size) if isinstance(size, int) else size
    is_size = isinstance(size, tuple | list) and len(size) == 2 and all(isinstance(side, int) for side in size)
    return (size[0], size[1]) if is_size else None


def _get_fields(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else getattr(value, "__dict__", {})


def _read_timm_settings(config: Mapping[str, Any], checkpoint: Mapping[Any, Any], channels: int) -> InputSettings:
    """Apply the training arguments in `checkpoint` to `config`, with the precedence of timm's `resolve_data_config`."""
    arguments = _get_fields(checkpoint.get("args"))
    overrides = {name: arguments[name] for name in _TIMM_ARGUMENTS if arguments.get(name)}
    name = ".".join(filter(None, (config.get("architecture"), config.get("tag"))))
    source = f"from timm's configuration of {name}" if name else "from the model's configuration"
    if config and overrides:
        source = f"from the checkpoint's args, then {source.removeprefix('from ')}"
    elif overrides:
        source = "from the checkpoint's args"
    settings = {**config, **overrides}
    sizes = overrides.get("input_size"), overrides.get("img_size"), config.get("input_size")
    size = next(filter(None, (_parse_size(x[-2:] if isinstance(x, tuple | list) else x) for x in sizes)), None)
    if not all(isinstance(settings.get(key), tuple | list | float) for key in ("mean", "std")):
        return InputSettings(size)
    interpolation = settings.get("interpolation") or "bilinear"
    preprocessing = Preprocessing(
        mean=adapt_to_channels(settings["mean"], channels),
        std=adapt_to_channels(settings["std"], channels),
        crop_fraction=min(settings.get("crop_pct") or 1.0, 1.0),
        resize="stretch" if settings.get("crop_mode") == "squash" else "crop",
        interpolation="bilinear" if interpolation == "random" else interpolation,
    )
    return InputSettings(size, preprocessing, source)


def _read_ultralytics_classifier(module: nn.Module, checkpoint: Mapping[Any, Any]) -> InputSettings:
    """Read the validation transforms that training attaches, else use the defaults of `classify_transforms`."""
    size = yolo.get_training_size(module, checkpoint)
    steps = getattr(getattr(module, "transforms", None), "transforms", None)
    fields = {type(step).__name__: _get_fields(step) for step in steps} if isinstance(steps, list) else {}
    size = _parse_size(fields.get("CenterCrop", {}).get("size")) or size
    preprocessing = replace(_UNIT_RANGE, resize="crop" if size[0] == size[1] else "stretch")
    if normalize := fields.get("Normalize"):
        mean, std = (tuple(round(float(x), 6) for x in normalize[key]) for key in ("mean", "std"))
        preprocessing = replace(preprocessing, mean=mean, std=std)
    if resize := fields.get("Resize"):
        preprocessing = replace(
            preprocessing,
            crop_fraction=min(size[0] / (_parse_size(resize["size"]) or size)[0], 1.0),
            interpolation=getattr(resize["interpolation"], "value", "bilinear"),
        )
    return InputSettings(size, preprocessing, "from Ultralytics' classification transforms")


def _read_image_processor(config: Any) -> InputSettings:
    """Read the image processor that was saved with a transformers model, else the default one of its type."""
    from transformers import AutoImageProcessor
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING

    model_size = _parse_size(getattr(config, "image_size", None))
    processor, source = None, f"from the image processor of {config.name_or_path.replace(chr(92), '/').split('/')[-1]}"
    with suppress_logs():
        if config.name_or_path:
            with suppress(OSError, ValueError, ImportError):
                processor = AutoImageProcessor.from_pretrained(config.name_or_path, trust_remote_code=False)
        if processor is None:
            classes: Any = IMAGE_PROCESSOR_MAPPING.get(type(config), None) or {}
            if (processor_class := next(filter(None, classes.values()), None)) is None:
                return InputSettings(model_size)
            processor, source = processor_class(), f"transformers' default for {config.model_type}, assumed"
            is_saved = False
        else:
            is_saved = True
    fields = processor.to_dict()
    resize, crop = fields.get("size") or {}, (fields.get("do_center_crop") and fields.get("crop_size")) or {}
    resized_side = resize.get("shortest_edge") or resize.get("height")
    size = _parse_size([(crop or resize).get(side) for side in ("height", "width")])
    crop_fraction = crop["height"] / resized_side if crop and resized_side else 1.0
    is_cropped = bool(crop)
    if fields.get("crop_pct") and "shortest_edge" in resize:  # ConvNeXt's processor crops only below 384 pixels
        size, is_cropped = _parse_size(resized_side), resize["shortest_edge"] < 384
        crop_fraction = fields["crop_pct"] if is_cropped else 1.0
    channels, normalizes = getattr(config, "num_channels", 3), fields.get("do_normalize")
    preprocessing = Preprocessing(
        mean=adapt_to_channels(fields["image_mean"] if normalizes else 0, channels),
        std=adapt_to_channels(fields["image_std"] if normalizes else 1, channels),
        scale=fields["rescale_factor"] if fields.get("do_rescale") else 1,
        channel_order="bgr" if fields.get("do_flip_channel_order") else "rgb",
        crop_fraction=min(crop_fraction, 1.0),
        resize="crop" if is_cropped else "stretch",
        interpolation=Image.Resampling(fields.get("resample", Image.Resampling.BILINEAR)).name,
    )
    return InputSettings((size or model_size) if is_saved else (model_size or size), preprocessing, source)
