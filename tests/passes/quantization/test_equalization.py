import pytest
import torch
from torch import nn

from slimc.frontend.capture import capture_model
from slimc.ir.verify import compute_relative_error
from slimc.passes.int8.autotune import apply_implementations
from slimc.passes.int8.qdq_insertion import find_quantized_values, insert_quantizers
from slimc.passes.quantization.calibrate import calibrate_graph
from slimc.passes.quantization.equalization import equalize_channels, has_restore_operators
from tests.helpers.classifiers import Residual, create_conv
from tests.helpers.graph_checks import X86, assert_outputs_close, check_int8_export


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def build_imbalanced_graph(*middle_layers):
    """Return a graph with two channels scaled by 40, which the next depthwise layer scales back."""
    first, second = create_conv(3, 16), create_conv(16, 16, groups=16)
    with torch.no_grad():
        first.weight[:2] *= 40
        second.weight[:2] /= 40
    layers = first, *middle_layers, second, Residual(create_conv(16, 16, 1)), ChannelNorm(16), create_conv(16, 16, 1)
    return capture_model(nn.Sequential(*layers), [(1, 3, 12, 12)])


def fold_and_equalize(graph, x, free):
    return apply_implementations(
        graph, X86, {}, lambda plain: equalize_channels(plain, find_quantized_values(plain), [(x,)], free)
    )


def measure_int8_error(prepared, graph, x):
    quantized = insert_quantizers(prepared, X86.weight_limit)
    calibrate_graph(quantized, [(x,)])
    check_int8_export(quantized, [x])
    return (quantized(x)[0] - graph(x)[0]).square().mean().sqrt()


@pytest.mark.parametrize(
    "middle_layers, needs_restore_operator",
    [([nn.ReLU()], False), ([nn.LeakyReLU(), nn.MaxPool2d(2)], False), ([nn.SiLU()], True), ([nn.Hardswish()], True)],
    ids=["relu", "pool", "silu", "hardswish"],
)
def test_equalization_preserves_outputs_and_reduces_quantization_error(middle_layers, needs_restore_operator):
    graph, x = build_imbalanced_graph(*middle_layers), torch.randn(16, 3, 12, 12)
    equalized = fold_and_equalize(graph, x, free=False)
    assert_outputs_close(equalized(x), graph(x))
    assert has_restore_operators(equalized) == needs_restore_operator
    assert not has_restore_operators(fold_and_equalize(graph, x, free=True))
    assert measure_int8_error(equalized, graph, x) < 0.5 * measure_int8_error(
        apply_implementations(graph, X86, {}), graph, x
    )


def test_depthwise_layer_before_layernorm_is_padded_in_isolation():
    model = nn.Sequential(
        create_conv(3, 40), create_conv(40, 40, 7, groups=40), ChannelNorm(40), create_conv(40, 16, 1)
    )
    graph, x = capture_model(model, [(1, 3, 12, 12)]), torch.randn(8, 3, 12, 12)
    padded = apply_implementations(graph, X86, {})
    assert padded.module.get_submodule("1").groups == 48
    assert compute_relative_error(padded(x), graph(x)) < 1e-5
    assert measure_int8_error(padded, graph, x) < 0.05 * graph(x)[0].std()
