"""Models over protobuf's size limit. Expanded tensors have the size without the memory."""

import pytest
import torch
from torch import nn

import slimc
from slimc.frontend.size_limit import MAX_WEIGHT_COUNT, check_weight_count


def build_linear(weight_count):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(torch.zeros(1, 1, dtype=torch.float16).expand(weight_count // 1000, 1000))
    return layer


def test_compile_of_oversized_module_raises_input_error():
    with pytest.raises(slimc.InputError, match=r"536,870,000 weights.*500,000,000"):
        slimc.compile(build_linear(2**29), slimc.Plan(progress=False))


@pytest.mark.parametrize("arch", [None, "timm:resnet18"])
def test_compile_of_oversized_file_raises_input_error(tmp_path, arch):
    model = build_linear(2**29)
    torch.save(model.state_dict() if arch else model, tmp_path / "model.pt")
    with pytest.raises(slimc.InputError, match="over the limit of 500,000,000"):
        slimc.compile(tmp_path / "model.pt", slimc.Plan(arch=arch, progress=False))


def test_check_weight_count_counts_tied_tensors_once():
    weight = build_linear(MAX_WEIGHT_COUNT).weight
    check_weight_count([weight, weight.detach()])
    with pytest.raises(slimc.InputError):
        check_weight_count([weight, torch.zeros(1)])
