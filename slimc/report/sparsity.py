"""Weight sparsity and compressed size of the int8 model after unstructured pruning."""

import gzip
from typing import Any

import numpy as np
import onnx

from slimc.report.export_result import ExportResult


def measure_sparsity(export: ExportResult) -> dict[str, Any] | None:
    """Return the zero fraction and the gzip sizes before and after pruning, or None if no weights were zeroed."""
    if export.unpruned_int8_file is None:
        return None
    initializers = map(onnx.numpy_helper.to_array, onnx.load_from_string(export.int8_file).graph.initializer)
    weights = [values for values in initializers if values.dtype == np.int8 and values.ndim > 1]
    return {
        "zeros": sum(int((values == 0).sum()) for values in weights) / max(1, sum(values.size for values in weights)),
        "gzip_bytes": len(gzip.compress(export.int8_file)),
        "dense_gzip_bytes": len(gzip.compress(export.unpruned_int8_file)),
    }
