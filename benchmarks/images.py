"""Labelled image directories, decoded once and held in memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

Augmentation = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Images(torch.utils.data.Dataset):
    """uint8 RGB images of any size. As a dataset it yields normalized centre crops with their labels."""

    pixels: list[Tensor]
    labels: Tensor
    size: int
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD

    @classmethod
    def load(cls, directory: Path, size: int) -> Self:
        decode = v2.Compose([v2.Resize(size), v2.PILToTensor()])
        files = ImageFolder(directory, transform=decode)
        return cls([image for image, _ in files], torch.tensor(files.targets), size)

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.load_inputs([index])[0].contiguous(), int(self.labels[index])

    def select_subset(self, indices: Iterable[int]) -> Self:
        chosen = list(indices)
        return replace(self, pixels=[self.pixels[index] for index in chosen], labels=self.labels[chosen])

    def shuffle_images(self, seed: int = 0) -> Self:
        return self.select_subset(torch.randperm(len(self), generator=torch.Generator().manual_seed(seed)).tolist())

    def sample_images(self, count: int, seed: int = 0) -> Self:
        return self.shuffle_images(seed).select_subset(range(min(count, len(self))))

    def load_inputs(self, indices: Iterable[int], augment: Augmentation | None = None) -> Tensor:
        crop = augment or v2.CenterCrop(self.size)
        batch = torch.stack([crop(self.pixels[index]) for index in indices])
        batch = batch.contiguous(memory_format=torch.channels_last).float().div_(255)
        return v2.functional.normalize(batch, self.mean, self.std, inplace=True)

    def iter_batches(self, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield one epoch of centre crops in dataset order."""
        for indices in torch.arange(len(self)).split(batch_size):
            yield self.load_inputs(indices.tolist()), self.labels[indices]

    def iter_training_batches(self, batch_size: int, augment: Augmentation) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield shuffled, augmented batches indefinitely."""
        full_batch_count = max(len(self) // batch_size, 1)
        while True:
            for indices in torch.randperm(len(self)).split(batch_size)[:full_batch_count]:
                yield self.load_inputs(indices.tolist(), augment), self.labels[indices]
