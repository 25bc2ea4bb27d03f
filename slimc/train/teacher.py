"""The teacher model: runs in eval mode without autograd, and caches its results per image where possible."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import batched
from operator import or_
from typing import Any

import torch
from torch import Tensor

from slimc.data import Samples
from slimc.data.augmentation import AUGMENTATION_LEVELS, NO_AUGMENTATION, Augmentation, AugmentationParams
from slimc.evaluation.evaluator import compute_batch_size
from slimc.evaluation.head_maps import downsample_feature_map
from slimc.evaluation.tasks import Classification, Outputs, Task
from slimc.ir.graph import Graph, is_feature_map
from slimc.ir.nodes import get_shape
from slimc.ir.ops import spatial
from slimc.ir.subgraph import extract_subgraph, find_input_resize, find_pooled_feature_map, get_internal_resolution
from slimc.train.dense_teacher_cache import CroppedOutputCache, FixedViewCache
from slimc.train.device_sample_cache import DeviceSampleCache
from slimc.train.inference import Runner, create_inference_runner
from slimc.utils.device import DeviceConfig

logger = logging.getLogger(__name__)

CACHE_BYTES = 2**29
_MIN_AUGMENTED_AGREEMENT = 0.9
_AUGMENTATION_TEST_BATCH_SIZE = 8
_MIN_UNANIMOUS_SAMPLES = 24  # at the minimum agreement, all of this many samples agree with a probability of 8%
_AUGMENTATION_TEST_ELEMENTS = 2**22


@dataclass(frozen=True)
class DistillationBatch:
    """The student's inputs for one batch, with the labels and the teacher's targets."""

    inputs: tuple[Tensor, ...]
    labels: Tensor | None
    outputs: Outputs = ()
    last_map: Tensor | None = None
    features: dict[str, Tensor] = field(default_factory=dict)  # keyed by teacher node name
    head_maps: Sequence[Tensor] = ()  # one for each node of `Teacher.head_maps`
    source_labels: Tensor | None = None  # as read: on the CPU, not augmented, and also if the task cannot train on them


class Teacher:
    """Computes distillation targets for batches of `samples`.

    For a classifier that pools its last feature map, that map is cached per image, and cropping it approximates running
    the teacher on the cropped image. Detection, segmentation and CTC models use the caches in
    `slimc.train.dense_teacher_cache`.
    """

    def __init__(
        self, graph: Graph, samples: Samples, task: Task, device_config: DeviceConfig, cache: bool = True
    ) -> None:
        self.graph, self.samples, self._task, self._device_config = graph.copy(), samples, task, device_config
        device_config.move_module(self.graph.module).requires_grad_(False)
        self._reader = DeviceSampleCache(samples, device_config, device_config.compute_cache_bytes())
        self._last_map_node = find_pooled_feature_map(self.graph)
        self._has_single_image_input = len(graph.inputs) == 1 and is_feature_map(graph.inputs[0])
        self.cache_enabled = cache
        self.caches_last_map = (
            cache and self._last_map_node is not None and samples.repeatable and self._has_single_image_input
        )
        self.cache_entries: dict[Any, list[Tensor]] = {}  # keyed by sample index, or by (sample index, slot)
        self._runners: dict[tuple[str, ...], Runner] = {}  # keyed by the requested features
        if self._last_map_node is not None:
            batch_size = compute_batch_size(self.graph, 8) if self._has_single_image_input else None
            self._run_backbone = create_inference_runner(self.graph, [self._last_map_node], device_config, batch_size)
            self._head = extract_subgraph(self.graph, [self._last_map_node], self.graph.outputs)
        self.head_maps = list(dict.fromkeys(task.find_head_maps(self.graph)))
        self._dense_cache: FixedViewCache | CroppedOutputCache | None = None
        if task.candidate_augmentations and samples.repeatable and self._has_single_image_input:
            capacity_bytes = CACHE_BYTES if cache else 0
            self._dense_cache = (
                CroppedOutputCache(self.graph, self.head_maps, device_config, capacity_bytes)
                if task.is_crop_equivariant(self.graph)
                else FixedViewCache(self.graph, self.head_maps, len(samples), device_config, capacity_bytes)
            )
            self.cache_entries = self._dense_cache.cache.entries

    @cached_property
    def augmentation(self) -> Augmentation:
        if not (self._has_single_image_input and self.samples.repeatable):  # the user's transforms already augment
            return NO_AUGMENTATION
        if self._task.user_loss is not None and self.samples.labelled and not self._task.supports_augmented_labels:
            return NO_AUGMENTATION
        if self._dense_cache is not None:
            augmentations = self._select_augmentations()
            logger.debug("Augmentations that preserve the teacher's predictions: %s", augmentations)
            return (
                replace(reduce(or_, augmentations), slot_count=self._dense_cache.slot_count)
                if augmentations
                else NO_AUGMENTATION
            )
        if not isinstance(self._task, Classification):
            return Augmentation(0.7)
        generator = torch.Generator().manual_seed(0)
        count = compute_batch_size(self.graph, 128, 2**23)
        indices = torch.randperm(len(self.samples), generator=generator)[:count].tolist()
        for level in AUGMENTATION_LEVELS:
            if self._preserves_classes(level, indices, generator):
                logger.debug("Selected %s", level)
                return level
        logger.debug("Augmentation is disabled: every level changes the teacher's predictions")
        return NO_AUGMENTATION

    @torch.no_grad()
    def _preserves_classes(self, level: Augmentation, indices: Sequence[int], generator: torch.Generator) -> bool:
        """Return whether the teacher keeps its predictions under `level`, reading only as many samples as needed."""
        sample_count, changed_count = 0, 0.0
        for part in batched(indices, _AUGMENTATION_TEST_BATCH_SIZE, strict=False):
            unaugmented = self.compute_targets(part, None, self.graph)
            batch = self._augment_batch(unaugmented, level.sample_params(len(part), generator), self.graph)
            agreements = self._task.compute_sample_agreement(self._run_uncached(batch, ()).outputs, unaugmented.outputs)
            sample_count, changed_count = sample_count + len(part), changed_count + float((1 - agreements).sum())
            if changed_count > (1 - _MIN_AUGMENTED_AGREEMENT) * len(indices):
                return False
            if sample_count >= _MIN_UNANIMOUS_SAMPLES and not changed_count:
                break
        return True

    @torch.no_grad()
    def _select_augmentations(self) -> list[Augmentation]:
        """Return the task's `candidate_augmentations` under which the teacher's predictions are stable."""
        generator = torch.Generator().manual_seed(0)
        count = compute_batch_size(self.graph, 16 if self._task.dense_prediction else 128, _AUGMENTATION_TEST_ELEMENTS)
        indices = torch.randperm(len(self.samples), generator=generator)[:count].tolist()
        unaugmented, size = self.compute_targets(indices, None, self.graph), get_shape(self.graph.inputs[0])[2:]
        selected = []
        for augmentation in self._task.candidate_augmentations:
            augmentation_params = augmentation.sample_params(len(indices), generator)
            augmentation_params = replace(
                augmentation_params, flipped=torch.full_like(augmentation_params.flipped, augmentation.flips)
            )
            augmented = self._run_uncached(self._augment_batch(unaugmented, augmentation_params, self.graph), ())
            if self._task.is_robust_to_augmentation(augmented.outputs, unaugmented.outputs, augmentation_params, size):
                selected.append(augmentation)
        return selected

    @torch.no_grad()
    def load_batch(
        self, indices: Sequence[int], augmentation_params: AugmentationParams | None, student: Graph
    ) -> DistillationBatch:
        """Load and augment the samples at `indices` without running the teacher."""
        return self._augment_batch(self._read_batch(indices), augmentation_params, student)

    @torch.no_grad()
    def compute_targets(
        self,
        indices: Sequence[int],
        augmentation_params: AugmentationParams | None,
        student: Graph,
        features: tuple[str, ...] = (),
    ) -> DistillationBatch:
        """Load and augment the samples at `indices` and add the teacher's targets.

        A non-empty `features` bypasses the cache.
        """
        unaugmented = self._read_batch(indices)
        if self._dense_cache is not None and not features:
            if augmentation_params is not None and augmentation_params.slots is not None:
                augmentation_params = FixedViewCache.resolve_slots(indices, augmentation_params, self.augmentation)
            batch = self._augment_batch(unaugmented, augmentation_params, student)
            outputs, maps = self._dense_cache.compute_targets(
                indices, augmentation_params, unaugmented.inputs[0], batch.inputs[0]
            )
            return replace(batch, outputs=outputs, head_maps=maps)
        if not self.caches_last_map or features:
            return self._run_uncached(self._augment_batch(unaugmented, augmentation_params, self.graph), features)
        last_map = self._get_last_maps(indices, unaugmented.inputs[0])
        if augmentation_params is not None:
            node = find_pooled_feature_map(student) or find_pooled_feature_map(self.graph)
            last_map = augmentation_params.crop_feature_maps(last_map, get_shape(node)[2:])  # type: ignore[arg-type]
        last_map = last_map.float()
        batch = self._augment_batch(unaugmented, augmentation_params, student)
        return replace(batch, outputs=self._head(last_map), last_map=last_map)

    def _read_batch(self, indices: Sequence[int]) -> DistillationBatch:
        batch = self._reader.read_batch(indices)
        labels = batch.labels.to(self._device_config.device) if self._task.can_train_on(batch.labels) else None  # type: ignore[union-attr]
        return DistillationBatch(batch.inputs, labels, source_labels=batch.labels)

    def _augment_batch(
        self, batch: DistillationBatch, augmentation_params: AugmentationParams | None, consumer: Graph
    ) -> DistillationBatch:
        """Apply `augmentation_params`, resampling crops directly to the internal resolution of `consumer`."""
        if augmentation_params is None:
            return batch
        if self._dense_cache is not None:  # Use the input resolution, so that all students share the cache entries.
            images = augmentation_params.jitter_colors(
                augmentation_params.warp_maps(batch.inputs[0], batch.inputs[0].shape[2:])
            )
            labels = None if batch.labels is None else self._task.augment_labels(batch.labels, augmentation_params)
            return replace(batch, inputs=self._device_config.move_tensors([images]), labels=labels)
        resize = find_input_resize(consumer)
        mode = "nearest" if resize is not None and resize.target is spatial.resize_nearest else "bilinear"
        images = augmentation_params.crop_images(batch.inputs[0], get_internal_resolution(consumer), mode)
        return replace(batch, inputs=self._device_config.move_tensors([images]))

    def _run_uncached(self, batch: DistillationBatch, features: tuple[str, ...]) -> DistillationBatch:
        if self.caches_last_map and not features and not self.head_maps:  # reuse the backbone's session
            backbone_map = self._run_backbone(batch.inputs)[0].float()
            return replace(batch, outputs=self._head(backbone_map), last_map=backbone_map)
        if features not in self._runners:
            by_name = {node.name: node for node in self.graph.nodes}
            taps = [*self.graph.outputs, *(by_name[name] for name in features), *self.head_maps]
            taps += filter(None, [self._last_map_node])
            self._runners[features] = create_inference_runner(self.graph, taps, self._device_config)
        values = [x.float() if x.is_floating_point() else x for x in self._runners[features](batch.inputs)]
        count = len(self.graph.outputs)
        inner = dict(zip(features, values[count:], strict=False))
        last_map, maps = None if self._last_map_node is None else values[-1], values[count + len(features) :]
        head_maps = [downsample_feature_map(x) for x in maps[: len(self.head_maps)]]
        return replace(batch, outputs=values[:count], last_map=last_map, features=inner, head_maps=head_maps)

    def _get_last_maps(self, indices: Sequence[int], images: Tensor) -> Tensor:
        maps = [self.cache_entries.get(index, [None])[0] for index in indices]
        if missing_rows := [row for row, cached in enumerate(maps) if cached is None]:
            (computed,) = self._run_backbone([images[missing_rows]])
            for row, values in zip(missing_rows, computed.bfloat16().movedim(1, -1), strict=True):
                maps[row] = values
                if len(self.cache_entries) * values.nbytes < CACHE_BYTES:
                    self.cache_entries[indices[row]] = [values]
        return torch.stack(maps).movedim(-1, 1)  # type: ignore[arg-type]
