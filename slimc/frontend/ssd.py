"""torchvision's SSD and SSDlite."""

import sys
from collections.abc import Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slimc.errors import InputError
from slimc.frontend.detectors import DetectorAdapter, append_call, concat_anchor_rows, get_level_outputs, set_outputs
from slimc.ir.detector import Detector
from slimc.ir.graph import Graph
from slimc.ir.nodes import get_shape
from slimc.ir.ops import decoding, reductions
from slimc.ir.verify import compute_relative_error

_PACKAGE = "torchvision.models.detection"


def is_ssd(module: nn.Module) -> bool:
    """Return whether `module` is an SSD, or a subclass that inherits `forward` and `postprocess_detections`."""
    methods = (getattr(type(module), name, None) for name in ("forward", "postprocess_detections"))
    return all(getattr(method, "__module__", None) == f"{_PACKAGE}.ssd" for method in methods)


def reject_unsupported_detector(module: nn.Module) -> None:
    transforms = sys.modules.get(f"{_PACKAGE}.transform")
    if transforms and isinstance(getattr(module, "transform", None), transforms.GeneralizedRCNNTransform):
        raise InputError(
            f"{type(module).__name__} selects boxes by score at run time, so the size of its results depends on "
            "the input's values. Of torchvision's detectors, slimc compiles SSD and SSDlite. For any other, compile "
            "the part before that step, such as its backbone."
        )


def build_full_width_ssdlite(class_count: int) -> nn.Module:
    """Build the SSDlite variant for an ImageNet backbone, whose last stage has twice the default width."""
    from torchvision.models import mobilenet_v3_large
    from torchvision.models.detection import _utils, ssdlite

    model = ssdlite.ssdlite320_mobilenet_v3_large(num_classes=class_count, weights_backbone=None)
    norm = partial(nn.BatchNorm2d, eps=0.001, momentum=0.03)
    model.backbone = ssdlite._mobilenet_extractor(mobilenet_v3_large(norm_layer=norm), 6, norm)
    widths = _utils.retrieve_out_channels(model.backbone, model.transform.fixed_size)
    model.head = ssdlite.SSDLiteHead(widths, model.anchor_generator.num_anchors_per_location(), class_count, norm)
    return model


def has_full_width(weights: Mapping[str, Tensor]) -> bool:
    """Return whether `weights` belong to the variant that `build_full_width_ssdlite` builds."""
    return any(key.endswith("backbone.extra.0.0.0.weight") and x.shape[1] == 960 for key, x in weights.items())


class SsdAdapter(DetectorAdapter):
    @property
    def _size(self) -> tuple[int, int]:
        return tuple(self.original.transform.fixed_size[::-1])

    def forward(self, images: Tensor) -> list[Tensor]:
        transform, head = self.original.transform, self.original.head
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (transform.image_mean, transform.image_std))
        x = (images - mean) * (1 / std)
        if x.shape[2:] != self._size:
            x = F.interpolate(x, self._size, mode="bilinear")
        features = self.original.backbone(x)
        maps = [features] if isinstance(features, Tensor) else list(features.values())
        towers = head.regression_head.module_list, head.classification_head.module_list
        return [tower(x) for module_list in towers for tower, x in zip(module_list, maps, strict=True)]

    def _generate_anchors(self, graph: Graph) -> Tensor:
        from torchvision.models.detection.image_list import ImageList

        images = ImageList(torch.empty(1, 3, *self._size), [self._size])
        return self.original.anchor_generator(images, [torch.empty(get_shape(x)) for x, _ in get_level_outputs(graph)])[
            0
        ]

    def _scale_to_input(self, graph: Graph, boxes: Tensor) -> Tensor:
        return boxes * (torch.tensor(graph.signature.input_shapes[0][2:]) / torch.tensor(self._size)).flip(0).repeat(2)

    def append_decoding(self, graph: Graph) -> Graph:
        model, maps = self.original, [x for x, _ in get_level_outputs(graph)]
        anchors = self._scale_to_input(graph, self._generate_anchors(graph)).split(
            [torch.Size(get_shape(x)).numel() // 4 for x in maps]
        )
        anchor_counts, boxes = [get_shape(x)[1] // 4 for x in maps], []
        for x, level_anchors, count in zip(maps, anchors, anchor_counts, strict=True):
            # All cells share the anchor sizes of the first, whose center is half a cell from the corner.
            starts, ends = level_anchors[:count, :2].flip(1), level_anchors[:count, 2:].flip(1)
            options = {
                "extent": tuple(((starts[0] + ends[0]) * torch.tensor(get_shape(x)[2:])).tolist()),
                "sizes": tuple(map(tuple, (ends - starts).tolist())),
                "divisors": tuple(map(float, model.box_coder.weights)),
                "most_growth": float(model.box_coder.bbox_xform_clip),
                "image": graph.signature.input_shapes[0][2:],
            }
            boxes.append(append_call(graph, decoding.offset_boxes, x, **options))
        logits = concat_anchor_rows(graph, [x for _, x in get_level_outputs(graph)], anchor_counts)
        limits = int(model.topk_candidates), int(model.detections_per_img)
        return set_outputs(
            graph,
            [concat_anchor_rows(graph, boxes, anchor_counts), append_call(graph, reductions.softmax, logits, axis=2)],
            output_names=("boxes", "scores"),
            output_layout={"boxes": 0, "scores": 1},
            detector=Detector("ssd", float(model.score_thresh), float(model.nms_thresh), *limits),
        )

    @torch.no_grad()
    def compute_decoding_error(self, graph: Graph, image: Tensor) -> float:
        from torchvision.ops import clip_boxes_to_image

        model, hook_outputs = self.original, []
        for part in (model.head, model.anchor_generator):
            part.register_forward_hook(lambda module, inputs, outputs: hook_outputs.append(outputs))
        model(list(image))
        predicted, (anchors,) = hook_outputs
        boxes = model.box_coder.decode_single(predicted["bbox_regression"][0], anchors)
        boxes = self._scale_to_input(graph, clip_boxes_to_image(boxes, self._size))
        return compute_relative_error(graph(image), [boxes[None], predicted["cls_logits"].softmax(-1)])
