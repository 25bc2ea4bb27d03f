import torch
from torch import nn

from slimc.ir.channel_resize import prune_channels
from slimc.ir.ops import elementwise
from slimc.ir.verify import compute_relative_error
from slimc.passes.analysis.branches import find_branches
from slimc.passes.pruning.blocks import remove_branches
from slimc.passes.pruning.reconstruction import ImportanceStatistics
from tests.helpers.classifiers import (
    Residual,
    create_conv,
)
from tests.helpers.graph_checks import assert_outputs_close
from tests.helpers.passes import capture_image_model


def test_ranking_removes_duplicate_channels_first_and_refit_compensates():
    model = nn.Sequential(create_conv(3, 16), nn.ReLU(), create_conv(16, 4))
    with torch.no_grad():
        model[0].weight[8:], model[0].bias[8:] = 2 * model[0].weight[:8], 2 * model[0].bias[:8]
    graph, x = capture_image_model(model), torch.randn(16, 3, 16, 16)
    statistics = ImportanceStatistics(graph, [(x,)])
    (group,) = statistics.channels.prunable_groups
    ranking = statistics.rank_units(group)
    assert sorted(ranking.order[:8] % 8) == list(range(8))
    assert ranking.loss_increase[8] < 0.01 * ranking.loss_increase[0] < ranking.loss_increase[6]
    kept = {group.name: ranking.order[:8]}
    assert compute_relative_error(statistics.prune_and_refit(kept)(x), graph(x)) < 0.005
    assert compute_relative_error(prune_channels(graph, kept)(x), graph(x)) > 0.05


def test_remove_branches_keeps_shortcut_and_saliency_finds_weakest():
    model = nn.Sequential(
        create_conv(3, 8), nn.ReLU(), *(Residual(create_conv(8, 8), nn.ReLU(), create_conv(8, 8)) for _ in range(2))
    )
    with torch.no_grad():
        for parameter in model[3].body[2].parameters():
            parameter *= 0.01
    graph, x = capture_image_model(model), torch.randn(8, 3, 16, 16)
    assert [branch.name for branch in find_branches(graph)] == ["2.body.0", "3.body.0"]
    saliencies = ImportanceStatistics(graph, [(x,)]).branch_saliency
    assert min(saliencies, key=saliencies.get).name == "3.body.0"
    assert_outputs_close(remove_branches(graph, ["3.body.0"])(x), [model[:3](x)])
    assert len(remove_branches(graph, ["2.body.0", "3.body.0"]).find_function_nodes(elementwise.relu)) == 1
