"""Random crops and flips that apply consistently to images, feature maps and boxes, and color jitter."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields

import torch
import torch.nn.functional as F
from torch import Tensor

from slimc.ir.nodes import Shape

IDENTITY_SLOT, UNCACHED_SLOT = 0, -1  # slots of the unaugmented image and of an uncached view
# Fractions of a batch, reached at strength 1 and strength 0 respectively.
_MAX_UNCACHED_FRACTION, _MAX_IDENTITY_FRACTION = 0.25, 0.4


@dataclass(frozen=True)
class AugmentationParams:
    """Per-sample augmentation parameters. `starts` and `lengths` are fractions of the image's height and width."""

    starts: Tensor
    lengths: Tensor
    flipped: Tensor
    color_offsets: Tensor | None = None  # offsets for contrast, brightness and 4 channels
    slots: Tensor | None = None  # index of the fixed view that replaces each sample's parameters

    def select_rows(self, indices: Sequence[int] | slice) -> AugmentationParams:
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        return AugmentationParams(**{name: part[indices] for name, part in parts.items() if part is not None})

    @staticmethod
    def concatenate_rows(batches: Sequence[AugmentationParams]) -> AugmentationParams:
        parts = {
            field.name: [getattr(params, field.name) for params in batches] for field in fields(AugmentationParams)
        }
        return AugmentationParams(
            **{name: torch.cat(part) for name, part in parts.items() if all(x is not None for x in part)}
        )

    def warp_maps(self, maps: Tensor, size: Sequence[int], mode: str = "bilinear") -> Tensor:
        """Crop `maps` to `size` at subpixel precision with border padding, so that all resolutions stay aligned."""
        rows, columns = (
            2
            * (self.starts[:, axis, None] + self.lengths[:, axis, None] * (torch.arange(cell_count) + 0.5) / cell_count)
            - 1
            for axis, cell_count in enumerate(size)
        )
        columns = torch.where(self.flipped[:, None], columns.flip(1), columns)
        grid = torch.stack(torch.broadcast_tensors(columns[:, None, :].to(maps), rows[:, :, None].to(maps)), 3)
        return F.grid_sample(maps, grid, mode, "border", align_corners=False)

    def jitter_colors(self, images: Tensor) -> Tensor:
        """Apply `color_offsets` relative to each image's value range, so that any normalization works."""
        if self.color_offsets is None:
            return images
        offsets = self.color_offsets.to(images)[:, :, None, None]
        low, high = images.amin((1, 2, 3), keepdim=True), images.amax((1, 2, 3), keepdim=True)
        tints = offsets[:, 2 + torch.arange(images.shape[1]) % 4]
        shifts = (high - low) * (offsets[:, 1:2] / 3 + tints / 8) - offsets[:, :1] * images.mean((2, 3), keepdim=True)
        return torch.addcmul(shifts, images, 1 + offsets[:, :1]).clamp_(low, high)

    def transform_boxes(self, boxes: Tensor, size: Sequence[int]) -> Tensor:
        """Transform corner `boxes` (N, K, 4) into the crop's coordinates. `size` is the image's (height, width)."""
        sides, starts, lengths = torch.tensor(size).flip(0), self.starts.flip(1), self.lengths.flip(1)
        fractions = (boxes.unflatten(2, (2, 2)) / sides - starts[:, None, None]) / lengths[:, None, None]
        fractions[self.flipped, :, :, 0] = 1 - fractions[self.flipped, :, :, 0].flip(2)
        return (fractions * sides).flatten(2)

    def crop_images(self, images: Tensor, size: Shape, mode: str = "bilinear") -> Tensor:
        sides = torch.tensor(images.shape[2:])
        starts, stops = ((ends * sides).round().long() for ends in (self.starts, self.starts + self.lengths))
        boxes = zip(starts.tolist(), stops.maximum(starts + 1).tolist(), self.flipped.tolist(), strict=True)
        crops = []
        for image, ((top, left), (bottom, right), flipped) in zip(images.split(1), boxes, strict=True):
            crop = F.interpolate(image[:, :, top:bottom, left:right], size, mode=mode)
            crops.append(crop.flip(3) if flipped else crop)
        return torch.cat(crops)

    def crop_feature_maps(self, maps: Tensor, size: Shape) -> Tensor:
        """Crop `maps` to `size` by area-weighted averaging of the source cells. The result is float32."""
        rows, columns = (self._compute_coverage(axis, maps.shape[2 + axis], size[axis]) for axis in (0, 1))
        columns = torch.where(self.flipped[:, None, None], columns.flip(1), columns)
        # The weights are separable. One matrix for both axes would be quadratic in the area.
        cells = maps.movedim(1, -1).float()
        cells = (rows.to(cells) @ cells.flatten(2)).unflatten(2, cells.shape[2:])
        return torch.einsum("nxw,nywc->nyxc", columns.to(cells), cells).contiguous().movedim(-1, 1)

    def _compute_coverage(self, axis: int, cell_count: int, output_size: int) -> Tensor:
        edges = (
            self.starts[:, axis, None] + self.lengths[:, axis, None] * torch.linspace(0, 1, output_size + 1)
        ) * cell_count
        covered = (edges[:, :, None] - torch.arange(cell_count)).clamp(0, 1).diff(dim=1)
        return covered / covered.sum(2, keepdim=True)


@dataclass(frozen=True)
class Augmentation:
    min_area: float = 1.0
    flips: bool = False
    max_area: float = 1.0  # above 1, a crop can zoom out
    color_jitter: float = 0.0
    slot_count: int = 0  # fixed views per image; 0 disables them

    def __or__(self, other: Augmentation) -> Augmentation:
        _, *larger = map(max, astuple(self), astuple(other), strict=True)
        return Augmentation(min(self.min_area, other.min_area), *larger)

    def sample_params(self, count: int, generator: torch.Generator, strength: float = 1.0) -> AugmentationParams:
        largest = 1 + (self.max_area - 1) * strength
        area_range = (self.max_area - self.min_area) * strength
        area, aspect, flip, *corner = torch.rand(5, count, generator=generator)
        side = (largest - area_range * area).sqrt()
        stretch = ((2 * aspect - 1) * 0.25 * ((1 - self.min_area) * strength)).exp()
        lengths = torch.stack([side / stretch, side * stretch], 1).clamp(max=largest**0.5)
        color_offsets = slots = None
        if self.color_jitter:
            color_offsets = (2 * torch.rand(count, 6, generator=generator) - 1) * self.color_jitter * strength
        if self.slot_count:
            kind, slots = (
                torch.rand(count, generator=generator),
                torch.randint(self.slot_count, (count,), generator=generator),
            )
            slots[kind < _MAX_UNCACHED_FRACTION * strength] = UNCACHED_SLOT
            slots[kind > 1 - _MAX_IDENTITY_FRACTION * (1 - strength)] = IDENTITY_SLOT
        return AugmentationParams(
            torch.stack(corner, 1) * (1 - lengths), lengths, flip < 0.5 * self.flips, color_offsets, slots
        )


NO_AUGMENTATION = Augmentation()
# Strongest first. The teacher selects the first level that preserves its predictions; a flip can change a digit's
# class.
AUGMENTATION_LEVELS = tuple(Augmentation(area, flips) for area in (0.5, 0.8) for flips in (True, False))
