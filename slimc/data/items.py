"""Conversion of dataset items and data loader batches to input and label tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from slimc.data.boxes import CROWD, MAX_OBJECTS, filter_valid_boxes, pad_boxes
from slimc.data.image_files import InvalidImageError
from slimc.data.image_transform import ImageInput, is_image_shape
from slimc.data.masks import transform_mask
from slimc.data.preprocessing import Preprocessing
from slimc.data.samples import Batch, LabelSpec, Shape
from slimc.data.texts import encode_texts
from slimc.errors import InputError

_INPUT_KEYS = ("pixel_values", "image", "images", "img", "input", "inputs", "x", "data")
_LABEL_KEYS = ("label", "labels", "target", "targets", "y", "class", "cls", "mask", "masks")
_ITEM_FORMAT_HINT = (
    "Yield input, (input, label), (input, input, label), ((inputs...), label) or a dict with 'image', 'label'."
)


def is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def split_inputs_and_label(element: Any, input_count: int) -> tuple[list[Any], Any]:
    """Return the `input_count` inputs and the label (or None) of an item or a batch."""
    if isinstance(element, Mapping):
        by_name = {str(key).lower(): value for key, value in element.items()}
        label = next((by_name[key] for key in _LABEL_KEYS if key in by_name), None)
        inputs = [value for key, value in by_name.items() if key not in _LABEL_KEYS and _is_input(value)]
        if len(inputs) != input_count and (key := next((key for key in _INPUT_KEYS if key in by_name), None)):
            inputs = split_inputs_and_label(by_name[key], input_count)[0]
    elif not isinstance(element, tuple | list):
        inputs, label = [element], None
    elif element and isinstance(element[0], tuple | list | Mapping):
        inputs = list(element[0].values() if isinstance(element[0], Mapping) else element[0])
        label = element[1] if len(element) > 1 else None
    else:
        inputs, rest = list(element[:input_count]), element[input_count:]
        label = rest[0] if rest else None
        if len(rest) > 1 and getattr(label, "ndim", 0) > 2 and not isinstance(rest[1], str | list | tuple):
            inputs.append(label)  # more likely an additional input than a label followed by metadata
    if len(inputs) != input_count or not all(map(_is_input, inputs)):
        raise InputError(
            f"The model has {input_count} input(s), but the data yields {_describe_value(element)}. {_ITEM_FORMAT_HINT}"
        )
    return inputs, label


class ItemConverter:
    """Converts dataset items and batches to the model's inputs.

    Float tensors are not preprocessed. PIL images and uint8 arrays are preprocessed in the same way as image files.
    """

    def __init__(
        self, shapes: Sequence[Shape], preprocessing: Preprocessing | None, label_spec: LabelSpec | None = None
    ) -> None:
        self.shapes, self._label_kind = shapes, label_spec and label_spec.kind
        self.applied_preprocessing: Preprocessing | None = None
        self.dropped_labels: str | None = None
        self._preprocessing = preprocessing
        self._image_inputs: dict[Shape, ImageInput] = {}

    def is_batch(self, element: Any) -> bool:
        if self._is_unstacked(element):
            return True
        first = split_inputs_and_label(element, len(self.shapes))[0][0]
        return is_array(first) and first.ndim == len(self.shapes[0])

    def _is_unstacked(self, element: Any) -> bool:
        """Return whether `element` is an (images, targets) pair of lists, as detection loaders collate batches."""
        return (
            len(self.shapes) == 1
            and isinstance(element, tuple | list)
            and len(element) > 1
            and all(isinstance(column, tuple | list) and len(column) == len(element[0]) for column in element)
            and all(_is_input(sample) and getattr(sample, "ndim", 0) < len(self.shapes[0]) for sample in element[0])
        )

    def convert_batch(self, element: Any) -> Batch:
        if self._is_unstacked(element):
            return self.convert_items(list(zip(*element, strict=True)))
        inputs, label = split_inputs_and_label(element, len(self.shapes))
        if self._label_kind and (is_array(label) or isinstance(label, tuple | list)) and len(label) == len(inputs[0]):
            return self.convert_items(list(zip(zip(*inputs, strict=False), label, strict=False)))
        tensors = tuple(self._convert_input(values, shape) for values, shape in zip(inputs, self.shapes, strict=True))
        if len({len(tensor) for tensor in tensors}) > 1:
            raise InputError(f"The inputs must have equal batch sizes, got {_describe_value(element)}.")
        labels = self._convert_labels(label)
        if labels is not None and labels.shape[:1] != tensors[0].shape[:1]:
            self.dropped_labels, labels = f"{_describe_value(labels)} for {len(tensors[0])} inputs", None
        return Batch(tensors, labels)

    def convert_items(self, items: Sequence[Any]) -> Batch:
        parts = [split_inputs_and_label(item, len(self.shapes)) for item in items]
        inputs = tuple(
            self._convert_input([part[0][index] for part in parts], shape) for index, shape in enumerate(self.shapes)
        )
        labels = [
            label
            for item_inputs, raw_label in parts
            if (label := self._convert_sample_label(raw_label, item_inputs[0])) is not None
        ]
        if len({label.shape for label in labels}) > 1:
            self.dropped_labels, labels = "tensors whose shape varies", []
        return Batch(inputs, torch.stack(labels) if len(labels) == len(items) else None)

    def _convert_input(self, samples: Any, shape: Shape) -> Tensor:
        """Copy a batched array or a list of samples to a new float32 tensor."""
        if isinstance(samples, Image.Image) or (is_array(samples) and samples.ndim == 0):
            raise InputError(
                f"The loader yields {_describe_value(samples)} for a batch. Its collate_fn must stack the samples."
            )
        if len(samples) and is_image_shape(shape) and _is_pixels(samples[0]):
            if shape not in self._image_inputs:
                self._image_inputs[shape] = ImageInput(shape, self._preprocessing)
            image_input = self._image_inputs[shape]
            self.applied_preprocessing = self.applied_preprocessing or image_input.preprocessing
            return image_input.normalize_batch([image_input.resize_to_pixels(_as_image(sample)) for sample in samples])
        chunks = [samples] if is_array(samples) else [s[None] if is_array(s) else s for s in samples]
        for chunk in chunks:
            if not is_array(chunk) or tuple(chunk.shape[1:]) != shape[1:]:
                raise InputError(
                    f"The data has a sample that is {_describe_value(chunk[0] if is_array(chunk) else chunk)}, but the "
                    f"model's input takes {shape[1:]}. Resize in the dataset's transform, or set the input shape "
                    "(example_inputs) to match."
                )
        memory_format = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        batch = torch.empty((len(samples), *shape[1:]), dtype=torch.float32, memory_format=memory_format)
        for destination, chunk in zip(batch.split(list(map(len, chunks))), chunks, strict=True):
            destination.copy_(_as_tensor(chunk))
        return batch

    def _convert_sample_label(self, raw_label: Any, image: Any) -> Tensor | None:
        """Convert one sample's label. If slimc resizes `image`, boxes and masks get the same transform."""
        if self._label_kind == "text" and isinstance(raw_label, str):
            return encode_texts([raw_label])[0]
        size = transform = None
        if self._label_kind in ("boxes", "masks") and self.shapes[0] in self._image_inputs and _is_pixels(image):
            size = _as_image(image).size
            transform = self._image_inputs[self.shapes[0]].compute_transform(size)
        if self._label_kind == "boxes" and isinstance(raw_label, Mapping) and {"boxes", "labels"} <= set(raw_label):
            corners, classes = (np.asarray(raw_label[key], dtype=np.float64) for key in ("boxes", "labels"))
            corners = corners.reshape(-1, 4) if transform is None else transform.transform_boxes(corners)
            kinds = CROWD * np.asarray(raw_label.get("iscrowd", 0 * classes))
            return pad_boxes(filter_valid_boxes(np.column_stack([corners, classes, kinds]), "A sample"), MAX_OBJECTS)
        label = self._convert_labels(raw_label)
        if self._label_kind == "masks" and size and transform and label is not None and label.squeeze(0).dim() == 2:
            try:
                return torch.from_numpy(transform_mask(label.squeeze(0).numpy(), size, transform)).long()
            except InvalidImageError as error:
                raise InputError(
                    f"A sample's mask does not match its image: {error}. Give both the same size."
                ) from None
        return label

    def _convert_labels(self, raw_label: Any) -> Tensor | None:
        if raw_label is None:
            return None
        try:
            labels = _as_tensor(raw_label)
        except TypeError, ValueError, RuntimeError:
            self.dropped_labels = _describe_value(raw_label)
            return None
        return labels.to("cpu", torch.float32 if labels.is_floating_point() else torch.int64, copy=True)


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().as_subclass(Tensor)
    return torch.from_numpy(np.array(value))  # copy: the array may be read-only or have negative strides


def _is_input(value: object) -> bool:
    return is_array(value) or isinstance(value, Image.Image)


def _is_pixels(sample: Any) -> bool:
    return isinstance(sample, Image.Image) or sample.dtype in (torch.uint8, np.dtype(np.uint8))


def _as_image(sample: Any) -> Image.Image:
    if isinstance(sample, Image.Image):
        return ImageOps.exif_transpose(sample)
    pixels = _as_tensor(sample).cpu()
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4):
        pixels = pixels.permute(1, 2, 0)
    if pixels.ndim != 2 and (pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4)):
        raise InputError(
            f"The data has a uint8 sample that is {_describe_value(sample)}. Give pixels as CHW, HWC or HW."
        )
    return Image.fromarray((pixels.squeeze(2) if pixels.ndim == 3 else pixels).numpy())


def _describe_value(value: Any) -> str:
    if is_array(value):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)[:8]}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe_value, value[:4]))}{', ...' if len(value) > 4 else ''})"
    return f"a value of type {type(value).__name__}"
