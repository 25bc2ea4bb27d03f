"""Capture, prune, lower and calibrate one model, checking every step."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from benchmarks.oracles import measure_simulation_error, run_masked
from slimc.driver.export import simplify_onnx
from slimc.frontend.capture import capture_model
from slimc.ir.channel_resize import prune_channels
from slimc.ir.ops import opaque
from slimc.ir.ops.layers import count_multiply_adds
from slimc.ir.verify import EXACT_TOLERANCE, compute_relative_error, verify_graph
from slimc.passes.int8.autotune import quantize_with_placeholder_scales
from slimc.passes.pruning.allocation import compute_widths_for_ratio
from slimc.passes.pruning.reconstruction import ImportanceStatistics
from slimc.passes.quantization.calibrate import calibrate_graph
from slimc.targets.lowering.onnx_lowering import lower_to_onnx
from slimc.targets.runtime.batch_inference import create_ort_runner
from slimc.targets.runtime.fusion import find_float_layers
from slimc.targets.spec import resolve_target

RATIO = 0.3
MIN_SAVING = 0.25
MIN_DEPENDENCE = 10 * EXACT_TOLERANCE


@dataclass(frozen=True)
class CheckResult:
    """The errors and `dependence` (the output difference between two inputs) are fractions of the output range."""

    saving: float  # of the multiply-adds
    dependence: float
    pruning_error: float
    float_error: float
    int8_error: float
    int8_tolerance: float
    float_layers: list[str]
    unknown_operators: list[str]
    int8_file: bytes

    @property
    def failures(self) -> list[str]:
        conditions = {
            "too little was removed": self.saving >= MIN_SAVING,
            "the output ignores the input": self.dependence >= MIN_DEPENDENCE,
            "the pruned model differs from the masked one": self.pruning_error <= EXACT_TOLERANCE,
            "the float file differs from PyTorch": self.float_error <= EXACT_TOLERANCE,
            "the int8 file differs from its simulation": self.int8_error <= self.int8_tolerance,
            f"{len(self.float_layers)} layers run in float": not self.float_layers,
        }
        return [failure for failure, passed in conditions.items() if not passed]


@torch.no_grad()
def check_model(model: nn.Module, images: Tensor) -> CheckResult:
    """Check `model`. The last two `images` are test inputs; the others are for channel ranking and calibration."""
    target, batches, inputs = resolve_target("host"), [[images[:-2]]], [images[-2:]]
    graph = capture_model(model, [images.shape])
    capture_error = compute_relative_error(graph(images[:1]), tree_leaves(model(images[:1])))

    statistics = ImportanceStatistics(graph, batches)
    widths = compute_widths_for_ratio(statistics.channels.prunable_groups, RATIO, target.width_multiple)
    kept = {
        group.name: statistics.rank_units(group).order[: widths[group.name]]
        for group in statistics.channels.prunable_groups
    }
    pruning_error = compute_relative_error(prune_channels(graph, kept)(*inputs), run_masked(graph, kept, inputs))
    student = statistics.prune_and_refit(kept)
    verify_graph(student, graph)

    expected = student(*inputs)
    file_error = compute_relative_error(
        create_ort_runner(simplify_onnx(lower_to_onnx(student, target)), target)(inputs), expected
    )
    quantized = quantize_with_placeholder_scales(student, target, {})
    calibrate_graph(quantized, batches)
    int8_model = lower_to_onnx(quantized, target)
    int8_error, tolerance = measure_simulation_error(quantized, int8_model, target, inputs)
    return CheckResult(
        saving=1 - count_multiply_adds(student.nodes) / count_multiply_adds(graph.nodes),
        dependence=compute_relative_error([output.flip(0) for output in expected], expected),
        pruning_error=pruning_error,
        float_error=max(file_error, capture_error),
        int8_error=int8_error,
        int8_tolerance=tolerance,
        float_layers=find_float_layers(int8_model, target),
        unknown_operators=sorted({str(node.kwargs["op"]) for node in graph.find_function_nodes(opaque.call)}),
        int8_file=int8_model.SerializeToString(),
    )
