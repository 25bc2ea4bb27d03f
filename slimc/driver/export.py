"""Lower, verify, evaluate and time the final models. If the result fails a check, another candidate replaces it."""

import json
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx
import onnxsim
from torch import Tensor

from slimc.data import DataSplits
from slimc.driver.pareto import find_pareto_front, measure_final_latencies, meets_limits, rank_candidates
from slimc.driver.verification import verify_float_model, verify_simulation
from slimc.errors import InputError, summarize_error
from slimc.evaluation.evaluator import EvaluationResult, Evaluator, Runner, create_torch_runner
from slimc.evaluation.tasks import Detection
from slimc.ir.graph import Graph
from slimc.passes.context import PassContext
from slimc.passes.quantization.calibrate import Calibrate
from slimc.plan import Plan
from slimc.report.export_result import ExportResult, MeasuredFile, SimulationCheck
from slimc.targets.latency.providers import Latency
from slimc.targets.lowering.onnx_lowering import ExportOptions, lower_to_onnx
from slimc.targets.runtime.batch_inference import build_input_feed, create_ort_runner, create_per_sample_runner
from slimc.targets.runtime.fusion import find_float_layers

logger = logging.getLogger(__name__)

_MAIN_SIMULATION_SAMPLES, _ALTERNATIVE_SIMULATION_SAMPLES = 64, 8


@dataclass(frozen=True)
class _Int8Export:
    """A quantized graph whose file passed the simulation check."""

    quantized: Graph
    student: Graph
    content: bytes
    score: EvaluationResult
    simulation: SimulationCheck

    def attach_latency(self, latency: Latency) -> MeasuredFile:
        return MeasuredFile(self.content, self.student.parameter_count, self.score, latency)


@dataclass(frozen=True)
class _MainExport:
    """The deliverable: a verified int8 file, whose score includes its outputs, and its verified float student."""

    int8: _Int8Export
    float_file: bytes
    float_error: float


def compute_sustained_load_seconds(time_limit: float) -> float:
    """Return the duration of the sustained load that tests a board for thermal throttling."""
    return min(30.0, time_limit / 20)


def build_export_options(graph: Graph, data: DataSplits, plan: Plan) -> ExportOptions:
    """Return the ONNX export options: batch mode, metadata, and the normalization for `plan.uint8_input`."""
    if plan.dynamic_batch and graph.signature.fixes_batch:
        raise InputError(
            "The model fixes its own batch size, so its file cannot have a dynamic one. "
            "Take the batch size from the input in `forward`, or drop --dynamic-batch."
        )
    metadata: dict[str, Any] = {"class_names": data.class_names}
    first_shape, *other_shapes = graph.signature.input_shapes
    preprocessing = (
        data.preprocessing.broadcast_to_channels(first_shape[1])
        if data.preprocessing and len(first_shape) == 4
        else None
    )
    metadata["preprocessing"] = preprocessing and preprocessing.as_dict() | {"inside_file": plan.uint8_input}
    options = ExportOptions(plan.dynamic_batch, metadata={k: json.dumps(v) for k, v in metadata.items() if v})
    if not plan.uint8_input:
        return options
    if other_shapes or preprocessing is None:
        raise InputError(
            "--uint8-input needs a model with one image input. If the data is float tensors, also set "
            "`preprocessing` to how they were made from pixels."
        )
    gains = [preprocessing.scale / std for std in preprocessing.std]
    shifts = [-mean / std for mean, std in zip(preprocessing.mean, preprocessing.std, strict=True)]
    options = replace(options, frame_gains=gains, frame_shifts=shifts)
    (images,) = data.val.read_batch(range(min(8, len(data.val)))).inputs
    if (options.from_frames(options.to_frames(images)) - images).abs().mean() > max(gains):
        raise InputError(
            "The data has values that `preprocessing` cannot make from pixels of 0 to 255, so a file with "
            "uint8_input would get other inputs than the model. Set it to what the data's transform does."
        )
    return options


def export_and_verify(quantized: Graph, context: PassContext, deadline: float) -> ExportResult:
    """Export and measure `quantized` and the search's other candidates. `deadline` is a `time.monotonic` value."""
    target, options, constraints = context.target, context.export_options, context.constraints
    with context.progress.open_bar("checking and timing the files"):
        alternatives = _export_alternatives(quantized, context)
        main = _export_first_verified(quantized, alternatives, context, deadline)
        exports = [main.int8, *(other for other in alternatives if other.content != main.int8.content)]
        original = lower_to_onnx(context.original, target, options)
        sample = build_input_feed(original, [x[:1] for x in _read_check_inputs(context)], options)
        original_latency, *latencies = measure_final_latencies(
            [original.SerializeToString(), *(export.content for export in exports)],
            sample if _has_nms(quantized) else None,  # NMS latency depends on the detection count
            context,
        )
        files = [export.attach_latency(latency) for export, latency in zip(exports, latencies, strict=True)]
        main, main_file = _replace_if_over_budget(main, exports, files, context, deadline)

        content, student = main.int8.content, main.int8.student
        board = context.profiler.query_provider(
            lambda provider: provider.validate_on_device(
                content, sample, compute_sustained_load_seconds(context.time_limit)
            )
        )
        layers = _run_optional_step(
            "The report has no layer times",
            context,
            lambda: context.profiler.query_provider(lambda provider: provider.profile_layers(content)),
        )
        unfused = _run_optional_step(
            "Operator fusion was not checked",
            context,
            lambda: find_float_layers(onnx.load_from_string(content), target),
        )
        test_scores = _run_optional_step(
            "The test set was not scored", context, lambda: _evaluate_on_test_set(main.int8.quantized, context)
        )
        has_data = context.data.kind != "synthetic"
        student_drop = context.score(student).drop if has_data and main_file.score.drop > constraints.max_drop else None
    unpruned = main.int8.quantized.provenance.unpruned
    return ExportResult(
        student=student,
        quantized=main.int8.quantized,
        main_file=main_file,
        pareto_front=find_pareto_front(files) if has_data else {},
        float_file=main.float_file,
        original_bytes=original.ByteSize(),
        student_drop=student_drop,
        test_scores=test_scores,
        original_latency=original_latency,
        layers=layers or [],
        unfused=unfused or [],
        float_error=main.float_error,
        simulation=main.int8.simulation,
        board=board,
        board_lost=context.profiler.board_lost,
        machine=context.profiler.provider.machine,
        target_name=target.name,
        original=context.original,
        unpruned_int8_file=None if unpruned is None else context.profiler.serialize_int8_model(unpruned),
        data=context.data,
        evaluator=context.evaluator,
        task_name=context.trainer.task.name,
        constraints=constraints,
        time_limit=context.time_limit,
        curve=context.curve,
        training_log=context.trainer.log,
        training_seconds=context.trainer.training_seconds,
        training_outcomes=context.training_outcomes,
        notes=context.notes,
    )


def _run_optional_step[T](consequence: str, context: PassContext, step: Callable[[], T]) -> T | None:
    """Return `step()`. If it raises, add a note with `consequence` and the error, and return None."""
    try:
        return step()
    except Exception as error:
        logger.debug("%s", consequence, exc_info=True)
        context.note(f"{consequence}: {summarize_error(error)}")
        return None


def _export_alternatives(quantized: Graph, context: PassContext) -> list[_Int8Export]:
    graphs = _run_optional_step(
        "The other candidates were not exported", context, lambda: context.manager.list_alternatives(quantized, context)
    )
    exports = (
        _run_optional_step("A candidate failed export and was omitted", context, partial(_export_int8, graph, context))
        for graph in graphs or ()
    )
    return [export for export in exports if export is not None]


def _export_first_verified(
    quantized: Graph, alternatives: list[_Int8Export], context: PassContext, deadline: float
) -> _MainExport:
    """Export `quantized`; failing that, the best of `alternatives`; failing that, the unpruned original."""

    def iterate_fallbacks() -> Iterator[tuple[str, Graph]]:
        if alternatives:
            latencies = context.time([other.content for other in alternatives], 2 * context.profiler.timing_seconds)
            files = [other.attach_latency(latency) for other, latency in zip(alternatives, latencies, strict=True)]
            for index in rank_candidates(files, context.constraints):
                yield "the best other candidate", alternatives[index].quantized
        yield "the unpruned original in int8", context.apply(Calibrate(), context.original)

    try:
        return _export_main(quantized, context, deadline)
    except Exception as error:
        logger.debug("Export of the plan's result failed", exc_info=True)
        for description, graph in iterate_fallbacks():
            try:
                main = _export_main(graph, context, deadline)
            except Exception:
                logger.debug("Export of %s failed", description, exc_info=True)
                continue
            context.note(f"The plan's result failed export, so the file is {description}: {summarize_error(error)}")
            return main
        raise


def _replace_if_over_budget(
    main: _MainExport, exports: list[_Int8Export], files: list[MeasuredFile], context: PassContext, deadline: float
) -> tuple[_MainExport, MeasuredFile]:
    """Return `main` and `files[0]`, unless the final timing puts it over the budget and another file meets all limits.

    `files` holds the measurements of `exports`.
    """
    constraints, index = context.constraints, rank_candidates(files, context.constraints)[0]
    budget_ms, best = constraints.latency_ms, files[index]
    if (
        budget_ms is None
        or not best.latency.ms <= budget_ms < files[0].latency.ms
        or not meets_limits(best, constraints)
    ):
        return main, files[0]
    export_best = partial(_export_main, exports[index].quantized, context, deadline)
    if (replacement := _run_optional_step("A faster candidate failed export", context, export_best)) is None:
        return main, files[0]
    context.note("The plan's result was over the latency budget when timed again, so a faster candidate replaced it.")
    return replacement, replacement.int8.attach_latency(best.latency)


def _export_main(quantized: Graph, context: PassContext, deadline: float) -> _MainExport:
    student = quantized.provenance.student
    assert student is not None
    float_model = simplify_onnx(lower_to_onnx(student, context.target, context.export_options))
    float_error = verify_float_model(
        student, _lower_before_nms(student, float_model, context), context, _read_check_inputs(context)
    )
    int8 = _export_int8(quantized, context, is_main=True, stop_time=(time.monotonic() + deadline) / 2)
    return _MainExport(int8, float_model.SerializeToString(), float_error)


def _export_int8(
    quantized: Graph, context: PassContext, is_main: bool = False, stop_time: float = math.inf
) -> _Int8Export:
    student, options = quantized.provenance.student, context.export_options
    assert student is not None
    model = lower_to_onnx(quantized, context.target, options)
    onnx.checker.check_model(model)
    run = create_ort_runner(_lower_before_nms(quantized, model, context), context.target, options)
    sample_count = _MAIN_SIMULATION_SAMPLES if is_main else _ALTERNATIVE_SIMULATION_SAMPLES
    simulation = verify_simulation(quantized, run, context, sample_count, stop_time)
    # The cached score is that of a file without NMS or uint8 frames, and omits the outputs.
    if is_main or options.takes_frames or _has_nms(quantized):
        score = _evaluate_file(context.evaluator, model, run, context)
    else:
        score = context.score(quantized)
    return _Int8Export(quantized, student, model.SerializeToString(), score, simulation)


def _evaluate_file(evaluator: Evaluator, model: onnx.ModelProto, run: Runner, context: PassContext) -> EvaluationResult:
    """Score `model`, with its own NMS if it has one. `run` executes it up to NMS."""
    if _has_nms(context.original) and isinstance(evaluator.metric_task, Detection):
        detect: Any = create_per_sample_runner(model, context.target, context.export_options)
        return evaluator.evaluate_detections(detect)
    return evaluator.evaluate_model(run)


def _evaluate_on_test_set(quantized: Graph, context: PassContext) -> tuple[EvaluationResult, EvaluationResult] | None:
    """Return the scores of the original and of the file on `data.test`, or None if there is no test set."""
    samples, task, target = context.data.test, context.evaluator.task, context.target
    if not samples:
        return None
    run_original = create_ort_runner(lower_to_onnx(context.original, target), target)
    evaluator = Evaluator(samples, task, context.original, run_original)
    if context.has_external_teacher:  # as on the validation set, since the original may be untrained
        teacher = context.trainer.teacher.graph
        run_teacher = create_torch_runner(teacher, context.trainer.device_config)
        teacher_evaluator = Evaluator(samples, task, context.original, run_teacher)
        evaluator.use_external_teacher(teacher_evaluator)
        evaluator = teacher_evaluator if evaluator.labels is None else evaluator
    if (evaluator.labels is None) != (context.evaluator.labels is None):
        raise InputError("only one of the test and validation sets has labels, so the limit does not apply to both.")
    model = lower_to_onnx(quantized, target, context.export_options)
    run = create_ort_runner(_lower_before_nms(quantized, model, context), target, context.export_options)
    return evaluator.original, _evaluate_file(evaluator, model, run, context)


def _read_check_inputs(context: PassContext) -> Sequence[Tensor]:
    return context.evaluator.samples.read_batch(range(min(2, len(context.evaluator.samples)))).inputs


def _has_nms(graph: Graph) -> bool:
    return graph.signature.detector is not None and graph.signature.detector.applies_nms


def _lower_before_nms(graph: Graph, model: onnx.ModelProto, context: PassContext) -> onnx.ModelProto:
    """Return `model` without NMS, for comparisons: one rounding difference can change which boxes NMS keeps."""
    if not _has_nms(graph):
        return model
    return lower_to_onnx(graph, context.target, replace(context.export_options, before_nms=True))


def simplify_onnx(model: onnx.ModelProto) -> onnx.ModelProto:
    result, _ = onnxsim.simplify(model)
    onnx.helper.set_model_props(result, {entry.key: entry.value for entry in model.metadata_props})
    return result
