"""The preflight check adapts a model to training and export, or rejects it with the layer's name."""

import onnx
import pytest
import torch
from torch import nn
from torchvision.ops import DeformConv2d

from slimc.driver.preflight import run_preflight
from slimc.errors import InputError
from slimc.frontend.capture import capture_model
from slimc.ir.channel_resize import prune_channels
from slimc.ir.ops.layers import FROZEN_BATCH_NORMS
from slimc.ir.verify import compute_normalized_deviation
from slimc.passes.analysis.branches import find_branches, find_gates
from slimc.passes.rewrites.fold import fold_constants
from slimc.targets.lowering.onnx_lowering import lower_to_onnx
from slimc.targets.spec import Target
from slimc.utils.device import DeviceConfig
from tests.helpers import graph_checks
from tests.helpers.classifiers import IMAGES, TRAIN, create_conv_block, create_head
from tests.helpers.compile import FIXED_STEP_PASSES, compile_model
from tests.helpers.nets import Net, make_conv, make_residual, make_squeeze_excite, wrap_function, wrap_in_convs
from tests.helpers.passes import has_note, make_distill_entry, run_passes

SHAPES = [(1, *TRAIN[0].shape[1:])]
HEADS = {"pooled": lambda: create_head(16, 4), "dense": lambda: make_conv(16, 3), "scalar": lambda: create_head(16, 1)}


def run_norm_check(model, **options):
    """Return the graph that the passes receive, and their context."""
    return run_passes(model.eval(), data=IMAGES, task="regression", **options)


def list_frozen_names(graph):
    return [node.target for node in graph.find_module_nodes(*FROZEN_BATCH_NORMS)]


def measure_train_mode_deviation(graph, model, inputs=IMAGES[1][:32]):
    return compute_normalized_deviation(graph.copy().module.train()(inputs), [model.eval()(inputs)])


def run_autocast_preflight(model):
    """Run the check with bfloat16 autocast, which PyTorch emulates on a CPU without it."""
    graph, context = run_norm_check(model)
    arguments = context.data, context.trainer.task, context.target, context.export_options
    return run_preflight(graph, None, *arguments, DeviceConfig(torch.device("cpu"), bfloat16=True))


def create_target(**fields):
    return Target.model_validate({"format": 1, "name": "board", "architecture": "x86-64"} | fields)


@pytest.mark.parametrize(("head", "mean", "variance"), [("pooled", 0, 1), ("dense", -3, 1), ("scalar", 0.1, 500)])
def test_preflight_with_unusual_norm_statistics_preserves_function_in_train_mode(head, mean, variance):
    model = nn.Sequential(create_conv_block(3, 16), create_conv_block(16, 16), HEADS[head]())
    for block in model[:2]:
        block[1].running_mean.fill_(mean), block[1].running_var.fill_(variance)
    assert measure_train_mode_deviation(capture_model(model, SHAPES), model) > 0.5
    graph, context = run_norm_check(model)
    assert measure_train_mode_deviation(graph, model) < 0.05
    assert has_note(context, "statistics stay frozen in 0.1")


def test_preflight_with_matching_norm_statistics_keeps_batch_statistics(classifier):
    graph, _ = run_passes(classifier)
    assert not list_frozen_names(graph)


def test_preflight_with_shifted_data_restates_norms(classifier):
    inputs = 1.5 * IMAGES[0] + 0.3
    graph, _ = run_passes(classifier, data=(inputs[:64], inputs[64:]))
    before = measure_train_mode_deviation(capture_model(classifier, SHAPES), classifier, inputs)
    assert not list_frozen_names(graph) and measure_train_mode_deviation(graph, classifier, inputs) < before / 2


def test_preflight_with_shared_norm_freezes_only_that_norm():
    body = Net(lambda m, x: m.norm(m.conv(m.norm(x))), conv=make_conv(16, 16), norm=nn.BatchNorm2d(16))
    model = nn.Sequential(create_conv_block(3, 16), create_conv_block(16, 16), create_conv_block(16, 16), body)
    torch.optim.swa_utils.update_bn([IMAGES[0]], model)
    assert set(list_frozen_names(run_norm_check(model)[0])) == {"3.norm"}


def test_preflight_with_untrained_student_keeps_batch_statistics(classifier):
    graph, _ = run_passes(nn.Sequential(create_conv_block(3, 8), create_head(8, 4)), teacher=classifier)
    assert not list_frozen_names(graph)


def test_frozen_norm_survives_training_pruning_serialization_and_folding():
    model = nn.Sequential(create_conv_block(3, 16), create_head(16, 4)).eval()
    graph, _ = run_passes(model, make_distill_entry(steps=3, rate=1e-7), data=IMAGES, task="regression")
    assert not graph.module.get_submodule("0.1").running_mean.any()
    assert measure_train_mode_deviation(graph, model) < 0.01
    pruned = graph_checks.round_trip_graph(prune_channels(graph, {"0.0": range(8)}))
    assert list_frozen_names(pruned) == ["0.1"]
    folded = fold_constants(pruned.copy()).recompile_and_infer_shapes()
    graph_checks.assert_outputs_close(pruned.module.train()(IMAGES[1]), folded(IMAGES[1]))


def test_compile_with_layout_sensitive_operator_trains():
    model = nn.Sequential(
        make_conv(3, 16), nn.MaxPool3d((1, 3, 3), (2, 1, 2)), create_conv_block(8, 32), create_head(32, 4)
    )
    assert compile_model(model.eval(), IMAGES, FIXED_STEP_PASSES).report["training"]


def test_preflight_with_dtype_sensitive_operator_keeps_autocast():
    blend = Net(lambda m, x: torch.lerp(x, m.conv(x), 0.5), conv=make_conv(3, 3))
    assert run_autocast_preflight(nn.Sequential(blend, make_conv(3, 4))).device_config.bfloat16


def test_preflight_with_large_activation_offset_disables_autocast():
    model = wrap_in_convs(lambda x: x - 1000)
    nn.init.constant_(model.first.bias, 1000)  # adjacent bfloat16 values are 4 apart here
    result = run_autocast_preflight(model)
    assert not result.device_config.bfloat16 and "Training uses float32" in result.notes[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + x // 0.5, r"middle\.floor_divide .*detach its input"),
        (lambda x: torch.erf(x.double()).float() + torch.tan(x.double()).float(), r"float model .* at middle\."),
    ],
)
def test_preflight_with_unsupported_operator_names_layer(function, message):
    with pytest.raises(InputError, match=message):
        run_norm_check(wrap_in_convs(function))


def test_find_branches_with_global_skip_keeps_last_layers():
    model = make_residual(make_conv(3, 8), make_residual(make_conv(8, 8)), make_conv(8, 3))
    assert [branch.name for branch in find_branches(capture_model(model, SHAPES))] == ["body.1.body.0"]
    in_sequence = capture_model(nn.Sequential(make_residual(make_conv(3, 3)), make_residual(make_conv(3, 3))), SHAPES)
    assert [branch.name for branch in find_branches(in_sequence)] == ["1.body.0"]
    assert not find_gates(capture_model(make_squeeze_excite(3), SHAPES))


def test_compile_with_deformable_conv_uses_required_opset():
    layer = Net(lambda m, x: m.conv(x, m.offsets(x)), offsets=make_conv(3, 18), conv=DeformConv2d(3, 4, 3, padding=1))
    model = nn.Sequential(layer, create_head(4, 4)).eval()
    assert onnx.load_from_string(compile_model(model, IMAGES).int8_onnx).opset_import[0].version == 19
    with pytest.raises(InputError, match=r"0\.conv\.deform_conv.* needs ONNX opset 19.* is 18\. Set opset = 19"):
        lower_to_onnx(capture_model(model, SHAPES), create_target(opset=18))


@pytest.mark.parametrize("middle", [nn.ReLU(), wrap_function(lambda x: x.cumsum(1))], ids=["known", "unknown"])
def test_lowering_with_specified_opset_uses_it(middle):
    graph = capture_model(wrap_in_convs(middle), SHAPES)
    assert graph_checks.check_float_export(graph, IMAGES[1:], create_target(opset=21)).opset_import[0].version == 21
