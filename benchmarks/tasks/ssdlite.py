"""torchvision's SSDlite on BCCD, from timm's ImageNet weights for its backbone."""

import warnings
from pathlib import Path

import numpy as np
import timm
import torch
from torch import Tensor
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import box_iou

from benchmarks.tasks.bccd import CLASSES, SIZE, STATISTICS, Detection
from benchmarks.tasks.case import run_file
from benchmarks.tasks.training import fit_model, run_forward
from slimc.frontend.ssd import build_full_width_ssdlite

STEPS, BATCH = 600, 8


class Ssdlite(Detection):
    weights_name, letterbox = "model.pt", False

    def train_model(self) -> None:
        cells = self.load_cells("train")
        model = build_full_width_ssdlite(len(CLASSES) + 1)
        # The two libraries name MobileNetV3's tensors differently, but keep them in the same order.
        pretrained = timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=True).state_dict().values()
        features = model.backbone.features
        features.load_state_dict(dict(zip(features.state_dict(), pretrained, strict=False)))

        def compute_batch_loss() -> Tensor:
            images, targets = cells.sample_batch(BATCH, SIZE)
            feature_maps = list(run_forward(model.backbone, model.transform.normalize(images)).values())
            anchors = model.anchor_generator(ImageList(images, [(SIZE, SIZE)] * BATCH), feature_maps)
            targets = [target | {"labels": target["labels"] + 1} for target in targets]
            matches = [model.proposal_matcher(box_iou(target["boxes"], anchors[0])) for target in targets]
            return sum(model.compute_loss(targets, model.head(feature_maps), anchors, matches).values())

        fit_model(model, compute_batch_loss, STEPS, 2e-3)
        model.class_names = ["background", *CLASSES]
        torch.save(model, self.weights)

    def export_onnx(self, path: Path) -> None:
        model, image = torch.load(self.weights, weights_only=False), self.load_inputs("val")[0]
        # Only the older exporter writes torchvision's NMS.
        names = {"input_names": ["images"], "output_names": ["boxes", "scores", "labels"]}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, (image[None],), path, opset_version=17, dynamo=False, **names)

    def compute_records(self, file: Path, split: str) -> list[dict[str, np.ndarray]]:
        from ultralytics.models.yolo.detect import DetectionValidator

        validator, cells, records = DetectionValidator(save_dir=self.directory / "val"), self.load_cells(split), []
        for outputs, target_boxes, classes in zip(
            run_file(file, self.load_inputs(split)), cells.boxes, cells.labels, strict=True
        ):
            boxes, scores, labels = map(torch.from_numpy, outputs)
            hits = validator.match_predictions(labels - 1, classes, box_iou(target_boxes, boxes))
            records.append(dict(zip(STATISTICS, map(Tensor.numpy, (hits, scores, labels - 1, classes)), strict=True)))
        return records
