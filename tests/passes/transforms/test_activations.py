import pytest
import torch
import torch.nn.functional as F
from torch import nn

from slimc.errors import InputError
from slimc.passes.analysis.branches import find_gates
from slimc.passes.pruning.reconstruction import ImportanceStatistics
from slimc.passes.transforms.activations import replace_with_relu
from slimc.passes.transforms.gates import remove_gates
from tests.helpers.classifiers import (
    create_conv,
    create_conv_block,
    create_head,
    train_model,
)
from tests.helpers.graph_checks import assert_outputs_close, check_float_export
from tests.helpers.passes import capture_image_model, run_passes


def test_replace_with_relu_changes_only_named_activations():
    model = nn.Sequential(create_conv(3, 8), nn.SiLU(), create_conv(8, 8), nn.GELU())
    x = torch.randn(2, 3, 16, 16)
    assert_outputs_close(replace_with_relu(capture_image_model(model), ["1.silu"])(x), [model[2:](F.relu(model[0](x)))])


class Gate(nn.Module):
    def __init__(self, channels, expands=False):
        super().__init__()
        self.expands = expands
        self.factors = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), create_conv(channels, 4, 1), nn.SiLU(), create_conv(4, channels, 1)
        )

    def forward(self, x):
        factors = self.factors(x).sigmoid()
        return x * (factors.expand_as(x) if self.expands else factors)


@pytest.mark.parametrize("reader", [create_conv(8, 8), nn.ReLU()], ids=["folded", "kept"])
@pytest.mark.parametrize("expands", [False, True])
def test_remove_gates_substitutes_mean(reader, expands):
    model, x = nn.Sequential(create_conv(3, 8), Gate(8, expands), reader, create_conv(8, 2)), torch.randn(9, 3, 16, 16)
    x += torch.randn(9, 3, 1, 1)
    graph = remove_gates(capture_image_model(model), ["1.factors.1"], [(x[:4],), (x[4:],)])
    mean = model[1].factors(model[0](x)).sigmoid().mean(0)
    assert not find_gates(graph)
    assert_outputs_close(graph(x), [model[2:](model[0](x) * mean)])
    check_float_export(graph, [x], dynamic_batch=True)


def test_gate_saliency_is_lowest_for_near_constant_gate():
    model = nn.Sequential(create_conv(3, 8), Gate(8), create_conv(8, 8), Gate(8), create_conv(8, 2))
    with torch.no_grad():
        model[1].factors[3].weight *= 0.01
    saliencies = ImportanceStatistics(
        capture_image_model(model), [(torch.randn(8, 3, 16, 16) + torch.randn(8, 3, 1, 1),)]
    ).gate_saliency
    assert [gate.name for gate in sorted(saliencies, key=saliencies.get)] == ["1.factors.1", "3.factors.1"]


def test_remove_gates_pass_rejects_unknown_name():
    model = train_model(
        nn.Sequential(create_conv_block(3, 16), Gate(16), create_conv_block(16, 16), create_head(16, 4))
    )
    assert not find_gates(run_passes(model, {"name": "remove-gates"})[0])
    with pytest.raises(InputError, match=r"gates contains unknown names: 2\.0; valid names: 1\.factors\.1"):
        run_passes(model, {"name": "remove-gates", "gates": ["2.0"]})
