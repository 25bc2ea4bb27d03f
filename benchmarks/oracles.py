"""Independent references for pruning and lowering, shared by the zoo benchmark and the tests."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, fx, nn

from slimc.driver.verification import compute_simulation_error
from slimc.ir.channel_resize import Selection, count_unit_copies
from slimc.ir.graph import Graph
from slimc.ir.groups import find_groups
from slimc.ir.nodes import get_first_input, get_kwarg, get_module
from slimc.ir.ops import recurrent, reductions
from slimc.ir.quantization import set_fake_quant_enabled
from slimc.targets.runtime.batch_inference import create_ort_runner
from slimc.targets.spec import Target


class _MaskedInterpreter(fx.Interpreter):
    """Runs the full-width graph. Dropped channels are zeroed where they are summed over, and left out of averages."""

    def __init__(self, graph: Graph, kept: Selection) -> None:
        super().__init__(graph.module)
        self.channels = find_groups(graph)
        self.copies = count_unit_copies(self.channels, kept)

    def compute_mask(self, node: fx.Node, axes: Sequence[int]) -> Tensor:
        value = self.env[node]
        mask = torch.ones([1] * value.dim())
        for axis in axes:
            if (units := self.channels.axes[node][axis]) is not None:
                mask_shape = [-1 if a == axis % value.dim() else 1 for a in range(value.dim())]
                mask = mask * torch.from_numpy(self.copies[units]).view(mask_shape)
        return mask.expand_as(value)

    def run_node(self, n: fx.Node) -> Any:
        if n.op not in ("call_module", "call_function"):
            return super().run_node(n)
        module, x = get_module(n), self.env[get_first_input(n)]
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            return module(x * self.compute_mask(get_first_input(n), [-1 if isinstance(module, nn.Linear) else 1]))
        if isinstance(module, nn.LayerNorm):
            axes = tuple(range(-len(module.normalized_shape), 0))
            return (
                _normalize_masked(x, self.compute_mask(get_first_input(n), axes), axes, module.eps) * module.weight
                + module.bias
            )
        if isinstance(module, nn.GroupNorm):
            x_grouped, mask = (
                t.reshape(len(x), module.num_groups, -1) for t in (x, self.compute_mask(get_first_input(n), [1]))
            )
            normal = _normalize_masked(x_grouped, mask, (2,), module.eps).view(x.shape)
            return (normal.transpose(1, -1) * module.weight + module.bias).transpose(1, -1)
        if n.target in (reductions.matmul, recurrent.recur):
            return n.target(
                x * self.compute_mask(get_first_input(n), [-1]), *(self.env[other] for other in n.args[1:]), **n.kwargs
            )
        if n.target in (reductions.mean, reductions.total):
            axes = get_kwarg(n, "axes")
            mask = self.compute_mask(get_first_input(n), axes)
            return (x * mask).sum(axes, True) / (mask.sum(axes, True) if n.target is reductions.mean else 1)
        return super().run_node(n)


def _normalize_masked(x: Tensor, mask: Tensor, axes: tuple[int, ...], eps: float) -> Tensor:
    count = mask.sum(axes, True).clamp(min=1)
    centred = x - (x * mask).sum(axes, True) / count
    return centred / ((centred**2 * mask).sum(axes, True) / count + eps).sqrt()


def run_masked(graph: Graph, kept: Selection, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    with torch.no_grad():
        return _MaskedInterpreter(graph, kept).run(*inputs)


@torch.no_grad()
def measure_simulation_error(
    quantized: Graph, model: onnx.ModelProto, target: Target, inputs: Sequence[Tensor]
) -> tuple[float, float]:
    """Return the error of the int8 `model` against its simulation, and the tolerance that export applies."""
    set_fake_quant_enabled(quantized, False)
    unrounded = quantized(*inputs)
    set_fake_quant_enabled(quantized, True)
    return compute_simulation_error(create_ort_runner(model, target)(inputs), quantized(*inputs), unrounded)


def select_random_channels(graph: Graph, keep_fraction: float, seed: int = 0) -> Selection:
    rng = np.random.default_rng(seed)
    return {
        g.name: rng.permutation(g.size)[: max(1, round(g.size * keep_fraction))]
        for g in find_groups(graph).prunable_groups
    }


def randomize_parameters(model: nn.Module, inputs: Sequence[Tensor]) -> nn.Module:
    """Randomize the statistics, biases and scales of `model`, so that index errors change its output."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.std(correction=0) < 1e-3:  # norms, layer scales and layers that start near zero
                if "bias" in name:
                    parameter.normal_(0, 0.1)
                elif sum(size > 1 for size in parameter.shape) > 1:
                    parameter.normal_(0, parameter[0].numel() ** -0.5)
                else:
                    parameter.uniform_(*((0.5, 1.2) if parameter.mean() > 0.5 else (0.1, 0.3)))
        norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
        if not norms:  # with default initialisation, activations vanish in a deep plain network
            for module in model.modules():
                if isinstance(module, nn.Conv2d):
                    nn.init.kaiming_normal_(module.weight)
        hooks = [norm.register_forward_pre_hook(_set_norm_statistics) for norm in norms if norm.track_running_stats]
        model.eval()(*inputs)
    for hook in hooks:
        hook.remove()
    return model


def _set_norm_statistics(norm: Any, inputs: tuple[Tensor, ...]) -> None:
    """Set the statistics of `norm` near those of `inputs`, so that activations neither vanish nor explode."""
    variance, mean = torch.var_mean(inputs[0].transpose(0, 1).flatten(1), 1, correction=0)
    norm.running_var.copy_(variance + variance.mean() * torch.empty_like(variance).uniform_(0.1, 0.5))
    # Most units stay active: with half of them off, a random network amplifies each rounding error layer by layer.
    norm.running_mean.copy_(mean - norm.running_var.sqrt() * torch.empty_like(mean).normal_(0.8, 0.2))
