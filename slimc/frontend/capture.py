"""Capture of a module into the IR, verified against the module's outputs."""

import copy
import logging
import math
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from slimc.data.factory import MAX_SAMPLE_VALUES
from slimc.errors import InputError
from slimc.frontend.converter import Converter, FunctionalizationRequiredError
from slimc.frontend.detectors import DetectorAdapter
from slimc.frontend.file_format import summarize_exception
from slimc.frontend.inline_regions import inline_regions
from slimc.frontend.per_sample import PerSampleConverter, mixes_samples
from slimc.frontend.rules import RULES
from slimc.frontend.simplify import simplify_graph
from slimc.frontend.ssd import SsdAdapter, is_ssd, reject_unsupported_detector
from slimc.frontend.yolo import YoloAdapter, is_yolo, unwrap_yolo
from slimc.ir.graph import Graph, Signature
from slimc.ir.nodes import Shape
from slimc.ir.verify import EXACT_TOLERANCE, compute_relative_error
from slimc.utils.log_suppression import suppress_logs

logger = logging.getLogger(__name__)


def capture_model(model: nn.Module, input_shapes: Sequence[Shape]) -> Graph:
    """Return the eval-mode graph of `model` in normal form. Only a copy of `model` is run."""
    for size in input_shapes:
        if len(size) < 2 or min(size) < 1 or math.prod(size) > MAX_SAMPLE_VALUES:
            raise InputError(
                f"Input shape {_format_shapes([size])} is not usable: give the batch size and then the other sizes, "
                "all "
                f"positive and at most {MAX_SAMPLE_VALUES:,} elements in total, such as --input-shape 1,3,224,224."
            )
    model = _copy_model(unwrap_yolo(model))
    if is_yolo(model):
        return _capture_detector(YoloAdapter(model, input_shapes[0][2:]), input_shapes)
    if is_ssd(model):
        return _capture_detector(SsdAdapter(model), input_shapes)
    reject_unsupported_detector(model)
    return _capture_module(model, input_shapes)


def _capture_detector(adapter: DetectorAdapter, input_shapes: Sequence[Shape]) -> Graph:
    graph = adapter.append_decoding(_capture_module(adapter, input_shapes))
    image = torch.rand(graph.signature.input_shapes[0], generator=torch.Generator().manual_seed(0))
    if not adapter.compute_decoding_error(graph, image) <= 10 * EXACT_TOLERANCE:
        raise InputError(
            f"This {type(adapter.original).__name__} decodes its boxes or scores differently from the library "
            "implementation. "
            "Wrap it in a module that returns its outputs before NMS, and compile that."
        )
    return graph


def _capture_module(model: nn.Module, input_shapes: Sequence[Shape]) -> Graph:
    """Return a graph that computes, for each sample of any batch, what `model` computes for that sample alone."""
    batched_run = _try_batch_of_two(model, input_shapes)
    fixes_batch = batched_run is None
    inputs, expected = batched_run or _run_in_domain(model, _generate_inputs(input_shapes))
    sample = [x[:1].clone() for x in inputs]
    signature = _build_signature(expected, input_shapes, fixes_batch)

    def capture_per_sample() -> Graph:
        sample_outputs = _run_model(model, sample)
        converter = _convert_model(model, sample, lambda program: PerSampleConverter(program, RULES, sample))
        return _build_graph(converter, _build_signature(sample_outputs, input_shapes, True), sample, sample_outputs)

    if not fixes_batch and _model_mixes_samples(model, sample):
        logger.debug("The model mixes the samples of a batch; capturing it at batch size 1")
        return capture_per_sample()
    try:
        converter = _convert_model(model, inputs, lambda program: Converter(program, RULES, len(inputs[0])))
        return _build_graph(converter, signature, inputs, expected)
    except InputError as error:
        logger.debug("Batched capture failed; capturing at batch size 1: %s", error)
        with suppress(InputError):
            return capture_per_sample()
        raise


def _try_batch_of_two(model: nn.Module, input_shapes: Sequence[Shape]) -> tuple[list[Tensor], Any] | None:
    """Return the inputs and the result at batch size 2. After a failure, return None, which frees its tensors."""
    try:
        return _run_in_domain(model, _generate_inputs([(2, *size[1:]) for size in input_shapes]))
    except InputError as error:
        logger.debug("Batch size 2 failed; capturing at batch size %d: %s", input_shapes[0][0], str(error))
        return None


def _generate_inputs(shapes: Sequence[Shape]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(size, generator=generator) for size in shapes]


def _run_in_domain(model: nn.Module, inputs: list[Tensor]) -> tuple[list[Tensor], Any]:
    """Return `inputs`, mapped into 0..1 if `model` is not finite for them, and the result of `model`."""
    result = _run_model(model, inputs)
    _build_output_layout(result, (), [])  # rejects values that are not tensors
    if all(output.isfinite().all() for output in _flatten_outputs(result)):
        return inputs, result
    inputs = [x.sigmoid() for x in inputs]
    return inputs, _run_model(model, inputs)


def _model_mixes_samples(model: nn.Module, sample: list[Tensor]) -> bool:
    try:
        return mixes_samples(lambda *inputs: _flatten_outputs(_run_model(model, list(inputs))), sample)
    except InputError:  # the model does not run at batch size 1
        return False
    except ValueError:  # the number of outputs depends on the batch size
        return True


def _build_signature(expected: Any, input_shapes: Sequence[Shape], fixes_batch: bool) -> Signature:
    """Validate `expected`, the model's return value, and return a signature without input names."""
    names: list[str] = []
    layout = _build_output_layout(expected, (), names)
    if not names:
        raise InputError("The model returns no tensor. Return its results from `forward`.")
    if not all(output.isfinite().all() for output in _flatten_outputs(expected)):
        raise InputError("The model's output is NaN or infinite for a random input. Check its weights.")
    return Signature((), tuple((1, *size[1:]) for size in input_shapes), tuple(names), layout, fixes_batch)


def _convert_model(
    model: nn.Module, inputs: list[Tensor], convert: Callable[[ExportedProgram], Converter]
) -> Converter:
    try:
        return convert(inline_regions(_export_program(model, inputs)))
    except FunctionalizationRequiredError:
        logger.debug("The program has an aliased in-place operator or a subgraph; functionalizing it")
        with suppress_logs():  # export again: inlining modified the first program
            return convert(_export_program(model, inputs).run_decompositions({}))


def _build_graph(converter: Converter, signature: Signature, inputs: list[Tensor], expected: Any) -> Graph:
    input_names = tuple(str(node.target) for node in converter.graph.find_nodes(op="placeholder"))
    signature = replace(
        signature,
        input_names=input_names,
        output_names=tuple(f"{name}_out" if name in input_names else name for name in signature.output_names),
        fixes_batch=signature.fixes_batch or not converter.dynamic_batch,
    )
    return _simplify_and_verify(Graph(converter.build_module(), signature), inputs, _flatten_outputs(expected))


def _is_copyable(value: object, memo: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, dict(memo))
    except Exception:  # `__reduce__` and `__deepcopy__` can raise any exception
        return False
    return True


def _copy_model(model: nn.Module) -> nn.Module:
    """Return a float32 copy in eval mode. It shares the attributes that cannot be copied, such as imported modules."""
    layers = list(nn.Module.modules(model))  # an attribute named `modules` may shadow the method
    attributes = [value for layer in layers for value in vars(layer).values()]
    # deepcopy rejects non-leaf tensors, which weight_norm and pruning hooks store on modules
    memo: dict[int, Any] = {id(v): v.detach() for v in attributes if isinstance(v, Tensor) and not v.is_leaf}
    try:
        model = copy.deepcopy(model, dict(memo))
    except Exception as error:
        logger.debug("deepcopy failed; sharing the attributes that cannot be copied: %s", error)
        shallow_memo = memo | {id(layer): layer for layer in layers}
        model = copy.deepcopy(model, memo | {id(v): v for v in attributes if not _is_copyable(v, shallow_memo)})
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = getattr(model, "_orig_mod", None) or model.module  # type: ignore[assignment]
    model = model.to("cpu", torch.float32)
    return type(model).train(model, False)  # an exported program overrides `train` to raise


def _format_shapes(shapes: Sequence[Sequence[int]]) -> str:
    return " and ".join(",".join(map(str, size)) for size in shapes)


def _run_model(model: nn.Module, inputs: list[Tensor]) -> Any:
    try:
        with torch.no_grad():
            return model(*(tensor.clone() for tensor in inputs))
    except Exception as error:
        raise InputError(
            f"The model does not run on input shape {_format_shapes([x.shape for x in inputs])} "
            f"({summarize_exception(error)}). "
            "Set the shape with --input-shape, once for each input (in Python, example_inputs)."
        ) from error


def _export_program(model: nn.Module, inputs: list[Tensor]) -> ExportedProgram:
    sizes = torch.export.ShapesCollection()
    for tensor in inputs:
        sizes[tensor] = {0: Dim.AUTO}
    try:
        with suppress_logs(), torch.no_grad():
            return torch.export.export(model, tuple(inputs), dynamic_shapes=sizes)
    except Exception as error:
        torch_directory = str(Path(torch.__file__).parent)
        frames = [
            f for f in traceback.extract_tb(error.__traceback__)[1:] if not f.filename.startswith(torch_directory)
        ]
        location = f" at {frames[-1].filename}:{frames[-1].lineno} (`{frames[-1].line}`)" if frames else ""
        if isinstance(error, GuardOnDataDependentSymNode):
            raise InputError(
                f"The model's control flow depends on its input's values{location}, so it has no static graph. "
                "Use torch.where, or compile the part of the model that has no such branch."
            ) from error
        raise InputError(
            f"torch.export cannot capture the model{location} ({summarize_exception(error)}). "
            "Rewrite that line with tensor operators, or compile the part of the model before it."
        ) from error


def _build_output_layout(value: Any, path: tuple[str, ...], names: list[str]) -> Any:
    """Return the structure of `value` with each tensor replaced by its index, and append its name to `names`."""
    if isinstance(value, Tensor):
        parts = ("output", *path) if not path or path[0].isdigit() else path
        name = re.sub(r"\W", "_", "_".join(parts))
        names.append(name if name not in names else f"{name}_{len(names)}")
        return len(names) - 1
    if isinstance(value, Mapping):
        return {str(key): _build_output_layout(item, (*path, str(key)), names) for key, item in value.items()}
    if isinstance(value, list | tuple):
        keys = getattr(value, "_fields", range(len(value)))
        return [_build_output_layout(item, (*path, str(key)), names) for key, item in zip(keys, value, strict=True)]
    if value is not None:
        raise InputError(
            f"The model returns a {type(value).__name__}. Return tensors, or dicts, lists and tuples of them."
        )
    return None


def _flatten_outputs(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor) or value is None:
        return [] if value is None else [value]
    return [
        leaf for item in (value.values() if isinstance(value, Mapping) else value) for leaf in _flatten_outputs(item)
    ]


def _simplify_and_verify(graph: Graph, inputs: list[Tensor], expected: list[Tensor]) -> Graph:
    try:
        graph = simplify_graph(graph.recompile_and_infer_shapes())
        # Training varies the batch size, so verify a fixed-batch model on a larger batch.
        repeats = 2 if graph.signature.fixes_batch else 1
        with torch.no_grad():
            outputs = graph(*(torch.cat([x] * repeats) for x in inputs))
        rows = [
            output.flatten()[-expected_output.numel() :]
            for output, expected_output in zip(outputs, expected, strict=True)
        ]
        error = compute_relative_error(rows, [expected_output.flatten() for expected_output in expected])
        if graph.signature.fixes_batch and mixes_samples(graph, [x[:1] for x in inputs]):
            error = math.inf
    except (RuntimeError, IndexError, ValueError) as failure:
        raise InputError(
            f"The model only works at batch size {len(inputs[0])} ({summarize_exception(failure)}). "
            "Take the batch size from the input in `forward`; export a program with a dynamic batch dimension."
        ) from failure
    if not error <= 10 * EXACT_TOLERANCE:
        raise InputError(
            f"The captured graph differs from the model by {error:.2g} of the output's range: the model is random, "
            "keeps state or mixes samples in eval mode. Pass `self.training` to dropout; export in eval mode."
        )
    return graph
