"""slimc's own latency gate: compiled files against their float originals, through `slimc bench`.

    python -m benchmarks.latency_suite [options of slimc bench]

The limits are ratios with wide margins. They catch a lost fusion or rewrite on any machine, not a few percent.
"""

import sys
import tempfile
from pathlib import Path

import tomli_w
import torch
import torchvision

import slimc
from slimc.cli import main as run_command

SIZE = 128
# Architecture, pruning ratio, and maximum latency relative to the float original.
CASES = (
    ("resnet18", None, 0.85),
    ("resnet18", 0.5, 0.4),
    ("mobilenet_v2", None, 1.0),
    ("mobilenet_v3_small", None, 1.5),
)


def write_suite(directory: Path) -> Path:
    cases = []
    for architecture, prune, ratio in CASES:
        torch.manual_seed(0)
        model = torchvision.models.get_model(architecture, num_classes=10).train()
        images = torch.randn(2, 16, 3, SIZE, SIZE)
        with torch.no_grad():  # random weights suffice for timing once BatchNorm bounds the activations
            torch.optim.swa_utils.update_bn([images[0]], model)
        passes = ["prune-channels", "calibrate"] if prune else ["calibrate"]
        data = tuple(map(torch.utils.data.TensorDataset, images))
        result = slimc.compile(
            model.eval(), slimc.Plan(data=data, prune=prune, passes=passes, time="1m", progress=False)
        )
        name, original = f"{architecture}-pruned" if prune else architecture, f"{architecture}.onnx"
        (directory / f"{name}.int8.onnx").write_bytes(result.int8_onnx)
        if not prune:
            (directory / original).write_bytes(result.float_onnx)
        cases.append(
            {"name": name, "model": f"{name}.int8.onnx", "against": original, "max_regression": 100 * ratio - 100}
        )
    suite = directory / "suite.toml"
    suite.write_text(tomli_w.dumps({"format": 1, "case": cases}))
    return suite


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run_command(["bench", str(write_suite(Path(scratch))), *sys.argv[1:]])
