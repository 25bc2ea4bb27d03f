"""Alternative int8 implementations of operators (the `forms` option), and their selection by latency."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from torch import Tensor, nn
from torch.fx import Node

from slimc.errors import InputError
from slimc.ir.graph import Graph
from slimc.ir.ops import elementwise as ew
from slimc.ir.ops import reductions, spatial
from slimc.ir.quantization import get_last_fused_node
from slimc.passes.int8.qdq_insertion import find_quantized_values, insert_quantizers
from slimc.passes.rewrites import int8_decompositions, stem
from slimc.passes.rewrites.branches import merge_branches
from slimc.passes.rewrites.widths import find_unaligned_depthwise, find_unaligned_groups, pad_depthwise_conv, pad_widths
from slimc.targets.latency.providers import Latency
from slimc.targets.lowering.onnx_lowering import lower_to_onnx
from slimc.targets.spec import Target

logger = logging.getLogger(__name__)

_MAX_LATENCY_RATIO = 0.985  # relative to the default implementation; the margin covers timing noise


@dataclass(frozen=True)
class ImplementationChoice:
    implementations: tuple[str, ...]  # the default first
    is_applicable: Callable[[Graph, Target], object]


def _create_call_matcher(
    function: Callable[..., Tensor], predicate: Callable[[Node], bool] = bool
) -> Callable[[Graph, Target], object]:
    return lambda graph, _: any(map(predicate, graph.find_function_nodes(function)))


def _has_odd_widths(graph: Graph, target: Target) -> object:
    return find_unaligned_groups(graph, target.width_multiple) or find_unaligned_depthwise(graph, target.width_multiple)


_GATED_ACTIVATIONS = (ew.silu, ew.hardswish, ew.gelu)
IMPLEMENTATION_CHOICES = {
    "stem": ImplementationChoice((*stem.IMPLEMENTATIONS, "plain"), lambda graph, _: stem.find_stem_convs(graph)),
    "widths": ImplementationChoice(("padded", "plain"), _has_odd_widths),
    "linear": ImplementationChoice(("conv", "gemm"), lambda graph, _: int8_decompositions.find_token_linears(graph)),
    "conv_transpose": ImplementationChoice(
        ("shuffle", "float"), lambda graph, _: graph.find_module_nodes(nn.ConvTranspose2d)
    ),
    "upsample": ImplementationChoice(
        ("gather", "resize"), _create_call_matcher(spatial.resize_nearest, spatial.can_gather_pixels)
    ),
    "interpolate": ImplementationChoice(
        ("bands", "resize"), _create_call_matcher(spatial.resize, spatial.is_output_upsampling)
    ),
    "matmul": ImplementationChoice(("integer", "float"), _create_call_matcher(reductions.matmul)),
    "softmax": ImplementationChoice(("float", "integer"), _create_call_matcher(reductions.softmax)),
    **{
        f.__name__: ImplementationChoice(("integer", "float", "table"), _create_call_matcher(f))
        for f in (ew.silu, ew.hardswish, ew.gelu)
    },
    **{
        f.__name__: ImplementationChoice(("float", "table"), _create_call_matcher(f))
        for f in (ew.mish, ew.elu, ew.UNARY["tanh"])
    },
}


def check_implementations(implementations: Mapping[str, str]) -> None:
    for name, implementation in implementations.items():
        if name not in IMPLEMENTATION_CHOICES:
            raise InputError(f"forms has an unknown key '{name}'. Valid keys: {', '.join(IMPLEMENTATION_CHOICES)}.")
        if implementation not in (valid := IMPLEMENTATION_CHOICES[name].implementations):
            raise InputError(f"forms.{name} must be one of {', '.join(valid)}, got '{implementation}'.")


def apply_implementations(
    graph: Graph, target: Target, implementations: Mapping[str, str], transform: Callable[[Graph], Graph] | None = None
) -> Graph:
    """Return a folded copy of `graph` with its operators rewritten to `implementations`.

    `transform` is applied before any rewrite that changes the channel layout.
    """
    implementations = (
        {name: choice.implementations[0] for name, choice in IMPLEMENTATION_CHOICES.items()}
        | target.forms
        | dict(implementations)
    )
    graph = graph.copy()
    graph.implementations = implementations
    if implementations["conv_transpose"] == "shuffle":
        for node in graph.find_module_nodes(nn.ConvTranspose2d):
            int8_decompositions.decompose_conv_transpose(graph, node)
    merge_branches(graph)
    for node in graph.find_function_nodes(
        *(function for function in _GATED_ACTIVATIONS if implementations[function.__name__] == "integer")
    ):
        int8_decompositions.decompose_activation(graph, node)
    if implementations["widths"] == "padded":
        graph = pad_widths(graph, target.width_multiple)
    if transform is not None:
        graph = transform(graph.recompile_and_infer_shapes())
    if implementations["widths"] == "padded":
        for node in find_unaligned_depthwise(graph, target.width_multiple):
            pad_depthwise_conv(graph, node, target.width_multiple)
    if int8_decompositions.find_token_linears(graph):
        graph.recompile_and_infer_shapes().mark_batch_axes()
        # A layer before a residual sum needs a float output, which a convolution cannot have.
        quantized_values = find_quantized_values(graph)
        for node in int8_decompositions.find_token_linears(graph):
            int8_decompositions.flatten_token_linear(
                graph, node, implementations["linear"] == "conv" and get_last_fused_node(node) in quantized_values
            )
    if implementations["stem"] != "plain":
        for node in stem.find_stem_convs(graph):
            stem.IMPLEMENTATIONS[implementations["stem"]](graph, node)
    return graph.recompile_and_infer_shapes()


def quantize_with_placeholder_scales(
    graph: Graph, target: Target, implementations: Mapping[str, str], float_layers: Collection[str] = ()
) -> Graph:
    """Return the int8 graph without calibration. It has the latency of the calibrated graph."""
    return insert_quantizers(apply_implementations(graph, target, implementations), target.weight_limit, float_layers)


def find_fastest_implementations(
    graph: Graph, target: Target, fixed: Mapping[str, str], measure_latencies: Callable[[list[bytes]], list[Latency]]
) -> dict[str, str]:
    """Select an implementation for each choice not in `fixed` by timing the whole model, one choice at a time."""

    def serialize_model(implementations: Mapping[str, str]) -> bytes:
        return lower_to_onnx(
            quantize_with_placeholder_scales(graph, target, implementations), target
        ).SerializeToString()

    best, best_model = {**target.forms, **fixed}, None
    for name, choice in IMPLEMENTATION_CHOICES.items():
        if name not in best and choice.is_applicable(graph, target):
            models = [
                best_model or serialize_model(best),
                *(serialize_model(best | {name: implementation}) for implementation in choice.implementations[1:]),
            ]
            latencies_ms = [latency.ms for latency in measure_latencies(models)]
            logger.debug("Latency in ms of %s implementations %s: %s", name, choice.implementations, latencies_ms)
            latencies_ms[0] *= _MAX_LATENCY_RATIO
            best_index = latencies_ms.index(min(latencies_ms))
            best[name], best_model = choice.implementations[best_index], models[best_index]
    return best
