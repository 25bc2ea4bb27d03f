"""Construction of tensors and allowlisted layers from pickle stubs.

Objects are allocated and their attributes set. No constructor or other callable chosen by the file is run.
"""

import functools
import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slimc.frontend.file_format import MAX_MODEL_BYTES
from slimc.frontend.pickle_allowlist import can_bind_arguments, find_allowed_global
from slimc.frontend.ultralytics_allowlist import FUSED_FORWARDS, find_ultralytics_layer
from slimc.frontend.unpickling import PickleStub

logger = logging.getLogger(__name__)

# Wrapper class name -> the attribute that holds the wrapped network.
WRAPPERS = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "AveragedModel": "module",
    "ModelEmaV2": "module",
    "ModelEmaV3": "module",
    "OptimizedModule": "_orig_mod",
}
_DICT_CLASSES = ("collections.OrderedDict", "collections.defaultdict")


class UntrustedCodeError(Exception):
    """Loading requires `--trust-code`. The message names the code that is required."""


@dataclass(frozen=True)
class UntrustedObject:
    """An object that cannot be built without `required_code`. For a module, `weights` is its state dict."""

    required_code: str
    weights: dict[str, Tensor]


def deserialize_safely(stub: Any, find_user_class: Callable[[str, str], Any]) -> Any:
    """Build the object tree of `stub`, with an `UntrustedObject` for each dict entry that requires code."""
    memo: dict[int, Any] = {}

    def build_entry(value: Any) -> Any:
        if id(value) not in memo:
            if (pairs := _get_dict_items(value)) is not None:
                entries: dict[str | int, Any] = {}
                memo[id(value)] = entries
                entries.update((key, build_entry(item)) for key, item in pairs if isinstance(key, str | int))
            else:
                try:
                    memo[id(value)] = _ObjectBuilder(find_user_class).build_object(value)
                except UntrustedCodeError as error:
                    memo[id(value)] = UntrustedObject(
                        str(error), _extract_weights(value, _ObjectBuilder(find_user_class), set())
                    )
        return memo[id(value)]

    return build_entry(stub)


def _get_dict_items(value: Any) -> list[tuple[Any, Any]] | None:
    """Return the items of a dict or a dict stub, or None for any other value."""
    if isinstance(value, dict):
        return list(value.items())
    if not isinstance(value, PickleStub) or not (value.pairs or value.get_full_name() in _DICT_CLASSES):
        return None
    listed = value.args[0] if value.args and isinstance(value.args[0], list) else []  # Python 2 layout
    return [*map(tuple, listed), *value.pairs]


def _get_module_attributes(value: Any) -> dict[str, Any]:
    """Return a module stub's `__dict__`, which a GraphModule pickles as an argument; otherwise an empty dict."""
    candidates = (value.state, *value.args) if isinstance(value, PickleStub) else ()
    return next((candidate for candidate in candidates if isinstance(candidate, dict) and "_modules" in candidate), {})


def _extract_weights(value: Any, builder: _ObjectBuilder, seen: set[int]) -> dict[str, Tensor]:
    if id(value) in seen:  # a layer that is used twice is tied in the architecture as well
        return {}
    seen.add(id(value))
    attributes = _get_module_attributes(value)
    weights = {}
    for name, tensor in (_get_dict_items(attributes.get("_parameters")) or []) + (
        _get_dict_items(attributes.get("_buffers")) or []
    ):
        try:
            if tensor is not None:
                weights[name] = builder.build_object(tensor)
        except UntrustedCodeError as error:
            logger.debug("Skipped tensor %r, which requires %s", name, error)
            continue  # reported as missing if the architecture has it
    for child, module in _get_dict_items(attributes.get("_modules")) or []:
        weights |= {f"{child}.{name}": tensor for name, tensor in _extract_weights(module, builder, seen).items()}
    return weights


class _ObjectBuilder:
    def __init__(self, find_user_class: Callable[[str, str], Any]) -> None:
        self._find_user_class = find_user_class
        self._built: dict[int, Any] = {}

    def build_object(self, value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, PickleStub):
            return self._resolve_global(value)
        if not isinstance(value, PickleStub | dict | list | tuple | set | frozenset):
            if isinstance(value, str | bytes | bytearray | int | float | None):
                return value
            raise UntrustedCodeError(f"a bare {type(value).__name__}")
        if id(value) not in self._built:
            self._built[id(value)] = self._build_uncached(value)
        return self._built[id(value)]

    def _resolve_global(self, stub_class: type[PickleStub]) -> Any:
        if (allowed := find_allowed_global(stub_class.module, stub_class.name)) is not None:
            return allowed
        user_class = self._find_user_class(stub_class.module, stub_class.name)
        if not (isinstance(user_class, type) and issubclass(user_class, nn.Module)):  # --arch allows only modules
            raise UntrustedCodeError(stub_class.get_full_name())
        return user_class

    def _build_uncached(self, value: Any) -> Any:
        if isinstance(value, dict) or (isinstance(value, PickleStub) and value.get_full_name() in _DICT_CLASSES):
            entries: dict[Any, Any] = {} if isinstance(value, dict) else OrderedDict()
            self._built[id(value)] = entries  # memoized before it is filled, to resolve reference cycles
            entries.update(
                (self.build_object(key), self.build_object(item)) for key, item in _get_dict_items(value) or ()
            )
            return entries
        if not isinstance(value, PickleStub):
            return type(value)(map(self.build_object, value))
        if rule := _RULES.get(value.get_full_name().replace("numpy.core", "numpy._core")):
            return rule(self, value)
        children = dict(_get_dict_items(_get_module_attributes(value).get("_modules")) or ())
        if value.module.startswith(("torch.", "timm.")) and WRAPPERS.get(value.name) in children:
            return self.build_object(children[WRAPPERS[value.name]])
        # Allowed only as instances: calling an Ultralytics model class evaluates its configuration as code.
        if (layer := find_ultralytics_layer(value.module, value.name)) is not None:
            return self._build_ultralytics_layer(layer, value)
        return self._build_instance(self._resolve_global(type(value)), value)

    def _build_ultralytics_layer(self, cls: type[nn.Module], value: PickleStub) -> nn.Module:
        state, method = _get_module_attributes(value), None
        state.pop("criterion", None)  # Ultralytics training stores the loss on the model
        if isinstance(forward := state.get("forward"), PickleStub) and forward.get_full_name() == "builtins.getattr":
            method = next((name for name in FUSED_FORWARDS if forward.args == (value, name)), None)
        if method is None:
            return self._build_instance(cls, value)
        stub = type(value)(*value.args)
        stub.state = {name: item for name, item in state.items() if name != "forward"}
        instance = self._build_instance(cls, stub)
        instance.forward = getattr(instance, method)
        return instance

    def _build_instance(self, cls: Any, value: PickleStub) -> Any:
        if isinstance(cls, type) and issubclass(cls, Enum):
            return cls(*self.build_object(value.args)[:1])
        if isinstance(cls, type) and issubclass(cls, tuple):
            return tuple.__new__(cls, self.build_object(value.args))
        if not isinstance(cls, type) or value.args or value.pairs or value.elements:
            raise UntrustedCodeError(f"a call to {value.get_full_name()}")
        instance: object = object.__new__(cls)
        self._built[id(value)] = instance
        state = self.build_object(value.state) or {}
        if not isinstance(state, dict):
            raise UntrustedCodeError(f"{value.get_full_name()}.__setstate__")
        for name in state:
            is_label = name == "type" and isinstance(state[name], str)  # as Ultralytics names its layers
            inherited = None if is_label else getattr(cls, name, None)
            if name.startswith("__") or (callable(inherited) and not isinstance(inherited, type)):
                raise UntrustedCodeError(f"a replacement for {value.get_full_name()}.{name}")
        if isinstance(instance, nn.Module):
            instance.__setstate__(state)  # sets defaults for attributes missing from older versions
        else:
            vars(instance).update(state)
        return instance


def _build_tensor(builder: _ObjectBuilder, value: PickleStub) -> Tensor:
    storage, offset, size, stride = value.args[:4]
    dtype = builder.build_object(value.args[6]) if value.name.endswith("v3") else storage.dtype
    tensor = torch.empty(0, dtype=dtype).set_(storage._untyped_storage).as_strided(size, stride, offset)
    if tensor.numel() * tensor.element_size() > MAX_MODEL_BYTES:
        raise ValueError(f"a tensor of shape {size}")
    return tensor


def _build_parameter(builder: _ObjectBuilder, value: PickleStub) -> nn.Parameter:
    return nn.Parameter(builder.build_object(value.args[0]), requires_grad=value.args[1])


def _build_tensor_with_attributes(builder: _ObjectBuilder, value: PickleStub) -> Tensor:
    rebuild, cls, args, _ = value.args
    if cls.get_full_name() != "torch.Tensor" or _RULES.get(rebuild.get_full_name()) is not _build_tensor:
        raise UntrustedCodeError(cls.get_full_name())
    return _build_tensor(builder, rebuild(*args))


def _build_partial(builder: _ObjectBuilder, value: PickleStub) -> functools.partial[Any]:
    function, args, keywords = map(builder.build_object, value.state[:3])
    if not can_bind_arguments(function):
        raise UntrustedCodeError(f"functools.partial({function.__name__})")
    return functools.partial(function, *args, **(keywords or {}))


def _resolve_getattr(builder: _ObjectBuilder, value: PickleStub) -> Any:
    """Resolve a pickled `getattr`, which encodes `torch.relu` and, in some Python versions, enum members."""
    owner, name = value.args
    if isinstance(owner, type) and issubclass(owner, PickleStub):
        if owner.name == "_VariableFunctionsClass":
            found = find_allowed_global("torch", name)
        else:
            found = getattr(builder.build_object(owner), "__members__", {}).get(name)
        if found is not None:
            return found
    raise UntrustedCodeError(f"the method or attribute {name!r}")


def _decode_numpy_buffer(dtype_stub: PickleStub, content: Any) -> np.ndarray:
    dtype = np.dtype(str(dtype_stub.args[0])).newbyteorder(dtype_stub.state[1])
    if dtype.kind not in "biufU" or not isinstance(content, bytes):
        raise UntrustedCodeError("a numpy array of objects")
    return np.frombuffer(content, dtype).copy()


def _build_numpy_array(builder: _ObjectBuilder, value: PickleStub) -> np.ndarray:
    _, shape, dtype, fortran_order, content = value.state
    return _decode_numpy_buffer(dtype, builder.build_object(content)).reshape(
        shape, order="F" if fortran_order else "C"
    )


_RULES: dict[str, Callable[[_ObjectBuilder, PickleStub], Any]] = {
    "torch._utils._rebuild_tensor": _build_tensor,
    "torch._utils._rebuild_tensor_v2": _build_tensor,
    "torch._utils._rebuild_tensor_v3": _build_tensor,
    "torch._utils._rebuild_parameter": _build_parameter,
    "torch._utils._rebuild_parameter_with_state": _build_parameter,
    "torch._tensor._rebuild_from_type_v2": _build_tensor_with_attributes,
    "torch._dynamo.eval_frame.OptimizedModule": lambda builder, value: builder.build_object(value.args[0]),
    "torch.Size": lambda builder, value: torch.Size(*builder.build_object(value.args)),
    "torch.device": lambda builder, value: torch.device("cpu"),
    "ultralytics.utils.IterableSimpleNamespace": lambda builder, value: builder.build_object(value.state),
    "builtins.set": lambda builder, value: set(*builder.build_object(value.args)),
    "builtins.frozenset": lambda builder, value: frozenset(*builder.build_object(value.args)),
    "builtins.slice": lambda builder, value: slice(*builder.build_object(value.args)),
    "builtins.getattr": _resolve_getattr,
    "functools.partial": _build_partial,
    "_codecs.encode": lambda builder, value: str(value.args[0]).encode("latin-1"),  # bytes, in protocol 2
    "numpy._core.multiarray.scalar": lambda builder, value: _decode_numpy_buffer(
        value.args[0], builder.build_object(value.args[1])
    )[0],
    "numpy._core.multiarray._reconstruct": _build_numpy_array,
}
