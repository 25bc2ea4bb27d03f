"""Properties of seeded random networks. SLIMC_TEST_GRAPHS and SLIMC_TEST_COMPILES set the number of networks."""

import functools
import os
from dataclasses import replace

import pytest
import torch

from slimc.ir.channel_resize import can_widen, widen_channels
from slimc.ir.groups import find_groups
from slimc.ir.ops import OPS, movement
from slimc.ir.ops.registry import propagate_same_channels
from slimc.ir.printer import format_graph
from slimc.passes.int8.autotune import apply_implementations
from slimc.passes.pruning import importance
from tests.helpers import graph_checks
from tests.helpers.compile import CALIBRATE, HALVE, assert_close_to_range, compile_model, run_onnx_model
from tests.helpers.nets import capture_with_inputs
from tests.ir.random_nets import BLOCKS, FEATURES, BlockSampler, make_random_net, make_unusual_net

each_seed = pytest.mark.parametrize("seed", range(int(os.environ.get("SLIMC_TEST_GRAPHS", len(BLOCKS)))))


@functools.cache
def capture_random_net(seed):
    torch.manual_seed(seed)
    return capture_with_inputs(make_random_net(seed), (3, 8, 8))


@each_seed
def test_pruning_matches_masking_in_pytorch_and_onnx(seed):
    graph, inputs = capture_random_net(seed)
    pruned = graph_checks.check_pruning(graph, inputs, seed)
    graph_checks.check_float_export(pruned, inputs, graph_checks.X86_OPSET_13, dynamic_batch=True)


@each_seed
def test_exact_rewrites_preserve_outputs(seed):
    graph, inputs = capture_random_net(seed)
    wide = widen_channels(graph, {group.name: 3 for group in find_groups(graph).prunable_groups if can_widen(group)})
    assert wide.parameter_count > graph.parameter_count
    graph_checks.assert_outputs_close(wide(*inputs), graph(*inputs))
    graph_checks.assert_outputs_close(
        apply_implementations(graph, graph_checks.X86, {"gelu": "float"})(*inputs), graph(*inputs)
    )


@each_seed
def test_int8_model_is_fused_and_matches_simulation(seed):
    graph, inputs = capture_random_net(seed)
    for target in graph_checks.TARGETS.values():
        graph_checks.check_int8_export(graph_checks.quantize_graph(graph, inputs, target), inputs, target)


@each_seed
def test_serialization_round_trip_preserves_graph(seed):
    graph, inputs = capture_random_net(seed)
    loaded = graph_checks.round_trip_graph(graph)
    assert loaded.signature == graph.signature and loaded.parameter_count == graph.parameter_count
    assert format_graph(loaded) == format_graph(graph)
    assert torch.equal(loaded(*inputs)[0], graph(*inputs)[0])


@each_seed
def test_every_criterion_scores_every_unit(seed):
    channels = find_groups(capture_random_net(seed)[0])
    for criterion in importance.CRITERIA.values():
        for group in channels.prunable_groups:
            scores = importance.score_group(channels, group, criterion())
            assert scores.shape == (group.size,) and scores.min() >= 0 and scores.max() > 0


@pytest.mark.parametrize("seed", range(int(os.environ.get("SLIMC_TEST_COMPILES", len(FEATURES)))))
def test_compile_with_training_gives_verified_file(seed):
    """Every drawn network is valid, so an `InputError` is a failure too."""
    torch.manual_seed(seed)
    model, size = make_unusual_net(seed)
    inputs = torch.randn(24, *size) * (0.5 + torch.rand(24, 1, 1, 1)) + 0.5 * torch.randn(24, 3, 1, 1)
    # Every sixth seed runs the default search, which takes its whole time limit.
    passes = (
        "auto" if seed % 6 == 5 else [HALVE, {"name": "distill", "steps": 4}, CALIBRATE, {"name": "qat", "steps": 2}]
    )
    result = compile_model(model, (inputs[:16], inputs[16:]), passes, task="regression")
    assert passes == "auto" or result.report["training"]
    (float_output,), (int8_output,) = (
        run_onnx_model(x, inputs).values() for x in (result.float_onnx, result.int8_onnx)
    )
    assert_close_to_range(float_output, result.student(inputs)[0], 1e-3)
    assert int8_output.shape == model(inputs).shape
    assert (int8_output - float_output).square().mean() < 0.25 * float_output.square().mean()


def test_check_pruning_detects_incorrect_channel_rule(monkeypatch):
    """A rule that treats a channel shuffle as the identity produces correct shapes but incorrect values."""
    graph, inputs = capture_random_net(BLOCKS.index(BlockSampler.make_shuffle_block))
    graph_checks.check_pruning(graph, inputs)

    def renumber_indices(node, get_new_width):
        node.update_kwarg("indices", tuple(range(get_new_width(node, 1))))

    monkeypatch.setitem(
        OPS,
        movement.take,
        replace(OPS[movement.take], propagate_channels=propagate_same_channels, resize=renumber_indices),
    )
    with pytest.raises(AssertionError, match="pruned and masked outputs differ"):
        graph_checks.check_pruning(graph, inputs)
