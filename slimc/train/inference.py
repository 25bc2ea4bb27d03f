"""Runs the layers that are not trained: the teacher, and a student's frozen layers."""

import logging
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.fx import Node

from slimc.ir.graph import Graph, Signature
from slimc.ir.nodes import get_shape
from slimc.ir.ops import opaque
from slimc.ir.quantization import is_quantized
from slimc.ir.subgraph import extract_subgraph, find_input_resize
from slimc.targets.lowering.onnx_lowering import lower_to_onnx
from slimc.targets.runtime.batch_inference import create_per_sample_runner
from slimc.targets.spec import resolve_target
from slimc.utils.device import DeviceConfig

logger = logging.getLogger(__name__)

type Runner = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def get_batch_axis(node: Node) -> int:
    """Return 1 for a time-major value, otherwise 0."""
    return int(get_shape(node)[0] > 1)


def create_inference_runner(
    graph: Graph, outputs: Sequence[Node], device_config: DeviceConfig, fixed_batch_size: int | None = None
) -> Runner:
    """Return a function from a batch of inputs to the values of `outputs`, whose layers must be in eval mode.

    The weights must not change after the first call. A graph with an input resize also takes images of the resized
    size. With `fixed_batch_size`, a sample's values are bit-identical in every batch, so they can be cached.
    """
    module, resize = extract_subgraph(graph, graph.inputs, outputs), find_input_resize(graph)
    # In float32 on a CPU, onnxruntime's fused kernels are faster than PyTorch's.
    uses_onnxruntime = device_config.device.type == "cpu" and not device_config.bfloat16 and not is_quantized(graph)

    @cache
    def get_ort_runner(is_resized: bool) -> Runner | None:
        return _create_ort_runner(graph, [resize] if resize and is_resized else graph.inputs, outputs)

    @torch.no_grad()
    def run(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        is_resized = inputs[0].shape[1:] != get_shape(graph.inputs[0])[1:]
        if uses_onnxruntime and (run_ort := get_ort_runner(is_resized)):
            return device_config.move_tensors(run_ort(inputs))
        with device_config.autocast():
            if fixed_batch_size is None:
                return module(*inputs)
            (images,) = inputs
            batches = list(map(module, device_config.split_padded_batches(images, fixed_batch_size)))
        return [
            torch.cat(parts, axis).narrow(axis, 0, len(images))
            for axis, *parts in zip(map(get_batch_axis, outputs), *batches, strict=True)
        ]

    return run


def _create_ort_runner(graph: Graph, inputs: Sequence[Node], outputs: Sequence[Node]) -> Runner | None:
    """Return a runner that computes one sample at a time, or None if onnxruntime cannot compute `outputs` that way."""
    signature = Signature(
        tuple(f"input_{index}" for index in range(len(inputs))),
        tuple(map(get_shape, inputs)),
        tuple(f"output_{index}" for index in range(len(outputs))),
        list(range(len(outputs))),
    )
    subgraph = Graph(extract_subgraph(graph, inputs, outputs), signature)
    if subgraph.find_function_nodes(opaque.call):  # these need PyTorch's exporter, which takes seconds
        return None
    for placeholder, node in zip(subgraph.inputs, inputs, strict=True):
        placeholder.meta.update(node.meta)
    subgraph.mark_batch_axes()
    if any(sum(node.meta["batch_axes"]) != 1 for node in subgraph.outputs):
        return None
    axes, target = [node.meta["batch_axes"].index(True) for node in subgraph.outputs], resolve_target("host", 1)
    # With the batch merged into another axis, the order of the samples along it is unknown.
    if any(get_shape(node)[axis] != 1 for node, axis in zip(outputs, axes, strict=True)):
        return None
    try:
        run = create_per_sample_runner(lower_to_onnx(subgraph, target), target)
    except Exception as error:  # a teacher need not be exportable, and onnxruntime's errors have no common base class
        logger.debug("Running %s in PyTorch, since onnxruntime cannot: %s", outputs, error)
        return None
    return lambda batch: [torch.cat(parts, axis) for axis, *parts in zip(axes, *run(batch), strict=True)]
