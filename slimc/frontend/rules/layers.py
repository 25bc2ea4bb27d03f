"""Rules for layers, pooling and resizing. 1-D operators are converted to 2-D operators of height 1."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from slimc.frontend.converter import Constant, Converter, Value
from slimc.frontend.rules.elementwise import convert_binary
from slimc.frontend.rules.movement import convert_pad, emit_gather
from slimc.frontend.rules.registry import RULES, register_rule
from slimc.ir.nodes import Shape
from slimc.ir.ops import elementwise, recurrent, spatial
from slimc.ir.ops.layers import BATCH_NORMS


def _are_constants(*tensors: Any) -> bool:
    return all(tensor is None or isinstance(tensor, Constant) for tensor in tensors)


def _to_2d_sizes(sizes: Shape) -> Shape:
    return sizes if len(sizes) == 4 else (*sizes[:2], 1, sizes[2])


def _to_2d_pair(x: Value, values: Sequence[int], height_value: int) -> tuple[int, int]:
    return (values[0], values[-1]) if len(x.sizes) == 4 else (height_value, values[0])


def _convert_conv(
    converter: Converter,
    x: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    output_padding: Any = None,
) -> Value | None:
    """Convert a convolution, which is transposed if `output_padding` is not None."""
    if (
        not isinstance(x, Value)
        or not _are_constants(weight, bias)
        or len(x.sizes) != len(weight.sizes)
        or len(x.sizes) > 4
    ):
        return None
    if len(x.sizes) == 3:
        weight = replace(weight, tensor=weight.tensor.unsqueeze(2))
    kernel, input_2d = weight.tensor.shape[2:], converter.emit_reshape(x, _to_2d_sizes(x.sizes))
    options: dict[str, Any] = {
        "stride": _to_2d_pair(x, stride, 1),
        "dilation": _to_2d_pair(x, dilation, 1),
        "groups": groups,
    }
    if padding == "same":
        rows, columns = (d * (k - 1) for d, k in zip(options["dilation"], kernel, strict=True))
        input_2d = convert_pad(converter, input_2d, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
    elif padding != "valid":
        options["padding"] = _to_2d_pair(x, padding, 0)
    if output_padding is not None:
        options["output_padding"] = _to_2d_pair(x, output_padding, 0)
    kind = nn.Conv2d if output_padding is None else nn.ConvTranspose2d
    conv = kind(x.sizes[1], converter.sizes[1], kernel, bias=bias is not None, device="meta", **options)
    return converter.emit_reshape(
        converter.emit_module_call(conv, input_2d, _to_2d_sizes(converter.sizes), weight=weight, bias=bias),
        converter.sizes,
    )


RULES["conv1d"] = RULES["conv2d"] = _convert_conv


@register_rule("conv_transpose1d", "conv_transpose2d")
def _convert_conv_transpose(
    converter: Converter, x: Any, w: Any, b: Any, stride: Any, padding: Any, output_padding: Any, groups: int, d: Any
) -> Any:
    return _convert_conv(converter, x, w, b, stride, padding, d, groups, output_padding)


@register_rule("convolution")
def _convert_convolution(converter: Converter, *arguments: Any) -> Value | None:
    *common, transposed, output_padding, groups = arguments
    return _convert_conv(converter, *common, groups, output_padding if transposed else None)  # type: ignore[call-arg]


@register_rule("linear")
def _convert_linear(converter: Converter, x: Any, weight: Any, bias: Any) -> Value | None:
    if not _are_constants(weight, bias):
        return None
    linear = nn.Linear(weight.sizes[1], weight.sizes[0], bias=bias is not None, device="meta")
    return converter.emit_module_call(linear, x, weight=weight, bias=bias)


@register_rule("addmm")
def _convert_addmm(converter: Converter, bias: Any, x: Any, weight: Any, *factors: float) -> Value | None:
    if not _are_constants(weight) or factors != (1, 1) or bias.sizes != weight.sizes[1:]:
        return None
    return _convert_linear(converter, x, replace(weight, tensor=weight.tensor.T, sizes=weight.sizes[::-1]), bias)


def _convert_recurrent(
    kind: str, converter: Converter, x: Any, states: Any, tensors: Any, has_biases: Any, layer_count: int, *options: Any
) -> list[Value] | None:
    *_, bidirectional, batch_first = options
    states, directions = states if kind == "lstm" else [states], 2 if bidirectional else 1
    if has_biases is not True or not _are_constants(*states, *tensors) or len(tensors) != 4 * directions * layer_count:
        return None
    if any(state.tensor.any() for state in states):
        return None
    x = converter.emit_permute(x, (1, 0, 2)) if batch_first else x
    for start in range(0, len(tensors), 4 * directions):
        parts = (tensors[start + i : start + 4 * directions : 4] for i in range(4))
        stacked = [replace(part[0], tensor=torch.stack([item.tensor for item in part])) for part in parts]
        x = converter.emit_call(
            recurrent.recur, x, *stacked, output_sizes=(*x.sizes[:2], converter.sizes[2]), kind=kind
        )
    return converter.wrap_first_result(converter.emit_permute(x, (1, 0, 2)) if batch_first else x)


RULES |= {kind: partial(_convert_recurrent, kind) for kind in recurrent.GATE_ORDER}


@register_rule("batch_norm")
def _convert_batch_norm(
    converter: Converter,
    x: Value,
    weight: Any,
    bias: Any,
    mean: Any,
    var: Any,
    training: bool,
    _: Any,
    eps: float,
    *rest: Any,
) -> Value | None:
    if mean is None or not _are_constants(weight, bias, mean, var):
        return None
    norm = BATCH_NORMS[max(len(x.sizes) - 3, 0)](x.sizes[1], eps)
    return converter.emit_module_call(norm, x, weight=weight, bias=bias, running_mean=mean, running_var=var)


@register_rule("_native_batch_norm_legit_no_training")
def _convert_functional_batch_norm(converter: Converter, *arguments: Any) -> list[Value] | None:
    return converter.wrap_first_result(_convert_batch_norm(converter, *arguments[:5], False, *arguments[5:]))


def _emit_norm(converter: Converter, norm: nn.Module, x: Value, weight: Any, bias: Any) -> Value | None:
    return converter.emit_module_call(norm, x, weight=weight, bias=bias) if _are_constants(weight, bias) else None


RULES["layer_norm"] = lambda converter, x, over, w, b, eps, _: _emit_norm(
    converter, nn.LayerNorm(list(over), eps), x, w, b
)
RULES["group_norm"] = lambda converter, x, groups, w, b, eps, _: _emit_norm(
    converter, nn.GroupNorm(groups, x.sizes[1], eps), x, w, b
)
RULES["native_layer_norm"] = lambda converter, *arguments: converter.wrap_first_result(
    RULES["layer_norm"](converter, *arguments, False)
)
RULES["prelu"] = lambda converter, x, w: (
    converter.emit_module_call(nn.PReLU(w.tensor.numel()), x, weight=w) if _are_constants(w) else None
)


@register_rule("instance_norm")
def _convert_instance_norm(
    converter: Converter,
    x: Value,
    weight: Any,
    bias: Any,
    mean: Any,
    var: Any,
    use_input_stats: bool,
    _: Any,
    eps: float,
    *rest: Any,
) -> Value | None:
    if use_input_stats:
        return _emit_norm(converter, nn.GroupNorm(x.sizes[1], x.sizes[1], eps), x, weight, bias)
    return _convert_batch_norm(converter, x, weight, bias, mean, var, False, None, eps)


def _emit_pool(converter: Converter, function: Any, x: Value, **options: Any) -> Value:
    return converter.emit_reshape(
        converter.emit_call(
            function,
            converter.emit_reshape(x, _to_2d_sizes(x.sizes)),
            output_sizes=_to_2d_sizes(converter.sizes),
            **options,
        ),
        converter.sizes,
    )


def _build_window_options(x: Value, kernel: Any, stride: Any, padding: Any) -> dict[str, Any]:
    return {
        "kernel": _to_2d_pair(x, kernel, 1),
        "stride": _to_2d_pair(x, stride or kernel, 1),
        "padding": _to_2d_pair(x, padding, 0),
    }


@register_rule("max_pool1d", "max_pool2d")
def _convert_max_pool(
    converter: Converter, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> Any:
    if max(dilation) > 1 or not _has_batch_axis(converter, x):
        return None
    return _emit_pool(converter, spatial.max_pool, x, **_build_window_options(x, kernel, stride, padding), ceil=ceil)


RULES["max_pool2d_with_indices"] = lambda converter, *arguments: converter.wrap_first_result(
    _convert_max_pool(converter, *arguments)
)


def _has_batch_axis(converter: Converter, x: Value) -> bool:
    """Return whether `x` has a batch axis. PyTorch pooling also accepts unbatched input."""
    return len(x.sizes) == (3 if "1d" in str(converter.current_node.target) else 4)


@register_rule("avg_pool1d", "avg_pool2d")
def _convert_avg_pool(
    converter: Converter,
    x: Value,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil: bool,
    count_include_pad: bool,
    divisor: Any = None,
) -> Value | None:
    if divisor is not None or not _has_batch_axis(converter, x):
        return None
    window = _build_window_options(x, kernel, stride, padding)
    count_include_pad = count_include_pad and any(padding)
    if window["kernel"] == _to_2d_sizes(x.sizes)[2:] and not any(padding):
        return _emit_pool(converter, spatial.global_pool, x)
    pooled = _emit_pool(
        converter, spatial.avg_pool, x, **window, ceil=ceil, count_padding=count_include_pad and not ceil
    )
    if not (ceil and count_include_pad):
        return pooled
    correction = spatial.avg_pool(torch.ones(1, 1, *_to_2d_sizes(x.sizes)[2:]), **window, ceil=True, count_padding=True)
    return convert_binary(
        converter, elementwise.mul, pooled, converter.create_constant(correction.reshape(converter.sizes[2:]))
    )


@register_rule("adaptive_avg_pool1d", "adaptive_avg_pool2d", "_adaptive_avg_pool2d")
def _convert_adaptive_avg_pool(converter: Converter, x: Value, _: Any) -> Value | None:
    if not _has_batch_axis(converter, x):
        return None
    size = _to_2d_sizes(converter.sizes)[2:]
    return (
        _emit_pool(converter, spatial.global_pool, x)
        if size == (1, 1)
        else _emit_pool(converter, spatial.adaptive_pool, x, size=size)
    )


@register_rule("adaptive_max_pool2d")
def _convert_adaptive_max_pool(converter: Converter, x: Value, _: Any) -> list[Value] | None:
    size_pairs = list(zip(x.sizes[2:], converter.sizes[2:], strict=True))
    if not _has_batch_axis(converter, x) or any(old % new for old, new in size_pairs):
        return None
    kernel = tuple(old // new for old, new in size_pairs)
    return converter.wrap_first_result(
        converter.emit_call(spatial.max_pool, x, kernel=kernel, stride=kernel, padding=(0, 0), ceil=False)
    )


@register_rule("upsample_nearest2d", "_upsample_nearest_exact2d")
def _convert_nearest_resize(converter: Converter, x: Value, *arguments: Any) -> Value:
    """Emit a resize, or gathers where onnxruntime's Resize would select different pixels than PyTorch."""
    grid = torch.stack(torch.meshgrid(*(torch.arange(float(side)) for side in x.sizes[2:]), indexing="ij"))
    source_indices = converter.current_node.target(grid[None], *arguments)[0].long()
    rows, columns = source_indices[0, :, 0], source_indices[1, 0]
    if all(
        torch.equal(positions, (torch.arange(new) / (torch.tensor(new) / old)).long())
        for positions, old, new in zip((rows, columns), x.sizes[2:], converter.sizes[2:], strict=True)
    ):
        return (
            x
            if x.sizes == converter.sizes
            else converter.emit_call(spatial.resize_nearest, x, size=converter.sizes[2:])
        )
    return emit_gather(converter, emit_gather(converter, x, 2, rows), 3, columns)


def _convert_resize(
    converter: Converter, x: Value, mode: str, align_corners: bool, factors: Sequence[Any]
) -> Value | None:
    """Return None if a scale factor gives a fractional size: that shifts the samples, and the IR stores sizes."""
    factors = factors[0] if len(factors) == 1 else factors
    if factors and any(
        f and old * f != new for f, old, new in zip(factors, x.sizes[2:], converter.sizes[2:], strict=True)
    ):
        return None
    return (
        x
        if x.sizes == converter.sizes
        else converter.emit_call(spatial.resize, x, size=converter.sizes[2:], mode=mode, align_corners=align_corners)
    )


RULES["upsample_bilinear2d"] = lambda converter, x, _, align_corners, *factors: _convert_resize(
    converter, x, "bilinear", align_corners, factors
)
RULES["upsample_bicubic2d"] = lambda converter, x, _, align_corners, *factors: _convert_resize(
    converter, x, "bicubic", align_corners, factors
)
