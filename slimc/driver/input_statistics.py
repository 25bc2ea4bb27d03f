"""The distance between a batch of inputs and the training statistics in a model's first BatchNorm."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from slimc.ir.graph import Graph
from slimc.ir.nodes import find_reachable_nodes, get_first_input, get_module
from slimc.ir.ops.layers import BATCH_NORMS, WEIGHTED_LAYERS
from slimc.ir.subgraph import extract_subgraph

_MAX_PRECEDING_LAYERS = 2
_PATCH_COUNT = 2**14


def find_first_batchnorm(graph: Graph) -> Node | None:
    """Return the first BatchNorm, if it is near the input and has recorded statistics."""
    node = next(iter(graph.find_module_nodes(*BATCH_NORMS)), None)
    if node is None or not get_module(node).running_mean.any():
        return None
    ancestors = find_reachable_nodes([node], lambda ancestor: ancestor.all_input_nodes)
    layer_count = sum(isinstance(get_module(ancestor), WEIGHTED_LAYERS) for ancestor in ancestors)
    return node if layer_count <= _MAX_PRECEDING_LAYERS else None


@torch.no_grad()
def compute_batchnorm_mismatch(graph: Graph, norm_node: Node, images: Tensor) -> float:
    """Return the channel mean of (shift of the mean in standard deviations)² + (log ratio of standard deviations)²."""
    norm, producer = get_module(norm_node), get_first_input(norm_node)
    if isinstance(conv := get_module(producer), nn.Conv2d) and not isinstance(conv.padding, str):
        (conv_input,) = extract_subgraph(graph, graph.inputs, [get_first_input(producer)])(images)
        values = _sample_convolution(conv, conv_input)
    else:
        (values,) = extract_subgraph(graph, graph.inputs, [producer])(images)
    variance, mean = torch.var_mean(values.transpose(0, 1).flatten(1), 1)
    live = norm.running_var > norm.eps  # weight decay leaves dead channels, which respond to no input
    expected_variance = norm.running_var + norm.eps
    shifts = (mean - norm.running_mean).square() / expected_variance
    log_ratios = ((variance + norm.eps) / expected_variance).log() / 2
    return float((shifts + log_ratios.square())[live].mean()) if live.any() else 0.0


def _sample_convolution(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """Return the outputs of `conv` at `_PATCH_COUNT` random positions, which are the same in every call."""
    pad_height, pad_width = map(int, conv.padding)
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    x = F.pad(x, (pad_width, pad_width, pad_height, pad_height), mode)
    for axis, (size, stride, dilation) in enumerate(zip(conv.kernel_size, conv.stride, conv.dilation, strict=True), 2):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)
    generator = torch.Generator().manual_seed(0)
    samples, rows, columns = (torch.randint(x.shape[axis], (_PATCH_COUNT,), generator=generator) for axis in (0, 2, 3))
    return F.conv2d(x[samples, :, rows, columns], conv.weight, conv.bias, dilation=conv.dilation, groups=conv.groups)
