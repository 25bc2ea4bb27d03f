"""The compile pipeline: capture the model, run the passes, export and build the report."""

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slimc.cache.fingerprint import compute_fingerprint
from slimc.cache.store import Cache
from slimc.data import DataSplits
from slimc.distributed.process_group import ProcessGroup, check_same_inputs
from slimc.driver import data_setup, model_setup
from slimc.driver.export import build_export_options, compute_sustained_load_seconds, export_and_verify
from slimc.driver.preflight import run_preflight
from slimc.driver.preprocessing_check import check_preprocessing
from slimc.driver.run_key import open_journal
from slimc.errors import InputError
from slimc.evaluation.evaluator import Evaluator, Runner, create_torch_runner
from slimc.ir.graph import Graph
from slimc.passes.base import GraphProperty
from slimc.passes.constraints import Constraints
from slimc.passes.context import PassContext
from slimc.passes.int8.autotune import check_implementations
from slimc.passes.manager import PassManager
from slimc.passes.plan_file import resolve_passes
from slimc.passes.profiler import LatencyProfiler
from slimc.passes.quantization.data_free import OutputErrorTask, fit_images_to_batchnorm, get_error_limit
from slimc.passes.rewrites.fold import fold_constants
from slimc.plan import Plan
from slimc.report.builder import build_report
from slimc.report.changed_predictions import render_thumbnails
from slimc.targets.latency.providers import LatencyProvider, MeasuredLatencyProvider, open_latency_provider
from slimc.targets.lowering.onnx_lowering import lower_to_onnx
from slimc.targets.runtime.batch_inference import create_ort_runner
from slimc.targets.spec import Target, resolve_target
from slimc.train.teacher import Teacher
from slimc.train.trainer import Trainer
from slimc.utils.device import DeviceConfig, keep_freed_memory
from slimc.utils.progress import Progress
from slimc.utils.torch_state import isolate_torch_state

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CompileOutputs:
    """The data that a compile produces. `slimc.Result` adds the public methods."""

    report: dict[str, Any]
    int8_onnx: bytes
    float_onnx: bytes
    student: Graph
    thumbnails: dict[int, bytes]  # JPEG files, by validation sample index
    input_files: tuple[Path, ...]
    pareto_files: dict[str, bytes]  # by path relative to the output directory
    is_writer: bool = True  # under torchrun, only rank 0 writes files


def run_compilation(
    process_group: ProcessGroup, model: nn.Module | str | Path, plan: Plan, started: float, fresh: bool
) -> CompileOutputs:
    """Compile `model`. Rank 0 runs the passes; the other ranks only train, and receive its outputs."""
    if not isinstance(plan, Plan):
        raise InputError(f"The plan is a {type(plan).__name__}. Pass a slimc.Plan, such as slimc.Plan(data=...).")
    target = resolve_target(plan.target, plan.threads)
    check_implementations(target.forms)
    passes = resolve_passes(plan.passes)
    if plan.prune and not any(GraphProperty.PRUNED in step.gives for step in passes):
        raise InputError("--prune has no effect in a plan that prunes no channels. Drop it, or use --plan auto.")
    device_config, cache = DeviceConfig.from_name(plan.device), Cache.from_environment()
    logger.debug("Target %s; device %s; passes %s", target.name, device_config.device, [step.name for step in passes])
    keep_freed_memory()
    with (
        isolate_torch_state(),
        open_latency_provider(target, plan.board)
        if process_group.is_leader
        else MeasuredLatencyProvider(target) as latency_provider,  # only rank 0 measures latency
        Progress(plan.seconds, started, plan.progress and process_group.is_leader) as progress,
    ):
        torch.default_generator.manual_seed(plan.seed)
        with progress.announce_if_slow("Loading and checking the model and the data"):
            context, captured, teacher = _build_context(
                model, plan, latency_provider, device_config, progress, process_group
            )
        for step in passes:
            step.check(context)
        device_config = context.trainer.device_config  # the preflight check can disable autocast
        precision = device_config.device.type, device_config.bfloat16, device_config.float16
        data, labels = context.data, context.evaluator.labels
        sizes = len(data.train), len(data.val)
        if process_group.size > 1:
            check_same_inputs(
                process_group, compute_fingerprint(captured.graph, sizes, labels, plan.seed, precision[0])
            )
        if not process_group.is_leader:
            return replace(
                context.trainer.run_worker(lambda step, graph: step.build_loss_terms(graph, context)), is_writer=False
            )
        inputs = (
            captured.graph,
            teacher,
            sizes,
            labels,
            data.preprocessing,
            data.class_names,
            target,
            precision,
            process_group.size,
        )
        with open_journal(plan, data, passes, inputs, cache, progress, fresh) as journal:
            context.trainer.journal = context.profiler.journal = journal
            deadline = plan.seconds - _estimate_export_seconds(plan, data, journal.get_elapsed_seconds())
            quantized = context.manager.run_plan(passes, replace(context, deadline=deadline))
            seconds_left = plan.seconds - journal.get_elapsed_seconds()
        # The journal is closed, so the final measurements are never replayed.
        export_result = export_and_verify(quantized, context, time.monotonic() + seconds_left)
        input_files = list_input_files(model, plan)
        report = build_report(export_result, plan, captured.shape_origin, progress.elapsed, input_files)
        thumbnail_images = render_thumbnails(
            report["accuracy"]["changed"],
            context.evaluator,
            data,
            export_result.score,
            context.original.signature.input_shapes[0],
        )
    files = export_result.int8_file, export_result.float_file
    return process_group.broadcast_object(
        CompileOutputs(report, *files, export_result.student, thumbnail_images, input_files, export_result.pareto_files)
    )


def _estimate_export_seconds(plan: Plan, data: DataSplits, loading_seconds: float) -> float:
    """Return the seconds to reserve for export, which repeats the work of loading and evaluation on a smaller model."""
    board_seconds = compute_sustained_load_seconds(plan.seconds) if plan.board else 0
    sample_ratio = 1 + len(data.test or ()) / len(data.val)  # export also scores the test split
    return min(0.25 * plan.seconds, 3 + 0.5 * sample_ratio * loading_seconds) + board_seconds


def _compute_timing_seconds(plan: Plan) -> float:
    """Return how long to time one candidate."""
    return min(0.5, max(0.05, plan.seconds / 1500))


def list_input_files(model: object, plan: Plan) -> tuple[Path, ...]:
    """Return the input paths, which saving the result must not overwrite."""
    inputs = model, plan.passes, plan.teacher
    return tuple(Path(path).expanduser().absolute() for path in inputs if isinstance(path, str | Path))


def _create_float32_runner(graph: Graph, target: Target, device_config: DeviceConfig) -> Runner:
    """Return a float32 runner for `graph`. On a CPU it uses onnxruntime, which is about twice as fast as PyTorch."""
    if device_config.device.type != "cpu":
        return create_torch_runner(graph, device_config)
    return create_ort_runner(lower_to_onnx(graph, target), target)


def _build_context(
    model: nn.Module | str | Path,
    plan: Plan,
    latency_provider: LatencyProvider,
    device_config: DeviceConfig,
    progress: Progress,
    process_group: ProcessGroup,
) -> tuple[PassContext, model_setup.CapturedModel, Graph]:
    """Return the pass context, the captured model and the teacher graph."""
    captured = model_setup.load_and_capture_model(model, plan)
    graph, notes = captured.graph, [*filter(None, [device_config.fallback_note]), *captured.loaded.notes]
    data, task = data_setup.load_data_and_task(captured, plan, notes)
    teacher = None if plan.teacher is None else model_setup.load_and_capture_teacher(captured, plan, notes)
    data = check_preprocessing(teacher or graph, captured.loaded, data, task, plan)
    options = build_export_options(graph, data, plan)
    folded = fold_constants(graph.copy()).recompile_and_infer_shapes()
    if data_free := data.kind == "synthetic":
        data = fit_images_to_batchnorm(graph, data)
    preflight = run_preflight(graph, teacher, data, task, latency_provider.target, options, device_config)
    device_config = preflight.device_config
    notes += preflight.notes
    evaluation_task = OutputErrorTask.from_graph(graph) if data_free else task
    evaluator = Evaluator(
        data.val, evaluation_task, graph, _create_float32_runner(folded, latency_provider.target, device_config)
    )
    if teacher is None:
        data_setup.check_baseline_accuracy(evaluator, graph)
    else:  # the student may be untrained, so check the teacher's accuracy instead
        folded = fold_constants(teacher).recompile_and_infer_shapes()
        # Run in PyTorch, since the teacher need not be exportable.
        teacher_evaluator = Evaluator(data.val, evaluation_task, folded, create_torch_runner(folded, device_config))
        data_setup.check_baseline_accuracy(teacher_evaluator, folded, "teacher")
        if evaluator.labels is None:
            evaluator = teacher_evaluator
            notes.append("Without labels, agreement is measured with the teacher, not with the original.")
        else:
            evaluator.use_external_teacher(teacher_evaluator)
            notes.append(f"The teacher scores {teacher_evaluator.original.accuracy:.1f}.")

    progress.log_message(f"{captured.format_description()}; {task.name}")
    for note in (*notes, *data.notes):
        progress.log_message(note)
    if evaluator.original.accuracy is not None:
        progress.log_message(
            f"The original scores {evaluator.original.accuracy:.1f} on {len(evaluator.samples)} validation samples"
        )

    unlabelled_limit = (
        get_error_limit(graph, task) if data_free else plan.compute_disagreement_limit(task.disagreement_per_point)
    )
    limit = unlabelled_limit if evaluator.labels is None else plan.max_drop
    trainer = Trainer(
        Teacher(folded, data.train, task, device_config),
        task,
        device_config,
        progress,
        notes,
        process_group=process_group,
    )
    context = PassContext(
        original=preflight.graph,
        data=data,
        constraints=Constraints(
            limit,
            next(iter(plan.latency_budgets), None),
            plan.percentile,
            plan.prune,
            plan.keep_resolution,
            *plan.parse_size_budgets(),
            max_class_drop=plan.max_class_drop,
            other_latency_budgets=plan.latency_budgets[1:],
        ),
        manager=PassManager(plan.on_interrupt if process_group.size == 1 else None),
        profiler=LatencyProfiler(
            latency_provider, options, plan.percentile, _compute_timing_seconds(plan), trainer.journal, progress, notes
        ),
        trainer=trainer,
        evaluator=evaluator,
        progress=progress,
        seed=plan.seed,
        time_limit=plan.seconds,
        deadline=plan.seconds,
        notes=notes,
        has_external_teacher=plan.teacher is not None,
    )
    return context, captured, folded
