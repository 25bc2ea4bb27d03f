"""A ResNet-18 U-Net on CamVid."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torchvision import tv_tensors
from torchvision.io import decode_image
from torchvision.transforms import v2

from benchmarks.tasks import networks
from benchmarks.tasks.case import Case, export_module, run_file
from benchmarks.tasks.networks import Segmenter
from benchmarks.tasks.training import fit_model, run_forward

CLASS_COUNT = 11  # also the mask value of unlabelled pixels
STEPS, BATCH, CROP_SIZE = 700, 8, (160, 160)


def load_split(directory: Path) -> tuple[Tensor, Tensor]:
    """Return the normalized images in `directory` and their masks."""
    files = sorted((directory / "images").iterdir())
    images = torch.stack([decode_image(file, "RGB") for file in files]) / 255
    masks = torch.cat([decode_image(directory / "masks" / f"{file.stem}.png") for file in files])
    return v2.functional.normalize(images, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD), masks


class Segmentation(Case):
    dataset, weights_name, metric_name = "camvid", "weights.safetensors", "mIoU"
    scored_split = "val"  # CamVid has no test split
    options = "--arch", f"{networks.__file__}:Segmenter", "--task", "segmentation"

    def train_model(self) -> None:
        images, masks = load_split(self.data / "train")
        model = Segmenter(CLASS_COUNT, pretrained=True)
        augment = v2.Compose([v2.RandomResize(176, 256), v2.RandomCrop(CROP_SIZE), v2.RandomHorizontalFlip()])
        # mIoU counts poles and cyclists as much as road.
        class_frequencies = masks.flatten().bincount()[:CLASS_COUNT] / masks.numel()
        criterion = nn.CrossEntropyLoss(class_frequencies**-0.3, ignore_index=CLASS_COUNT)

        def compute_batch_loss() -> Tensor:
            samples = [
                augment(images[index], tv_tensors.Mask(masks[index])) for index in torch.randperm(len(images))[:BATCH]
            ]
            inputs, targets = map(torch.stack, zip(*samples, strict=True))
            inputs = inputs * torch.empty(BATCH, 1, 1, 1).uniform_(0.7, 1.3) + 0.2 * torch.randn(BATCH, 1, 1, 1)
            return criterion(run_forward(model, inputs), targets.long())

        fit_model(model, compute_batch_loss, STEPS, 2e-3)
        safetensors.torch.save_file(model.state_dict(), self.weights)

    def export_onnx(self, path: Path) -> None:
        model = Segmenter(CLASS_COUNT)
        safetensors.torch.load_model(model, self.weights)
        export_module(model, self.load_inputs("val")[0], path)

    def prepare_data_directory(self) -> Path:
        return self.data

    def load_inputs(self, split: str) -> Tensor:
        return load_split(self.data / split)[0]

    def compute_records(self, file: Path, split: str) -> list[np.ndarray]:
        """Return a confusion matrix of the labelled pixels for each image."""
        images, masks = load_split(self.data / split)
        pairs = zip(masks.long().numpy(), run_file(file, images), strict=True)
        codes = ((CLASS_COUNT * mask + logits[0].argmax(0))[mask < CLASS_COUNT] for mask, (logits,) in pairs)
        return [
            np.bincount(image_codes, minlength=CLASS_COUNT**2).reshape(CLASS_COUNT, CLASS_COUNT)
            for image_codes in codes
        ]

    def compute_metric(self, records: Sequence[np.ndarray]) -> float:
        confusion = np.sum(records, 0)
        return 100 * float(np.mean(confusion.diagonal() / (confusion.sum(0) + confusion.sum(1) - confusion.diagonal())))
