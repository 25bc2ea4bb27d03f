"""BCCD, blood cells with Pascal VOC boxes, held in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self
from xml.etree import ElementTree

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from benchmarks.tasks.case import Case, link_files

CLASSES = ("Platelets", "RBC", "WBC")
SIZE = 320
GREY = 114
STATISTICS = "tp", "conf", "pred_cls", "target_cls"  # of an image, as Ultralytics names them
_SPLIT_DIRECTORY = Path("ImageSets", "Main")


@dataclass(frozen=True)
class Cells:
    """uint8 images, with corner boxes in their pixels and labels that index `CLASSES`."""

    images: list[Tensor]
    boxes: list[tv_tensors.BoundingBoxes]
    labels: list[Tensor]

    @classmethod
    def load(cls, directory: Path, split: str, letterbox: bool) -> Self:
        cells = cls([], [], [])
        for file in list_image_files(directory, split):
            image = Image.open(file).convert("RGB")
            boxes, labels = read_annotations(file)
            boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=image.size[::-1])
            resize = v2.Resize(None, max_size=SIZE) if letterbox else v2.Resize((SIZE, SIZE))
            image, boxes = resize(image, boxes)
            image, boxes = v2.Pad([(SIZE - side) // 2 for side in image.size], GREY)(image, boxes)
            cells.images.append(v2.functional.pil_to_tensor(image))
            cells.boxes.append(boxes)
            cells.labels.append(labels)
        return cells

    def sample_batch(self, count: int, side: int) -> tuple[Tensor, list[dict[str, Tensor]]]:
        """Return `count` random crops of `side` pixels with their targets, at about the original scale."""
        augment = v2.Compose(
            [
                v2.RandomResize(int(0.85 * SIZE), int(1.2 * SIZE)),
                v2.RandomCrop(side, pad_if_needed=True, fill=GREY),
                v2.RandomHorizontalFlip(),
                v2.RandomVerticalFlip(),
                v2.SanitizeBoundingBoxes(min_size=5),
            ]
        )
        samples = [
            augment(self.images[index], {"boxes": self.boxes[index], "labels": self.labels[index]})
            for index in torch.randperm(len(self.images))[:count]
        ]
        gains = torch.empty(count, 3, 1, 1).normal_(1, 0.03) * torch.empty(count, 1, 1, 1).uniform_(0.9, 1.1)
        images = torch.stack([image for image, _ in samples]) * (gains / 255)
        return images.clamp_(0, 1), [{key: x.as_subclass(Tensor) for key, x in target.items()} for _, target in samples]


def list_image_files(directory: Path, split: str) -> list[Path]:
    return [
        directory / "JPEGImages" / f"{name}.jpg"
        for name in (directory / _SPLIT_DIRECTORY / f"{split}.txt").read_text().split()
    ]


def _get_annotation_file(image: Path) -> Path:
    return image.parents[1] / "Annotations" / f"{image.stem}.xml"


def read_annotations(image: Path) -> tuple[Tensor, Tensor]:
    """Return the corner boxes and labels of `image`, without zero-area boxes."""
    objects = ElementTree.parse(_get_annotation_file(image)).findall("object")
    corners = ("xmin", "ymin", "xmax", "ymax")
    boxes = torch.tensor([[float(item.findtext(f"bndbox/{corner}")) for corner in corners] for item in objects])
    labels = torch.tensor([CLASSES.index(item.findtext("name")) for item in objects])
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
    return boxes[has_area], labels[has_area]


class Detection(Case):
    """Both detectors are scored with Ultralytics' mAP50."""

    dataset, metric_name = "bccd", "mAP50"
    letterbox: ClassVar[bool]

    def load_cells(self, split: str) -> Cells:
        return Cells.load(self.data, split, self.letterbox)

    def load_inputs(self, split: str) -> list[Tensor]:
        return [image / 255 for image in self.load_cells(split).images]

    def prepare_data_directory(self) -> Path:
        directory, files = (
            self.directory / "data",
            [*list_image_files(self.data, "train"), *list_image_files(self.data, "val")],
        )
        link_files(directory / "JPEGImages", files)
        link_files(directory / "Annotations", [_get_annotation_file(file) for file in files])
        link_files(
            directory / _SPLIT_DIRECTORY, [self.data / _SPLIT_DIRECTORY / name for name in ("train.txt", "val.txt")]
        )
        return directory

    def compute_metric(self, records: Sequence[Mapping[str, np.ndarray]]) -> float:
        from ultralytics.utils.metrics import ap_per_class

        hits, *rest = (np.concatenate([record[key] for record in records]) for key in STATISTICS)
        return 100 * float(ap_per_class(hits[:, :1], *rest)[5].mean())
