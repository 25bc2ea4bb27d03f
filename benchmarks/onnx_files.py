"""Export models with PyTorch's own exporter, and run ONNX files over images."""

from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import nn

from benchmarks.images import Images

INPUT_NAME = "input"


def export_onnx(model: nn.Module, size: int, path: Path) -> None:
    model = model.to(memory_format=torch.contiguous_format).eval()
    program = torch.onnx.export(
        model, (torch.zeros(1, 3, size, size),), input_names=[INPUT_NAME], opset_version=20, verbose=False
    )
    program.save(path, external_data=False)


def open_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def build_input_feeds(images: Images) -> list[dict[str, np.ndarray]]:
    return [{INPUT_NAME: image[None].numpy()} for image, _ in images]


def compute_logits(path: Path, images: Images) -> np.ndarray:
    """Return one row per image, with multiple outputs concatenated."""
    session = open_session(path)
    name = session.get_inputs()[0].name
    return np.vstack([np.hstack(session.run(None, {name: image[None].numpy()})) for image, _ in images])


def load_or_compute_logits(path: Path, images: Images) -> np.ndarray:
    """Return the logits of the model at `path` on `images`, cached beside it until the file changes."""
    cache_path = path.with_suffix(".logits.npy")
    if not cache_path.exists() or cache_path.stat().st_mtime < path.stat().st_mtime:
        np.save(cache_path, compute_logits(path, images))
    return np.load(cache_path)


def compute_correct_mask(logits: np.ndarray, images: Images) -> np.ndarray:
    return logits.argmax(1) == images.labels.numpy()


def compute_logit_error(logits: np.ndarray, reference: np.ndarray) -> float:
    """Return the RMS error over the deviation of `reference`, without the per-image shift that softmax ignores."""
    return float(np.sqrt((logits - reference).var(axis=1).mean() / reference.var(axis=1).mean()))
