"""Teacher caches for detection, segmentation and CTC, which avoid a forward pass for each augmented image."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from slimc.data.augmentation import IDENTITY_SLOT, UNCACHED_SLOT, Augmentation, AugmentationParams
from slimc.evaluation.evaluator import compute_batch_size
from slimc.evaluation.head_maps import compute_pooling_factor, downsample_feature_map
from slimc.ir.graph import Graph
from slimc.ir.nodes import get_first_input, get_kwarg, get_shape
from slimc.ir.ops import spatial
from slimc.train.inference import create_inference_runner, get_batch_axis
from slimc.utils.device import DeviceConfig

type TeacherTargets = tuple[list[Tensor], list[Tensor]]  # the teacher's outputs and head input maps
_MAX_CACHED_VIEWS = 2048  # over all images; a larger cache would take most of a compile to fill
_MAX_SLOT_COUNT = 12
_BATCH_ELEMENTS = 2**19  # small, since a step may have only one cache miss


class _OutputCache:
    """Caches the teacher's outputs and head input maps by key, up to `capacity_bytes`.

    A key determines the image, so cache hits change the run time and not the targets. A key of None is not cached.
    """

    def __init__(
        self,
        graph: Graph,
        outputs: Sequence[Node],
        maps: Sequence[Node],
        device_config: DeviceConfig,
        capacity_bytes: int,
    ) -> None:
        nodes = [*outputs, *maps]
        self._run = create_inference_runner(graph, nodes, device_config, compute_batch_size(graph, 8, _BATCH_ELEMENTS))
        self._output_count, self._capacity_bytes = len(outputs), capacity_bytes
        self.entries: dict[object, list[Tensor]] = {}
        self._batch_axes = list(map(get_batch_axis, nodes))

    def get_or_compute(
        self, keys: Sequence[object], images: Tensor, convert_output: Callable[[Tensor], Tensor]
    ) -> TeacherTargets:
        rows = [self.entries.get(key) for key in keys]
        if missing_rows := [row_index for row_index, row in enumerate(rows) if row is None]:
            values = list(self._run([images[missing_rows]]))
            values = [
                *map(convert_output, values[: self._output_count]),
                *(downsample_feature_map(x).bfloat16() for x in values[self._output_count :]),
            ]
            columns = (x.chunk(len(missing_rows), axis) for x, axis in zip(values, self._batch_axes, strict=True))
            for row_index, *parts in zip(missing_rows, *columns, strict=True):
                rows[row_index] = row = [part.clone() for part in parts]
                size = sum(part.nbytes for part in row)
                if keys[row_index] is not None and (len(self.entries) + 1) * size <= self._capacity_bytes:
                    self.entries[keys[row_index]] = row
        concatenated = (
            torch.cat(parts, axis) for axis, *parts in zip(self._batch_axes, *filter(None, rows), strict=True)
        )
        values = [x.float() if x.is_floating_point() else x for x in concatenated]
        return values[: self._output_count], values[self._output_count :]


class FixedViewCache:
    """Caches the targets for `slot_count` fixed views of each image. A minority of samples are uncached views."""

    def __init__(
        self, graph: Graph, maps: Sequence[Node], image_count: int, device_config: DeviceConfig, capacity_bytes: int
    ) -> None:
        self.cache = _OutputCache(graph, graph.outputs, maps, device_config, capacity_bytes)
        size = sum(4 * math.prod(get_shape(node)) for node in graph.outputs)
        size += sum(2 * math.prod(get_shape(node)) // compute_pooling_factor(get_shape(node)[2:]) ** 2 for node in maps)
        self.slot_count = max(2, min(_MAX_SLOT_COUNT, min(_MAX_CACHED_VIEWS, capacity_bytes // size) // image_count))

    @staticmethod
    def resolve_slots(
        indices: Sequence[int], augmentation_params: AugmentationParams, augmentation: Augmentation
    ) -> AugmentationParams:
        """Return `augmentation_params` with each row that names a slot replaced by that slot's fixed parameters."""
        assert augmentation_params.slots is not None
        single, resolved = replace(augmentation, slot_count=0), []
        for row, (index, slot) in enumerate(zip(indices, augmentation_params.slots.tolist(), strict=True)):
            generator = torch.Generator().manual_seed(index * _MAX_SLOT_COUNT + max(slot, 0))
            if slot == IDENTITY_SLOT:
                resolved.append(replace(single, flips=False).sample_params(1, generator, strength=0))
            else:
                resolved.append(
                    augmentation_params.select_rows([row])
                    if slot == UNCACHED_SLOT
                    else single.sample_params(1, generator)
                )
        return replace(AugmentationParams.concatenate_rows(resolved), slots=augmentation_params.slots)

    def compute_targets(
        self,
        indices: Sequence[int],
        augmentation_params: AugmentationParams | None,
        original_images: Tensor,
        augmented_images: Tensor,
    ) -> TeacherTargets:
        slots = [IDENTITY_SLOT if augmentation_params is None else UNCACHED_SLOT] * len(indices)
        slots = (
            slots
            if augmentation_params is None or augmentation_params.slots is None
            else augmentation_params.slots.tolist()
        )
        keys = [None if slot == UNCACHED_SLOT else (index, slot) for index, slot in zip(indices, slots, strict=True)]
        return self.cache.get_or_compute(keys, augmented_images, lambda x: x)


class CroppedOutputCache:
    """Caches the targets of each unaugmented image, and crops and flips them with the image."""

    slot_count = 0

    def __init__(self, graph: Graph, maps: Sequence[Node], device_config: DeviceConfig, capacity_bytes: int) -> None:
        self._sizes = [get_shape(node)[2:] for node in graph.outputs]
        self.cache = _OutputCache(
            graph, list(map(_skip_final_resize, graph.outputs)), maps, device_config, capacity_bytes
        )

    def compute_targets(
        self,
        indices: Sequence[int],
        augmentation_params: AugmentationParams | None,
        original_images: Tensor,
        augmented_images: Tensor,
    ) -> TeacherTargets:
        outputs, maps = self.cache.get_or_compute(indices, original_images, Tensor.bfloat16)
        pairs = zip(outputs, self._sizes, strict=True)
        if augmentation_params is None:
            return [F.interpolate(x, size, mode="bilinear") for x, size in pairs], maps
        return [augmentation_params.warp_maps(x, size) for x, size in pairs], [
            augmentation_params.warp_maps(x, x.shape[2:]) for x in maps
        ]


def _skip_final_resize(output: Node) -> Node:
    """Return the input of a final bilinear resize, or else `output`.

    Cropping repeats that resize, so the smaller tensor can be cached.
    """
    plain = output.target is spatial.resize and "linear" in get_kwarg(output, "mode")
    return get_first_input(output) if plain and not get_kwarg(output, "align_corners") else output
