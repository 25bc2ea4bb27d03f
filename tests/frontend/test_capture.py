"""Capture of inputs, outputs, training-only code and in-place operators, and rejection of unsupported models."""

import copy
import math
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

from slimc.errors import InputError
from slimc.frontend.capture import capture_model
from slimc.ir.ops import opaque, spatial
from tests.helpers.graph_checks import assert_outputs_close, check_float_export, check_pruning, get_prunable_groups
from tests.helpers.nets import (
    IMAGE_SHAPE,
    Net,
    capture_with_inputs,
    make_conv,
    make_conv_bn,
    wrap_function,
    wrap_in_convs,
)

SHAPES = [(1, *IMAGE_SHAPE)]


def make_two_head_net(arrange):
    def compute(m, x):
        features = m.stem(x)
        return arrange(m, m.a(features), m.b(features), features)

    return Net(compute, stem=make_conv(3, 16), a=make_conv(16, 5), b=make_conv(16, 7))


@pytest.mark.parametrize(
    ("arrange", "outputs"),
    [
        (lambda m, a, b, _: {"out": a, "aux": b}, [("out", 5), ("aux", 7)]),
        (lambda m, a, b, _: (a, [b, a]), [("output_0", 5), ("output_1_0", 7), ("output_1_1", 5)]),
        (lambda m, a, b, _: (a, b) if m.training else a, [("output", 5)]),
    ],
)
def test_capture_preserves_output_names_order_and_width(arrange, outputs):
    graph, inputs = capture_with_inputs(make_two_head_net(arrange))
    pruned = check_pruning(graph, inputs)
    declared = check_float_export(pruned, inputs).graph.output
    assert [(value.name, value.type.tensor_type.shape.dim[1].dim_value) for value in declared] == outputs
    pruned.module.train()
    sum(output.sum() for output in pruned(*inputs)).backward()
    assert all(parameter.grad.any() for parameter in pruned.module.parameters())


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.color, self.distance, self.last = make_conv(3, 16), make_conv(2, 16), make_conv(16, 8)

    def forward(self, image, depth):
        return self.last(self.color(image) + self.distance(depth))


def test_capture_preserves_input_names():
    graph, inputs = capture_with_inputs(TwoInputs(), IMAGE_SHAPE, (2, 12, 12))
    assert get_prunable_groups(graph) == {"color": (16, 1)}
    model = check_float_export(check_pruning(graph, inputs), inputs)
    assert [value.name for value in model.graph.input] == ["image", "depth"]


def test_capture_uses_eval_mode_without_modifying_model():
    model = Net(
        lambda m, x: m.last(F.dropout(m.first(x), 0.5, m.training)), first=make_conv_bn(3, 8), last=make_conv(8, 4)
    )
    state, x = copy.deepcopy(model.state_dict()), torch.randn(2, *IMAGE_SHAPE)
    graph = capture_model(model, SHAPES)
    assert model.training and all(torch.equal(state[key], value) for key, value in model.state_dict().items())
    assert_outputs_close(graph(x), [model.eval()(x)])
    check_float_export(graph, [x])


def test_capture_accepts_fx_traced_module():
    graph, inputs = capture_with_inputs(
        fx.symbolic_trace(nn.Sequential(make_conv_bn(3, 16), nn.ReLU(), make_conv(16, 4)))
    )
    assert [value.name for value in check_float_export(check_pruning(graph, inputs), inputs).graph.input] == ["input"]


def check_input_shape(x):
    if x.shape[1] != 16:
        raise ValueError("expected 16 input channels")
    return x


def add_to_slice(x):
    x[:, :8] += 1
    return x


def clamp_view(x):
    x.flatten(2).relu_()
    return x


def modify_view_base(x):
    view = x[:, 4:]
    x.mul_(2)
    return torch.cat([view, x[:, :4]], 1)


def assign_row(x):
    x[:, :, -1] = x[:, :, 0] * 3
    return x


def fill_buffer(x):
    result = x.new_zeros(x.shape[0], 16, 14, 12)
    result[:, :, 1:-1] = x
    return result[:, :, 2:]


def run_without_gradients(x):
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        shifted, gate = x + 1, x.tanh()
    return shifted * gate


def add_window_mask(x):
    mask = torch.arange(12.0).view(1, 2, 6, 1, 1).expand(x.shape[0], -1, -1, -1, -1).reshape(-1, 6, 1, 1)
    windows = x.permute(0, 2, 3, 1).reshape(-1, 6, 12, 16) + mask
    return windows.reshape(-1, 12, 12, 16).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    "function",
    [
        check_input_shape,
        add_to_slice,
        clamp_view,
        modify_view_base,
        assign_row,
        fill_buffer,
        run_without_gradients,
        add_window_mask,
    ],
)
def test_python_and_in_place_code_stays_prunable(function):
    graph, inputs = capture_with_inputs(wrap_in_convs(function))
    assert not graph.find_function_nodes(opaque.call)
    assert sum(size for size, _ in get_prunable_groups(graph).values()) == 16
    check_float_export(check_pruning(graph, inputs), inputs, dynamic_batch=True)


@pytest.mark.parametrize(
    "mean", [lambda x: x.mean((2, 3)), lambda x: x.mean(3).mean(2), lambda x: x.flatten(2).mean(-1)]
)
def test_capture_converts_spatial_mean_to_global_pool(mean):
    graph, _ = capture_with_inputs(nn.Sequential(make_conv(3, 8), wrap_function(mean), nn.Linear(8, 4)))
    assert [node.name.split("_")[0] for node in graph.nodes[2:4]] == ["global", "reshape"]
    assert len(graph.find_function_nodes(spatial.global_pool)) == 1


def test_normalize_of_zero_input_has_finite_gradients():
    graph, inputs = capture_with_inputs(wrap_in_convs(lambda x: F.normalize(F.relu(x - 100), dim=1)))
    graph(*inputs)[0].sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in graph.module.parameters())


def test_capture_sets_fixes_batch_for_fixed_batch_size():
    model = nn.Sequential(make_conv(3, 4), wrap_function(lambda x: x.view(1, -1)), nn.Linear(576, 10))
    graph, x = capture_model(model, SHAPES), torch.randn(5, *IMAGE_SHAPE)
    assert graph.signature.fixes_batch
    assert_outputs_close(graph(x), [torch.cat([model(row[None]) for row in x])])
    check_pruning(graph, [x])


def branch_on_values(x):
    if x.mean() > 0:
        return x + 1
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branch_on_values, r"control flow.*test_capture.py:\d+ \(`if x.mean\(\) > 0:`\).*torch.where"),
        (lambda x: x[x > 0], "size of a result depends on the input's values.*Compile the model up to"),
        (lambda x: F.dropout(x, 0.5), "random.*self.training"),
        (lambda x: x / 0, "NaN or infinite.*Check its weights"),
        (lambda x: (x, "cat"), "returns a str. Return tensors"),
        (lambda x: None, "returns no tensor. Return"),
    ],
)
def test_capture_errors_state_cause_and_fix(function, message):
    with pytest.raises(InputError, match=message):
        capture_model(wrap_function(function), SHAPES)


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (TwoInputs(), SHAPES),
        (make_conv(3, 8), [(1, 4, 12, 12)]),
        (make_conv(3, 8), [(1, 3, 0, 12)]),
        (make_conv(3, 8), [(3,)]),
    ],
)
def test_capture_rejects_invalid_or_missing_input_shape(model, shapes):
    with pytest.raises(InputError, match="--input-shape"):
        capture_model(model, shapes)


def test_model_that_is_finite_only_for_unit_range_inputs_is_captured():
    model = Net(lambda m, x: m.conv(x.sqrt()), conv=make_conv(IMAGE_SHAPE[0], 4)).eval()
    image = torch.rand(3, *IMAGE_SHAPE)
    torch.testing.assert_close(capture_model(model, SHAPES)(image)[0], model(image))


def test_attribute_that_shadows_the_modules_method_is_accepted():
    model = Net(lambda m, x: m.modules[0](x), conv=make_conv(IMAGE_SHAPE[0], 4)).eval()
    model.modules = [model.conv]
    image = torch.rand(3, *IMAGE_SHAPE)
    torch.testing.assert_close(capture_model(model, SHAPES)(image)[0], model(image))


def test_attributes_that_cannot_be_copied_are_shared():
    scaled = Net(lambda m, x: m.conv(x) * m.config.pi, conv=make_conv_bn(IMAGE_SHAPE[0], 4), config=math)
    model = Net(lambda m, x: m.body(x), body=scaled, state={"lock": threading.Lock()})
    graph, image = capture_model(model, SHAPES), torch.rand(3, *IMAGE_SHAPE)
    assert scaled.conv.training
    torch.testing.assert_close(graph(image)[0], model.eval()(image))
