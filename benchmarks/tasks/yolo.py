"""Ultralytics' YOLOv8 nano on BCCD, trained from its description with its own loss."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import box_convert

from benchmarks.tasks.bccd import CLASSES, SIZE, STATISTICS, Detection, list_image_files, read_annotations
from benchmarks.tasks.training import fit_model, run_forward

STEPS, BATCH, CROP_SIZE = 1800, 8, 224


class Yolo(Detection):
    weights_name, letterbox = "best.pt", True

    def train_model(self) -> None:
        from ultralytics.cfg import get_cfg
        from ultralytics.nn.tasks import DetectionModel

        cells = self.load_cells("train")
        model = DetectionModel("yolov8n.yaml", nc=len(CLASSES), verbose=False)
        model.names, model.args = dict(enumerate(CLASSES)), get_cfg(overrides={"imgsz": SIZE})

        def compute_batch_loss() -> Tensor:
            images, targets = cells.sample_batch(BATCH, CROP_SIZE)
            batch = {
                "batch_idx": torch.cat(
                    [torch.full_like(target["labels"], index) for index, target in enumerate(targets)]
                ),
                "cls": torch.cat([target["labels"] for target in targets]),
                "bboxes": box_convert(torch.cat([target["boxes"] for target in targets]), "xyxy", "cxcywh") / CROP_SIZE,
            }
            return model.loss(batch, run_forward(model, images))[0].sum() / BATCH

        fit_model(model, compute_batch_loss, STEPS, 4e-3)
        # The layout of the best.pt that Ultralytics' trainer leaves.
        model.args, model.criterion = vars(model.args), None
        torch.save({"model": model.half(), "ema": None, "epoch": -1, "train_args": model.args}, self.weights)

    def export_onnx(self, path: Path) -> None:
        from ultralytics import YOLO

        Path(YOLO(self.weights).export(format="onnx", simplify=False, opset=17)).replace(path)

    def compute_records(self, file: Path, split: str) -> list[dict[str, np.ndarray]]:
        """Return the per-image statistics of Ultralytics' validator, which loads `file` itself."""
        from ultralytics import YOLO

        model, statistics = YOLO(file, task="detect"), {}
        model.add_callback(
            "on_val_batch_end", lambda v: statistics.update({k: [*v.metrics.stats[k]] for k in STATISTICS})
        )
        with patch("ultralytics.data.utils.check_font"):  # it would download one, even offline and with no plots
            model.val(
                data=self._write_ultralytics_dataset(split),
                imgsz=SIZE,
                plots=False,
                project=self.directory / "val",
                exist_ok=True,
            )
        return [dict(zip(statistics, record, strict=True)) for record in zip(*statistics.values(), strict=True)]

    def _write_ultralytics_dataset(self, split: str) -> Path:
        """Write `split` in Ultralytics' layout and return the path of its data.yaml."""
        directory = self.directory / "val" / split
        (directory / "labels").mkdir(parents=True, exist_ok=True)
        (directory / "images").mkdir(exist_ok=True)
        for file in list_image_files(self.data, split):
            shutil.copyfile(file, directory / "images" / file.name)  # not a link: the validator may repair an image
            boxes, labels = read_annotations(file)
            boxes = box_convert(boxes, "xyxy", "cxcywh") / torch.tensor(Image.open(file).size).repeat(2)
            np.savetxt(directory / "labels" / f"{file.stem}.txt", torch.column_stack([labels, boxes]), fmt="%g")
        description = {"path": str(directory), "train": "images", "val": "images", "names": CLASSES}
        (directory / "data.yaml").write_text(json.dumps(description))
        return directory / "data.yaml"
