"""Synthetic calibration data and the error metric for data-free quantization. See docs/without-data.md."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from slimc.data import Batch, DataSplits, Samples
from slimc.data.image_transform import ImageInput
from slimc.data.synthetic import MAX_RENDERED_PIXELS, create_synthetic_data
from slimc.evaluation.tasks import Detection, Outputs, Task
from slimc.ir.detector import Detector, split_boxes_and_scores
from slimc.ir.graph import Graph
from slimc.ir.nodes import find_reachable_nodes, get_module, get_qualified_name, get_shape, get_single_user
from slimc.ir.ops import elementwise, reductions
from slimc.ir.ops.layers import WEIGHTED_LAYERS
from slimc.ir.subgraph import extract_subgraph

logger = logging.getLogger(__name__)

ERROR_LIMIT = 35.0  # percent of the outputs' standard deviation
ERROR_TARGET = 15.0  # the error to aim for while the latency budget has headroom
# Synthetic images contain no objects, and mAP depends on small changes in boxes and in the order of scores.
_DETECTOR_ERROR_LIMIT = 10.0
_VALIDATION_IMAGE_COUNT = 64
_MIN_VALIDATION_IMAGE_COUNT = 3
_VALIDATION_PIXELS = _VALIDATION_IMAGE_COUNT * 256 * 256  # larger inputs get fewer images
_FITTING_SIDE = 256  # of the images that the color transform is fitted on, if the input is large
_FITTING_IMAGE_COUNT = 32
_FITTING_STEPS = 40
_TILE_SIDE = 64
_MAX_BATCHNORM_MISMATCH = 1.0  # a tenfold error in the pixel scale exceeds this
_MAX_FLOAT_MAC_FRACTION = 0.1  # of the model's multiply-adds


@dataclass(frozen=True)
class OutputErrorTask(Task):
    """Compare raw outputs with the original model's, since synthetic images have no labels.

    Probabilities are compared as logits, because on synthetic images they are all near zero or nearly uniform.
    """

    detector: Detector | None = None
    probability_indices: tuple[int, ...] = ()  # indices into the result of `split_boxes_and_scores`

    @classmethod
    def from_graph(cls, graph: Graph) -> Self:
        if graph.signature.detector is not None:
            return cls(graph.signature.detector, (1,))
        probability_ops = elementwise.sigmoid, reductions.softmax
        return cls(None, tuple(index for index, node in enumerate(graph.outputs) if node.target in probability_ops))

    def flatten_per_sample(self, outputs: Outputs, count: int) -> list[Tensor]:
        rows = super().flatten_per_sample(split_boxes_and_scores(self.detector, outputs), count)
        return [x.float().logit(1e-6) if index in self.probability_indices else x for index, x in enumerate(rows)]


def get_error_limit(graph: Graph, task: Task) -> float:
    """Return the highest output error on synthetic images at which the int8 file of `graph` is accepted."""
    is_detector = graph.signature.detector is not None or isinstance(task, Detection)
    return _DETECTOR_ERROR_LIMIT if is_detector else ERROR_LIMIT


def find_prediction_layers(graph: Graph) -> list[str]:
    """Return the names of the output convolutions, if they are cheap enough to keep in float.

    An int8 convolution needs an output range, which would clip at the highest score seen on a synthetic image.
    """

    def count_macs(node: Node) -> int:
        spatial_shape = get_shape(node)[1:-1] if isinstance(get_module(node), nn.Linear) else get_shape(node)[2:]
        return get_module(node).weight.numel() * math.prod(spatial_shape)

    layers = graph.find_module_nodes(*WEIGHTED_LAYERS)
    ancestors = find_reachable_nodes(
        (x for node in layers for x in node.all_input_nodes), lambda node: node.all_input_nodes
    )
    output_convs = [node for node in graph.find_module_nodes(nn.Conv2d) if node not in ancestors]
    return (
        list(map(get_qualified_name, output_convs))
        if sum(map(count_macs, output_convs)) <= _MAX_FLOAT_MAC_FRACTION * sum(map(count_macs, layers))
        else []
    )


class _ColorTransform(nn.Module):
    """A learnable change of color, contrast and sharpness, clamped to the valid pixel range."""

    def __init__(self, black: Tensor, white: Tensor) -> None:
        super().__init__()
        self.midpoint, self.half_range = (white + black) / 2, (white - black) / 2
        self.channel_matrix, self.channel_offset = (
            nn.Parameter(torch.eye(len(black))),
            nn.Parameter(torch.zeros(len(black))),
        )
        self.contrast, self.blur = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))

    def forward(self, images: Tensor) -> Tensor:
        x = (images - self.midpoint) / self.half_range
        x = x.lerp(F.avg_pool2d(F.pad(x, (1, 1, 1, 1), "replicate"), 3, 1), self.blur.clamp(-1, 1))
        x = F.conv2d(x, (self.channel_matrix * self.contrast.exp())[..., None, None], self.channel_offset)
        return x.clamp(-1, 1) * self.half_range + self.midpoint


@dataclass(frozen=True)
class _ColorTransformedReader:
    samples: Samples
    transform: _ColorTransform
    labelled: bool = False
    repeatable: bool = True

    @torch.no_grad()
    def read_batch(self, positions: Sequence[int]) -> Batch:
        return Batch((self.transform(*self.samples.read_batch(positions).inputs),), None)


def fit_images_to_batchnorm(graph: Graph, data: DataSplits) -> DataSplits:
    """Return `data` with its synthetic images color-transformed to match the first BatchNorm's statistics."""
    _, channels, height, width = graph.signature.input_shapes[0]
    count = max(_MIN_VALIDATION_IMAGE_COUNT, min(_VALIDATION_IMAGE_COUNT, _VALIDATION_PIXELS // (height * width)))
    data = replace(data, val=data.val.select_subset(range(min(len(data.val), count))))
    first_layer = next(iter(graph.find_module_nodes(*WEIGHTED_LAYERS)), None)
    if (
        first_layer is None
        or (user := get_single_user(first_layer)) is None
        or not isinstance(norm := get_module(user), nn.BatchNorm2d)
    ):
        return data
    stem, samples = extract_subgraph(graph, graph.inputs, [first_layer]), data.train
    small_shape = 1, channels, _FITTING_SIDE, _FITTING_SIDE
    if height * width > MAX_RENDERED_PIXELS and _accepts_shape(stem, small_shape):
        samples = create_synthetic_data(ImageInput(small_shape, data.preprocessing), None, 0, 0).train
    (images,) = samples.read_batch(range(_FITTING_IMAGE_COUNT)).inputs
    pixel = ImageInput((1, channels, 1, 1), data.preprocessing)
    transform = _ColorTransform(
        *pixel.normalize_batch([np.full((1, 1, pixel.channels), value, np.uint8) for value in (0, 255)])
    )
    mismatch = _fit_color_transform(transform, stem, norm, _build_mosaics(images))
    logger.debug("BatchNorm mismatch of the synthetic images after fitting: %.3g", mismatch)
    if mismatch > _MAX_BATCHNORM_MISMATCH:
        data.notes.append(
            "No image gives the model's first BatchNorm the statistics that it was trained on, so the file may be far "
            "off. Check the preprocessing (--mean, --std, --pixel-scale)."
        )
    if not mismatch <= _MAX_BATCHNORM_MISMATCH:
        return data
    train, val = (
        Samples(_ColorTransformedReader(samples, transform), range(len(samples))) for samples in (data.train, data.val)
    )
    return replace(data, train=train, val=val)


@torch.no_grad()
def _accepts_shape(stem: nn.Module, shape: Sequence[int]) -> bool:
    try:
        stem(torch.zeros(tuple(shape)))
    except RuntimeError:  # an operator such as a reshape holds the captured size
        return False
    return True


def _build_mosaics(images: Tensor) -> Tensor:
    """Combine tiles of `images` into fewer images of the same size, with about the same statistics."""
    rows, columns = (torch.arange(side) // _TILE_SIDE for side in images.shape[2:])
    tiles = rows[:, None] * (columns[-1] + 1) + columns
    sources = torch.arange(0, len(images), int(tiles.max()) + 1).view(-1, 1, 1, 1) + tiles
    return images.gather(0, (sources % len(images)).expand(-1, images.shape[1], -1, -1))


@torch.enable_grad()
def _fit_color_transform(transform: _ColorTransform, stem: nn.Module, norm: nn.BatchNorm2d, images: Tensor) -> float:
    """Optimize `transform` and return the remaining mismatch between the statistics of `stem` and of `norm`."""
    assert norm.running_mean is not None and norm.running_var is not None
    running_variance = norm.running_var + norm.eps
    rates = (
        (transform.channel_matrix, 0.03),
        (transform.channel_offset, 0.05),
        (transform.contrast, 0.15),
        (transform.blur, 0.15),
    )
    optimizer = torch.optim.Adam([{"params": [parameter], "lr": rate} for parameter, rate in rates], betas=(0.7, 0.9))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    for _ in range(_FITTING_STEPS):
        (x,) = stem(transform(images))
        mean = x.mean((0, 2, 3))
        variance = (x - mean[:, None, None]).square().mean((0, 2, 3)) + norm.eps
        mismatch = (
            ((variance / running_variance).log().square() / 4 + (mean - norm.running_mean) ** 2 / running_variance)
            .mean()
            .log1p()
        )
        optimizer.zero_grad()
        mismatch.backward(inputs=list(transform.parameters()))
        optimizer.step()
        schedule.step()
    return mismatch.item()
