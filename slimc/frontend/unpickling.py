"""Unpickling of `torch.save` files, as stubs that run no code or, with `--trust-code`, in full."""

import pickle
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import torch

from slimc.errors import InputError
from slimc.frontend.file_format import create_corrupt_file_error, summarize_exception


class PickleStub:
    """A record of a pickled object: its constructor, arguments, state and items.

    Each global that the file references becomes an empty subclass, so unpickling imports and calls nothing.
    """

    module: ClassVar[str] = ""
    name: ClassVar[str] = "a computed function"
    dtype: ClassVar[torch.dtype] = torch.uint8  # torch.load reads this from the stub of UntypedStorage

    args: tuple[Any, ...]
    state: Any
    pairs: list[tuple[Any, Any]]
    elements: list[Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> PickleStub:
        self = super().__new__(cls)
        self.args, self.state, self.pairs, self.elements = args, None, [], []
        return self

    @classmethod
    def get_full_name(cls) -> str:
        return f"{cls.module}.{cls.name}".lstrip(".")

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def __call__(self, *args: Any) -> PickleStub:
        return PickleStub(*args)

    def append(self, element: Any) -> None:
        self.elements.append(element)


class _StubUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[PickleStub]:
        module = "builtins" if module == "__builtin__" else module
        return type("Named", (PickleStub,), {"module": module, "name": name})


def read_as_stubs(path: Path) -> Any:
    """Return the content of `path` as primitive values, storages and `PickleStub` objects."""
    try:
        return _load_with_unpickler(path, _StubUnpickler)
    except Exception as error:  # a corrupt pickle can raise any exception
        raise create_corrupt_file_error(path, error) from None


def read_trusted_pickle(path: Path, find_user_class: Callable[[str, str], Any]) -> Any:
    """Unpickle `path` without restrictions, which can run arbitrary code."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            try:
                return find_user_class(module, name) or super().find_class(module, name)
            except ImportError, AttributeError:
                raise InputError(
                    f"{path} needs {module}.{name}, which cannot be imported. Name the file that defines it, "
                    f"as in --arch net.py:{name}, or install its package."
                ) from None

    try:
        return _load_with_unpickler(path, Unpickler)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Unpickling {path} failed ({summarize_exception(error)}). Use the library versions that saved it, "
            "or save its state dict and give --arch."
        ) from error


def _load_with_unpickler(path: Path, unpickler: type[pickle.Unpickler]) -> Any:
    pickle_module = ModuleType("unpickling")
    vars(pickle_module).update(Unpickler=unpickler, load=lambda file, **options: unpickler(file, **options).load())
    # Pass a file object: given a path, torch.load selects the format by extension.
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        return torch.load(file, map_location="cpu", pickle_module=pickle_module, weights_only=False, mmap=False)
