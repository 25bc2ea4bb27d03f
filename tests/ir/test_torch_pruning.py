"""Comparison with Torch-Pruning, an independent reference that derives its groups from the autograd graph."""

import functools

import numpy as np
import pytest
import torch
import torch_pruning as tp
from torch import nn

from slimc.ir.channel_resize import prune_channels
from slimc.ir.groups import find_groups
from slimc.passes.pruning import importance
from tests.helpers.graph_checks import assert_outputs_close
from tests.helpers.nets import Net, capture_with_inputs, make_conv_bn, make_residual, make_squeeze_excite


def make_network():
    inverted = make_residual(
        make_conv_bn(16, 24, 1), nn.ReLU(), make_conv_bn(24, 24, groups=24), nn.ReLU(), make_conv_bn(24, 16, 1)
    )
    concatenated = Net(lambda m, x: torch.cat([m.a(x), m.b(x)], 1), a=make_conv_bn(16, 8), b=make_conv_bn(16, 12))
    head = make_conv_bn(20, 10, stride=4), nn.ReLU(), nn.Flatten(), nn.Linear(90, 14), nn.ReLU(), nn.Linear(14, 5)
    return nn.Sequential(
        make_conv_bn(3, 16), nn.ReLU(), inverted, make_squeeze_excite(16, 6), concatenated, nn.ReLU(), *head
    )


def build_reference_group(model, inputs, name, indices):
    root = model.get_submodule(name)
    handler = tp.prune_linear_out_channels if isinstance(root, nn.Linear) else tp.prune_conv_out_channels
    return tp.DependencyGraph().build_dependency(model, inputs[0]).get_pruning_group(root, handler, indices)


def test_prune_channels_matches_torch_pruning_weights():
    graph, inputs = capture_with_inputs(model := make_network())
    groups = find_groups(graph).prunable_groups
    assert len(groups) == 7
    for group in groups:
        build_reference_group(model, inputs, group.name, [0, 3]).prune()
    narrow = prune_channels(graph, {group.name: [1, 2, *range(4, group.size)] for group in groups})
    ours = dict(narrow.module.named_parameters())
    assert [name for name, theirs in model.named_parameters() if not torch.equal(ours[name], theirs)] == []
    assert_outputs_close(narrow(*inputs), [model(*inputs)])


@functools.cache
def build_both_groupings():
    graph, inputs = capture_with_inputs(model := make_network())
    channels = find_groups(graph)
    return channels, {
        group: build_reference_group(model, inputs, group.name, list(range(group.size)))
        for group in channels.prunable_groups
    }


@pytest.mark.parametrize("name", importance.CRITERIA)
def test_importance_scores_match_torch_pruning(name):
    channels, groups = build_both_groupings()
    criterion = importance.CRITERIA[name]()
    for group, theirs in groups.items():
        if (expected := criterion(theirs)) is None:
            expected = importance.CRITERIA["l2"]()(theirs)
        np.testing.assert_allclose(
            importance.score_group(channels, group, criterion), expected, 1e-4, err_msg=group.name
        )
