"""Fallback for a PyTorch operator without a table entry. It locks all channels of its inputs."""

import importlib
import json
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from slimc.errors import InputError
from slimc.ir.channel_propagation import Axes, ChannelPropagator
from slimc.ir.nodes import get_kwarg, get_operands, get_shape
from slimc.ir.ops.registry import register_operator


def _lock_all_axes(propagator: ChannelPropagator, node: Node) -> Axes:
    for operand in get_operands(node):
        propagator.lock_other_axes(node, operand, reason=f"slimc has no channel rule for {get_kwarg(node, 'op')}")
    return [None] * len(get_shape(node))


@register_operator(_lock_all_axes, lambda b, node: b.emit_exported(node))
def call(*tensors: Tensor, op: str, arguments: str, result: int | None = None) -> Tensor:
    """Call `torch.ops.<op>`. `arguments` is JSON, with these objects for what JSON cannot hold:

    `{"$tensor": i}`; `{"$batch": k}`, k times the last tensor's batch size; `{"$torch": "int64"}`; `{"$device": 0}`;
    `{"$sample": i, "scalar": false}`, one sample's part of axis 0, with which the operator runs once for each sample.

    The operator gets contiguous tensors and gradients and runs without autocast, as at capture, because many
    operators support neither channels-last inputs nor mixed dtypes.
    """
    if op.startswith("torchvision."):
        importlib.import_module("torchvision")  # registers its operators
    overload = attrgetter(op)(torch.ops)
    if not isinstance(overload, torch._ops.OpOverload):  # `op` comes from a file and could be `load_library`
        raise InputError(f"{op} is not a PyTorch operator. Compile the model again.")
    device_type = tensors[0].device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        autocast_dtype = torch.get_autocast_dtype(device_type)
        with torch.autocast(device_type, enabled=False):
            restored = (x.float() if x.dtype == autocast_dtype else x for x in tensors)
            return call(*restored, op=op, arguments=arguments, result=result)

    def call_overload(sample_index: int) -> Tensor:
        decode_object = partial(_decode_object, tensors, sample_index)
        positional, keywords = json.loads(arguments, object_hook=decode_object)
        value = overload(*positional, **keywords)
        output: Tensor = value if result is None else value[result]
        if output.grad_fn is not None:
            output.register_hook(lambda gradient: None if gradient is None else gradient.contiguous())
        return output

    if "$sample" not in arguments:
        return call_overload(0)
    return torch.cat([torch.atleast_1d(call_overload(index)) for index in range(len(tensors[-1]))])


def _decode_object(tensors: Sequence[Tensor], sample_index: int, entry: dict[str, Any]) -> Any:
    match entry:
        case {"$tensor": index}:
            return tensors[index].contiguous()
        case {"$sample": index, "scalar": is_scalar}:
            part = tensors[index].chunk(len(tensors[-1]))[sample_index].contiguous()
            return part[0] if is_scalar else part
        case {"$batch": multiple}:
            return tensors[-1].shape[0] * multiple
        case {"$torch": name}:
            return getattr(torch, name)
        case {"$device": _}:
            return tensors[0].device
    return entry
