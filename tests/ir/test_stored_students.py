"""Loading of a student.json whose signature omits the optional fields."""

import json

import safetensors.torch
import torch

import slimc

LAYOUT = {
    "format": 1,
    "signature": {
        "input_names": ["x"],
        "input_shapes": [[1, 2]],
        "output_names": ["output"],
        "output_layout": 0,
        "fixes_batch": False,
    },
    "nodes": [
        {"name": "x", "inputs": [], "input": "x"},
        {
            "name": "head",
            "inputs": ["x"],
            "layer": "head",
            "op": "Linear",
            "options": {"in_features": 2, "out_features": 1, "bias": False},
            "tensors": {"weight": "head.weight"},
        },
    ],
    "outputs": ["head"],
}


def test_load_accepts_signature_without_detector(tmp_path):
    (tmp_path / "student.json").write_text(json.dumps(LAYOUT))
    safetensors.torch.save_file({"head.weight": torch.tensor([[2.0, 3.0]])}, tmp_path / "student.safetensors")
    assert slimc.load(tmp_path)(torch.tensor([[1.0, 10.0]])).item() == 32
