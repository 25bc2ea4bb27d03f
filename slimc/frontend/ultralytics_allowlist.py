"""The Ultralytics classes that a model file may reference without `--trust-code`."""

import importlib
import os
from importlib.util import find_spec
from unittest.mock import patch

from torch import nn

_LAYER_PACKAGES = ("ultralytics.nn.modules", "ultralytics.nn.tasks")
# Fusing a layer's BatchNorm replaces its `forward` with one of these methods of its own.
FUSED_FORWARDS = ("forward_fuse", "forward_split")


def find_ultralytics_layer(module: str, name: str) -> type[nn.Module] | None:
    if not module.startswith(_LAYER_PACKAGES) or is_ultralytics_missing(module):
        return None
    try:
        # Otherwise the import probes the network for analytics and limits child processes to one thread.
        with patch.dict(os.environ, YOLO_OFFLINE="true"):
            found = vars(importlib.import_module(module)).get(name)
    except ImportError:
        return None
    is_layer = isinstance(found, type) and issubclass(found, nn.Module) and found.__module__.startswith(_LAYER_PACKAGES)
    return found if is_layer else None


def is_ultralytics_missing(name: str) -> bool:
    """Return whether `name` belongs to the ultralytics package and that package is not installed."""
    return name.startswith("ultralytics.") and find_spec("ultralytics") is None
