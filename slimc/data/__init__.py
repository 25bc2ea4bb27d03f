"""Training and validation data from image directories, label tables, Python objects or a synthetic generator."""

from slimc.data.factory import find_common_image_size, infer_tensor_shapes, open_data
from slimc.data.preprocessing import Preprocessing
from slimc.data.samples import Batch, DataSplits, LabelSpec, Samples

__all__ = [
    "Batch",
    "DataSplits",
    "LabelSpec",
    "Preprocessing",
    "Samples",
    "find_common_image_size",
    "infer_tensor_shapes",
    "open_data",
]
