"""Ultralytics' YOLO detectors. They are recognised by their classes' names, so the package is never imported here."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from slimc.errors import InputError
from slimc.frontend.detectors import DetectorAdapter, append_call, concat_anchor_rows, get_level_outputs, set_outputs
from slimc.ir.detector import Detector, split_boxes_and_scores
from slimc.ir.graph import Graph
from slimc.ir.ops import decoding, elementwise, movement
from slimc.ir.verify import compute_relative_error

_DEFAULT_SIZE, _DEFAULT_CLASSIFIER_SIZE = 640, 224
_VALIDATION_DETECTOR = Detector(
    "yolo", score_threshold=0.001, iou_threshold=0.7, candidates=30_000, most_detections=300
)


def _is_ultralytics_instance(module: nn.Module, name: str) -> bool:
    return any(cls.__name__ == name and cls.__module__.startswith("ultralytics.") for cls in type(module).__mro__)


def unwrap_yolo(module: nn.Module) -> nn.Module:
    """Return the network inside an `ultralytics.YOLO` wrapper, whose `train` method starts a training run."""
    return module._modules.get("model") or module if _is_ultralytics_instance(module, "Model") else module


def is_yolo(module: nn.Module) -> bool:
    return _is_ultralytics_instance(module, "DetectionModel")


def is_yolo_classifier(module: nn.Module) -> bool:
    return _is_ultralytics_instance(module, "ClassificationModel")


def _get_head(model: Any) -> Any:
    return model.model[-1]


def _get_max_stride(model: Any) -> int:
    return int(max(_get_head(model).stride))


def get_training_size(model: nn.Module, checkpoint: Mapping[str, Any]) -> tuple[int, int]:
    """Return the training (height, width), rounded up to a multiple of the stride as Ultralytics does."""
    train_args = checkpoint.get("train_args"), getattr(model, "args", None)
    sizes = (args.get("imgsz") if isinstance(args, Mapping) else getattr(args, "imgsz", None) for args in train_args)
    default_size, stride = (_DEFAULT_SIZE, _get_max_stride(model)) if is_yolo(model) else (_DEFAULT_CLASSIFIER_SIZE, 1)
    size = next(filter(None, sizes), default_size)
    sides = size if isinstance(size, list | tuple) else [size]
    return -(-sides[0] // stride) * stride, -(-sides[-1] // stride) * stride


def check_head(model: nn.Module) -> list[str]:
    """Raise `InputError` unless the head returns only boxes and scores. Return notes for the report."""
    head = _get_head(model)
    if type(head).__name__ not in ("Detect", "v10Detect"):
        raise InputError(
            f"The model ends in Ultralytics' {type(head).__name__} head. Of its heads for detection, slimc compiles "
            "only Detect, with plain boxes: not masks, keypoints, rotated boxes or text prompts. Pass a detect model."
        )
    if not isinstance(head.cv2, nn.ModuleList) or not list(head.cv2.parameters()):
        raise InputError(
            "The model has only an end-to-end head, which selects detections without NMS; fusing removed the other. "
            "Pass the unfused training checkpoint."
        )
    if hasattr(head, "one2one_cv2"):
        return ["The end-to-end head is left out. The file returns every anchor of the other head, and needs NMS."]
    return []


class _RawHead(nn.Module):
    def __init__(self, head: Any) -> None:
        super().__init__()
        self.cv2, self.cv3 = head.cv2, head.cv3
        vars(self).update(f=head.f, i=head.i, type=head.type)  # Ultralytics layer routing attributes

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        return [tower(x) for towers in (self.cv2, self.cv3) for tower, x in zip(towers, maps, strict=True)]


class YoloAdapter(DetectorAdapter):
    def __init__(self, model: nn.Module, size: tuple[int, ...]) -> None:
        check_head(model)
        if any(side % _get_max_stride(model) for side in size):
            raise InputError(
                f"The input height and width must be multiples of {_get_max_stride(model)}, got {tuple(size)}. "
                "Change --input-shape."
            )
        super().__init__(model)
        self.model = nn.Sequential(*list(self.original.model)[:-1], _RawHead(_get_head(model)))

    def forward(self, images: Tensor) -> list[Tensor]:
        rerouted = copy.copy(self.original)
        rerouted._modules = self._modules
        return rerouted.forward(images)

    def append_decoding(self, graph: Graph) -> Graph:
        size = graph.signature.input_shapes[0][2:]
        boxes = [append_call(graph, decoding.distance_boxes, x, extent=size) for x, _ in get_level_outputs(graph)]
        scores = [append_call(graph, elementwise.sigmoid, x) for _, x in get_level_outputs(graph)]
        rows = [concat_anchor_rows(graph, maps, [1] * len(maps)) for maps in (boxes, scores)]
        columns = [append_call(graph, movement.permute, x, order=(0, 2, 1)) for x in rows]
        # The ONNX metadata that Ultralytics requires for validation and prediction.
        metadata = {"task": "detect", "stride": _get_max_stride(self.original), "batch": 1, "imgsz": list(size)}
        metadata |= {"channels": graph.signature.input_shapes[0][1], "names": self._get_class_names()}
        return set_outputs(
            graph,
            [append_call(graph, movement.concat, *columns, axis=1)],
            output_names=("output0",),
            output_layout=0,
            detector=_VALIDATION_DETECTOR,
            metadata=tuple((key, str(value)) for key, value in metadata.items()),
        )

    def _get_class_names(self) -> dict[int, str]:
        names = getattr(self.original, "names", None) or range(_get_head(self.original).nc)
        pairs = names.items() if isinstance(names, Mapping) else enumerate(names)
        return {int(index): str(name) for index, name in pairs}

    @torch.no_grad()
    def compute_decoding_error(self, graph: Graph, image: Tensor) -> float:
        head = _get_head(self.original)
        if hasattr(head, "one2one_cv2"):
            head.end2end = False
        output = self.original(image)
        expected = output if isinstance(output, Tensor) else output[0]
        return compute_relative_error(
            split_boxes_and_scores(_VALIDATION_DETECTOR, graph(image)),
            split_boxes_and_scores(_VALIDATION_DETECTOR, [expected]),
        )
