"""A file for any built-in target computes the same outputs in a default session on x86 without VNNI."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from slimc.frontend.capture import capture_model
from slimc.targets.lowering.onnx_lowering import lower_to_onnx
from slimc.targets.runtime import agent
from slimc.targets.runtime.sessions import describe_host, open_session
from slimc.targets.spec import list_builtin_names, resolve_target
from tests.helpers.graph_checks import quantize_graph
from tests.helpers.machines import start_emulated_agent

SHAPE = (1, 32, 4, 8)


class SaturatingNetwork(nn.Module):
    """Has each kind of integer product, with operands near the top of their ranges."""

    def __init__(self):
        super().__init__()
        self.dense, self.depthwise = nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 3, padding=1, groups=32)
        self.grouped, self.linear = nn.Conv2d(32, 32, 1, groups=2), nn.Linear(32, 32)
        self.matrix = nn.Parameter(torch.empty(8, 8))
        for parameter in self.parameters():
            nn.init.uniform_(parameter, 0.9, 1)

    def forward(self, a, b, c, d, e, f, g):
        return (
            self.dense(a),
            self.depthwise(b),
            self.grouped(c),
            self.linear(d.flatten(2)),
            e @ self.matrix,
            f @ g.transpose(2, 3),
        )


@pytest.fixture(scope="module")
def run_without_vnni():
    if (host := describe_host(1)).architecture == "x86-64" and not host.vnni:
        yield lambda model, inputs: open_session(model).run(None, inputs)
    else:
        with start_emulated_agent("Haswell") as call:
            yield lambda model, inputs: call("measure_cold_start", model=model, inputs=inputs)["outputs"]


def measure_errors(target, run):
    """Return the error of each output, relative to the same file without fusion, which cannot saturate."""
    torch.manual_seed(0)
    inputs = list(torch.empty(7, *SHAPE).uniform_(0.9, 1))
    graph = quantize_graph(capture_model(SaturatingNetwork(), [SHAPE] * 7), inputs, target)
    model = lower_to_onnx(graph, target)
    feed = {value.name: x.numpy() for value, x in zip(model.graph.input, inputs, strict=True)}
    options = agent.create_session_options(1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = agent.create_session(model.SerializeToString(), options).run(None, feed)
    return [np.abs(a - b).max() / b.max() for a, b in zip(run(model.SerializeToString(), feed), expected, strict=True)]


def test_builtin_targets_without_vnni_flag_have_one_of_two_portable_encodings():
    targets = [target for target in map(resolve_target, list_builtin_names()) if not target.vnni]
    assert {(target.activation_type, target.weight_limit) for target in targets} == {("uint8", 64), ("int8", 64)}


@pytest.mark.parametrize("name", ["arm64", "x86-64"])
def test_default_weight_range_does_not_saturate(name, run_without_vnni):
    np.testing.assert_array_less(measure_errors(resolve_target(name), run_without_vnni), 0.01)


def test_target_file_with_full_weight_range_loads_and_saturates(run_without_vnni, tmp_path):
    (path := tmp_path / "full.toml").write_text('format = 1\nname = "full"\narchitecture = "arm64"\nweight_limit = 127')
    dense_error, *_ = measure_errors(resolve_target(path), run_without_vnni)
    assert dense_error > 0.1
