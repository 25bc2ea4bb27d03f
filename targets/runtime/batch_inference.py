"""Inference on batches of tensors with onnxruntime, one sample at a time as in deployment."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import torch
from torch import Tensor

from slimc.targets.lowering.onnx_lowering import ExportOptions
from slimc.targets.runtime.sessions import open_evaluation_session
from slimc.targets.spec import Target


def build_input_feed(
    model: onnx.ModelProto, inputs: Sequence[Tensor], options: ExportOptions | None = None
) -> dict[str, np.ndarray]:
    """Map the input names of `model` to `inputs`, converted to uint8 frames if `options.takes_frames`."""
    if options is not None and options.takes_frames:
        inputs = [options.to_frames(inputs[0])]
    return {model_input.name: x.contiguous().numpy() for model_input, x in zip(model.graph.input, inputs, strict=True)}


def create_per_sample_runner(
    model: onnx.ModelProto, target: Target, options: ExportOptions | None = None
) -> Callable[[Sequence[Tensor]], list[tuple[Tensor, ...]]]:
    """Return a function from a batch to a list of per-sample outputs, whose shapes may differ."""
    session = open_evaluation_session(model.SerializeToString(), target)

    def run(inputs: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        def run_sample(row: int) -> tuple[Tensor, ...]:
            outputs = session.run(None, build_input_feed(model, [x[row : row + 1] for x in inputs], options))
            return tuple(torch.from_numpy(np.atleast_1d(output)) for output in outputs)

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(pool.map(run_sample, range(len(inputs[0]))))

    return run


def create_ort_runner(
    model: onnx.ModelProto, target: Target, options: ExportOptions | None = None
) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """Return a function from a batch to outputs concatenated along the batch axis."""
    run = create_per_sample_runner(model, target, options)
    return lambda inputs: [torch.cat(parts) for parts in zip(*run(inputs), strict=True)]
