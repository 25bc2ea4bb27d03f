"""The preflight check: before any training, the unpruned model must compute the same function in every execution mode.

The modes are batching, train mode, the training layout and precision, and the float and int8 ONNX models. slimc adapts
to a mismatch where it can, and otherwise raises an `InputError` that names the layer.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import onnx
import torch
from torch import Tensor
from torch.fx import Node

from slimc.data import DataSplits
from slimc.driver.export import simplify_onnx
from slimc.driver.verification import compute_simulation_error
from slimc.errors import InputError
from slimc.evaluation.evaluator import compute_batch_size, create_torch_runner
from slimc.evaluation.tasks import Outputs, Task
from slimc.frontend.file_format import summarize_exception
from slimc.ir.detector import split_boxes_and_scores
from slimc.ir.graph import Graph
from slimc.ir.nodes import get_operands, get_qualified_name
from slimc.ir.ops import opaque
from slimc.ir.quantization import set_fake_quant_enabled
from slimc.ir.subgraph import extract_subgraph
from slimc.ir.verify import EXACT_TOLERANCE, compute_normalized_deviation, compute_relative_error, select_sample
from slimc.passes.analysis.gradient_probe import sample_inputs
from slimc.passes.int8.autotune import quantize_with_placeholder_scales
from slimc.passes.quantization.range_estimation import fit_ranges
from slimc.passes.transforms.batchnorm_alignment import align_train_mode
from slimc.passes.transforms.batchnorm_reestimation import SAMPLE_COUNT, find_unfrozen_norms
from slimc.targets.lowering.onnx_lowering import ExportOptions, lower_to_onnx
from slimc.targets.runtime.batch_inference import create_ort_runner
from slimc.targets.runtime.fusion import find_float_layers
from slimc.targets.spec import Target
from slimc.train.depthwise import FastDepthwise
from slimc.train.loop import TrainingConfig
from slimc.train.trainer import BATCH_ELEMENTS
from slimc.utils.device import DeviceConfig

logger = logging.getLogger(__name__)

_TOLERANCE = 10 * EXACT_TOLERANCE  # as at export
_MAX_AUTOCAST_DEVIATION = 0.2  # in standard deviations of the outputs
_PROBE_ELEMENTS = 2**21  # of the samples that test train mode: 13 images at 224x224
_UNTRAINED_LOSS_RATIO = 0.8  # of the loss against the teacher's outputs for other samples


@dataclass(frozen=True)
class PreflightResult:
    graph: Graph  # equivalent to the checked graph in eval mode
    device_config: DeviceConfig
    notes: list[str]


def run_preflight(
    graph: Graph,
    teacher: Graph | None,
    data: DataSplits,
    task: Task,
    target: Target,
    options: ExportOptions,
    device_config: DeviceConfig,
) -> PreflightResult:
    """Check `graph` on training samples, and return the graph and the device settings with which to train it."""
    batch_size = compute_batch_size(graph, TrainingConfig.batch_size, BATCH_ELEMENTS)
    sample_count = max(4, compute_batch_size(graph, SAMPLE_COUNT, _PROBE_ELEMENTS)) if find_unfrozen_norms(graph) else 2
    inputs = [torch.cat(parts) for parts in zip(*sample_inputs(graph, data.train, sample_count, 0), strict=True)]
    if len(inputs[0]) == 1:
        inputs = [torch.cat([x, x]) for x in inputs]
    pair, notes = [x[:2] for x in inputs], []
    with torch.no_grad():
        expected = graph(*pair)
    _check_finite_outputs(graph, pair, expected)
    if (reason := _check_training_step(graph, pair, expected, device_config)) is not None:
        notes.append(f"Training uses float32, because in 16-bit floats {reason}.")
        device_config = replace(device_config, bfloat16=False, float16=False)
    _ExportCheck(task, target, options, pair).check_graph(graph)
    if teacher is not None and _is_untrained(graph, teacher, [x[:batch_size] for x in inputs], task, device_config):
        return PreflightResult(graph, device_config, notes)  # it has no function to preserve
    aligned = align_train_mode(graph, inputs, batch_size, device_config, restates=data.kind != "synthetic")
    if names := aligned.frozen_names:
        listed_names = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        notes.append(f"BatchNorm statistics stay frozen in {listed_names}: batch statistics would change the outputs.")
    return PreflightResult(aligned.graph, device_config, notes)


def _describe_node(node: Node) -> str:
    return get_qualified_name(node) + (f" ({node.kwargs['op']})" if node.target is opaque.call else "")


@torch.no_grad()
def _record_values(graph: Graph, inputs: Sequence[Tensor]) -> dict[Node, Tensor]:
    values: dict[Node, Tensor] = {}
    graph.run_with_observer(inputs, values.__setitem__)
    return values


def _check_finite_outputs(graph: Graph, inputs: Sequence[Tensor], outputs: Outputs) -> None:
    if not all(output.isfinite().all() for output in outputs):
        node = next(node for node, value in _record_values(graph, inputs).items() if not value.isfinite().all())
        raise InputError(
            f"The model's output is NaN or infinite for a training sample, starting at {_describe_node(node)}. "
            "Check the data, its preprocessing and that layer."
        )


def _check_training_step(
    graph: Graph, inputs: Sequence[Tensor], expected: Outputs, device_config: DeviceConfig
) -> str | None:
    """Run a forward and a backward pass as training does. Return why autocast cannot be used, or None."""
    device_config.move_module((graph := graph.copy()).module)

    def measure_deviation(uses_autocast: bool) -> float:
        with device_config.autocast(uses_autocast), FastDepthwise():
            outputs = graph.run_with_observer(device_config.move_tensors(inputs), lambda *_: None)
        if differentiable := [output.float().mean() for output in outputs if output.requires_grad]:
            torch.stack(differentiable).sum().backward()
        return compute_normalized_deviation([output.cpu() for output in outputs], expected)

    reason = None
    if device_config.bfloat16 or device_config.float16:
        try:
            if (deviation := measure_deviation(True)) <= _MAX_AUTOCAST_DEVIATION:
                return None
            reason = f"the outputs change by {deviation:.2g} standard deviations"
        except RuntimeError as error:
            reason = f"the model fails ({summarize_exception(error)})"
    try:
        deviation = measure_deviation(False)
    except RuntimeError as error:
        node = _find_node_without_gradient(graph, device_config.move_tensors(inputs))
        raise InputError(
            f"The model cannot be trained on {device_config.device}"
            f"{f': {_describe_node(node)} fails' if node else ''} ({summarize_exception(error)}). "
            "Write that step with other operators, or detach its input."
        ) from error
    if not deviation <= _MAX_AUTOCAST_DEVIATION:
        raise InputError(
            f"On {device_config.device}, the model's outputs change by {deviation:.2g} standard deviations in the "
            "training layout. Check that the model is deterministic, or use another --device."
        )
    return reason


def _find_node_without_gradient(graph: Graph, inputs: Sequence[Tensor]) -> Node | None:
    """Return the first unknown operator whose backward pass fails. None if there is none, or the forward pass fails."""
    try:
        values = _record_values(graph, inputs)
    except RuntimeError:  # its message names the layer
        return None
    for node in graph.find_function_nodes(opaque.call):
        operands = [values[x].detach().requires_grad_(values[x].is_floating_point()) for x in get_operands(node)]
        try:
            if (result := opaque.call(*operands, **node.kwargs)).requires_grad:  # type: ignore[arg-type]
                result.sum().backward()
        except RuntimeError:
            return node
    return None


@torch.no_grad()
def _is_untrained(graph: Graph, teacher: Graph, inputs: Sequence[Tensor], task: Task, config: DeviceConfig) -> bool:
    """Return whether `graph` has initial BatchNorm statistics, and outputs that do not follow the teacher's."""
    if any(norm.any() for name, norm in graph.module.named_buffers() if name.endswith("running_mean")):
        return False
    outputs, run_teacher = create_torch_runner(graph, config)(inputs), create_torch_runner(teacher, config)
    matched_loss, mismatched_loss = (
        task.compute_soft_loss(outputs, run_teacher([x.roll(shift, 0) for x in inputs]), 4.0) for shift in (0, 1)
    )
    return bool(matched_loss > _UNTRAINED_LOSS_RATIO * mismatched_loss)


@dataclass(frozen=True)
class _ExportCheck:
    """The checks of the final export, on the batch `inputs`. onnxruntime runs its samples one at a time."""

    task: Task
    target: Target
    options: ExportOptions
    inputs: Sequence[Tensor]

    def check_graph(self, graph: Graph) -> None:
        lower_to_onnx(graph, self.target, self.options)  # with NMS, which the comparisons omit
        check = replace(self, options=replace(self.options, before_nms=True))
        if self.options.takes_frames:
            check = replace(check, inputs=[self.options.from_frames(self.options.to_frames(self.inputs[0]))])
        if (failure := _capture_failure(check._compare_float_model, graph)) is not None:
            check._check_batching(graph)
            raise check._create_error("float", graph, failure, check._compare_float_model)
        quantized = quantize_with_placeholder_scales(graph, self.target, {})
        fit_ranges(quantized, [check.inputs])
        if (failure := _capture_failure(check._compare_int8_model, quantized)) is not None:
            raise check._create_error("int8", quantized, failure, check._compare_int8_model)

    def _split_outputs(self, graph: Graph, outputs: Outputs) -> list[Tensor]:
        parts = split_boxes_and_scores(graph.signature.detector, outputs)
        return [x.float() for x in self.task.flatten_per_sample(parts, len(self.inputs[0]))]

    def _run_onnx(self, graph: Graph, model: onnx.ModelProto) -> list[Tensor]:
        return self._split_outputs(graph, create_ort_runner(model, self.target, self.options)(self.inputs))

    def _compare_float_model(self, graph: Graph) -> str | None:
        model = lower_to_onnx(graph, self.target, self.options)
        if graph.find_function_nodes(opaque.call):  # slow, and tested for the operators in the table
            model = simplify_onnx(model)
        error = compute_relative_error(self._run_onnx(graph, model), self._split_outputs(graph, graph(*self.inputs)))
        return None if error <= _TOLERANCE else f"it differs from PyTorch by {error:.2g} of the output's range"

    def _compare_int8_model(self, graph: Graph) -> str | None:
        onnx.checker.check_model(model := lower_to_onnx(graph, self.target, self.options))
        find_float_layers(model, self.target)  # runs the target's fusions
        actual, simulated = self._run_onnx(graph, model), self._split_outputs(graph, graph(*self.inputs))
        set_fake_quant_enabled(graph, False)
        error, tolerance = compute_simulation_error(actual, simulated, self._split_outputs(graph, graph(*self.inputs)))
        set_fake_quant_enabled(graph, True)
        return None if error <= tolerance else f"it differs from its simulation by {error:.2g} of the output's range"

    def _check_batching(self, graph: Graph) -> None:
        """Raise `InputError` for the first output that the task cannot split into samples."""
        with torch.no_grad():
            batch = graph(*self.inputs)
            samples = [graph(*(x[row : row + 1] for x in self.inputs)) for row in range(len(self.inputs[0]))]
        for index, name in enumerate(graph.signature.output_names[: len(batch)]):
            rows = torch.cat([torch.atleast_1d(outputs[index]) for outputs in samples])
            is_on_axis_0 = rows.shape == batch[index].shape
            if is_on_axis_0 and compute_relative_error([batch[index]], [rows]) <= _TOLERANCE:
                continue
            if (
                not compute_relative_error([select_sample(batch[index], samples[0][index])], [samples[0][index]])
                <= _TOLERANCE
            ):
                raise InputError(
                    f"{_describe_node(self._find_mixing_node(graph))} mixes the samples of a batch, so training would "
                    "not compute what the deployed model does. Make it reduce over each sample separately."
                )
            if not is_on_axis_0 and not getattr(self.task, "time_major", False):
                raise InputError(
                    f"The output '{name}' has shape {tuple(batch[index].shape)} for {len(samples)} samples, so axis 0 "
                    "is not the batch. Return each output with the batch on axis 0."
                )

    def _find_mixing_node(self, graph: Graph) -> Node:
        batch, single = (_record_values(graph, [x[:count] for x in self.inputs]) for count in (2, 1))
        errors = (
            (node, compute_relative_error([select_sample(batch[node], single[node])], [single[node]]))
            for node in graph.find_function_nodes(opaque.call)
        )
        return next((node for node, error in errors if error > EXACT_TOLERANCE), graph.outputs[0])

    def _create_error(self, kind: str, graph: Graph, failure: str, compare: _Comparison) -> InputError:
        """Bisect `graph` for the first node at which `compare` fails, and return an error that names it."""
        nodes = [node for node in graph.nodes if node.op in ("call_module", "call_function")]
        graph.mark_batch_axes()
        nodes = [node for node in nodes if node.meta["batch_axes"][:1] == (True,)] or nodes

        def fails_at(node: Node) -> bool:
            signature = replace(graph.signature, output_names=("preflight_output",), output_layout=0, detector=None)
            prefix = Graph(extract_subgraph(graph, graph.inputs, [node]), signature, graph.implementations)
            return _capture_failure(compare, prefix.recompile_and_infer_shapes()) is not None

        node = nodes[min(bisect_left(nodes, True, key=fails_at), len(nodes) - 1)]
        return InputError(
            f"onnxruntime cannot run the {kind} model correctly, starting at {_describe_node(node)}: {failure}. "
            "Write that step with other operators."
        )


type _Comparison = Callable[[Graph], str | None]  # returns a description of the mismatch, or None


@torch.no_grad()
def _capture_failure(compare: _Comparison, graph: Graph) -> str | None:
    try:
        return compare(graph)
    except InputError, MemoryError:
        raise
    except Exception as error:  # the exceptions of onnx and onnxruntime have no common base class
        logger.debug("The preflight comparison failed", exc_info=True)
        return summarize_exception(error)
