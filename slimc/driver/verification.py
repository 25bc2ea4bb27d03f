"""Checks that an exported file computes the same function as its PyTorch graph."""

import math
import time
from collections.abc import Sequence

import onnx
import torch
from torch import Tensor

from slimc.errors import CompilerError
from slimc.evaluation.evaluator import Runner, compute_batch_size, iterate_batches
from slimc.evaluation.tasks import Outputs
from slimc.ir.array_error import compute_array_error
from slimc.ir.detector import split_boxes_and_scores
from slimc.ir.graph import Graph
from slimc.ir.quantization import set_fake_quant_enabled
from slimc.ir.verify import EXACT_TOLERANCE, compute_relative_error
from slimc.passes.context import PassContext
from slimc.report.export_result import SimulationCheck
from slimc.targets.lowering.onnx_lowering import ExportOptions
from slimc.targets.runtime.batch_inference import create_ort_runner

_SIMULATION_BATCH_SIZE = 16


def _round_trip_inputs(inputs: Sequence[Tensor], options: ExportOptions) -> Sequence[Tensor]:
    """Round `inputs` to uint8 frames and back, if the exported model takes frames."""
    return [options.from_frames(options.to_frames(inputs[0]))] if options.takes_frames else inputs


def _split_outputs(context: PassContext, outputs: Outputs, sample_count: int) -> list[Tensor]:
    detector = context.original.signature.detector
    return [
        x.float()
        for x in context.trainer.task.flatten_per_sample(split_boxes_and_scores(detector, outputs), sample_count)
    ]


def verify_float_model(graph: Graph, model: onnx.ModelProto, context: PassContext, inputs: Sequence[Tensor]) -> float:
    """Return the relative error of `model` against `graph`; raise CompilerError if it exceeds the tolerance."""
    inputs, sample_count = _round_trip_inputs(inputs, context.export_options), len(inputs[0])
    with torch.no_grad():
        expected = _split_outputs(context, graph(*inputs), sample_count)
    actual = create_ort_runner(model, context.target, context.export_options)(inputs)
    error = compute_relative_error(_split_outputs(context, actual, sample_count), expected)
    if not error <= 10 * EXACT_TOLERANCE:
        raise CompilerError(f"The float ONNX file differs from PyTorch by {error:.2g} of the output's range.")
    return error


def compute_simulation_error(actual: Outputs, simulated: Outputs, unrounded: Outputs) -> tuple[float, float]:
    """Return the RMS error of `actual` against `simulated`, and its tolerance, relative to the output range.

    A rounding tie that resolves differently changes later roundings, so in a deep model the error can approach the
    quantization noise, which `unrounded` measures. An incorrect scale or layout gives a much larger error.
    """

    def compute_distance(outputs: Outputs) -> float:
        pairs = zip(outputs, simulated, strict=True)
        return max(compute_array_error(*pair, norm="rms") for pair in pairs)

    return compute_distance(actual), max(0.01, 2 * compute_distance(unrounded))


@torch.no_grad()
def verify_simulation(
    graph: Graph, run: Runner, context: PassContext, max_samples: int, stop_time: float = math.inf
) -> SimulationCheck:
    """Compare the int8 file that `run` executes with the fake-quantized `graph`, on validation samples.

    No batch after the first starts later than `stop_time`, a `time.monotonic` value.
    """
    task, samples = context.evaluator.task, context.evaluator.samples
    samples = samples.select_subset(range(0, len(samples), math.ceil(len(samples) / max_samples)))
    agreements: list[Tensor] = []
    for batch in iterate_batches(samples, compute_batch_size(graph, _SIMULATION_BATCH_SIZE)):
        inputs, sample_count = _round_trip_inputs(batch.inputs, context.export_options), len(batch.inputs[0])
        actual, simulated = run(inputs), graph(*inputs)
        if not agreements:
            set_fake_quant_enabled(graph, False)
            error, tolerance = compute_simulation_error(
                *(_split_outputs(context, x, sample_count) for x in (actual, simulated, graph(*inputs)))
            )
            set_fake_quant_enabled(graph, True)
            if not error <= tolerance:
                raise CompilerError(f"The int8 file differs from its simulation by {error:.2g} of the output's range.")
        agreements.append(
            task.compute_sample_agreement(
                task.flatten_per_sample(actual, sample_count), task.flatten_per_sample(simulated, sample_count)
            )
        )
        if time.monotonic() > stop_time:
            break
    sample_agreements = torch.cat(agreements)
    return SimulationCheck(len(sample_agreements), 100 * float(sample_agreements.mean()), error, tolerance)
