import torch
from torch import nn

from slimc.frontend.capture import capture_model
from slimc.ir.quantization import update_input_scales
from slimc.passes.int8.autotune import quantize_with_placeholder_scales
from slimc.passes.quantization.bias_correction import correct_biases
from slimc.passes.quantization.range_estimation import fit_ranges
from tests.helpers.classifiers import create_conv
from tests.helpers.graph_checks import X86, quantize_graph


def test_weight_rounding_errors_cancel_within_each_filter():
    model, x = nn.Sequential(create_conv(8, 16), nn.ReLU()), torch.randn(8, 8, 12, 12)
    codes, scales, _, _ = (
        quantize_graph(capture_model(model, [(1, 8, 12, 12)]), [x]).module.get_submodule("0").quantize_parameters()
    )
    exact = model[0].weight.detach() / scales.view(-1, 1, 1, 1)
    assert (exact - exact.round()).sum((2, 3)).abs().max() > 1
    assert (exact - codes).sum((2, 3)).abs().max() <= 0.5001
    assert (exact - codes).abs().max() < 1 and codes.abs().max() == X86.weight_limit


def test_bias_correction_ignores_clipped_outlier():
    graph = capture_model(nn.Sequential(create_conv(8, 16, 1), nn.ReLU(), create_conv(16, 16, 1)), [(1, 8, 12, 12)])
    inputs = torch.randn(8, 8, 12, 12)
    quantized = quantize_with_placeholder_scales(graph, X86, {})
    fit_ranges(quantized, [(inputs,)])
    update_input_scales(quantized)
    outlier_inputs = inputs.clone()
    outlier_inputs[:, :, 0, 0] = 500
    correct_biases(quantized, [(outlier_inputs,)])
    assert (quantized(inputs)[0] - graph(inputs)[0]).square().mean().sqrt() < 0.05 * graph(inputs)[0].std()
