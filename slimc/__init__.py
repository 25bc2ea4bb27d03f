"""slimc: a compression compiler from PyTorch models to measured int8 ONNX files."""

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slimc.errors import CompilerError, InputError, PassOrderError

if TYPE_CHECKING:
    from slimc.api import Result, compile, load
    from slimc.data.preprocessing import Preprocessing
    from slimc.plan import Plan

# In a checkout, `passes/` and `targets/` are beside this package; a wheel has them inside it.
if not (Path(__path__[0]) / "passes").is_dir():
    __path__.append(str(Path(__path__[0]).parent))

# onnxruntime reads this once, when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["CompilerError", "InputError", "PassOrderError", "Plan", "Preprocessing", "Result", "compile", "load"]

# Public name -> defining module. Imported lazily: torch takes seconds to import, and `slimc bench` does not need it.
_LAZY_EXPORTS = {"compile": "api", "Plan": "plan", "Result": "api", "load": "api", "Preprocessing": "data"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'slimc' has no attribute '{name}'")
    return getattr(importlib.import_module(f"slimc.{_LAZY_EXPORTS[name]}"), name)
