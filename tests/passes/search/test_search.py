import pytest
import torch
from torch import nn

from slimc.passes.pruning.channels import ChannelPruner, PruneChannels
from slimc.passes.pruning.latency_model import compute_pruning_order
from tests.helpers.classifiers import (
    IMAGES,
    TRAIN,
    VAL,
    Residual,
    create_conv_block,
    create_head,
    train_model,
)
from tests.helpers.compile import compile_model
from tests.helpers.passes import run_passes


@pytest.fixture(scope="module")
def wide():
    torch.manual_seed(0)
    return train_model(
        nn.Sequential(
            create_conv_block(3, 64),
            Residual(create_conv_block(64, 72), create_conv_block(72, 64)),
            create_head(64, len(set(VAL[1].tolist()))),
        )
    )


def test_pruning_order_decreases_cost_on_aligned_widths(wide):
    graph, context = run_passes(wide, target="arm64")
    pruner = ChannelPruner(PruneChannels(), graph, context)
    path = compute_pruning_order(pruner.groups, pruner.rankings, pruner.latency_model, 16, 0.0)
    costs = [pruner.latency_model.estimate_total_ms(widths) for widths in (pruner.latency_model.widths, *path)]
    assert costs == sorted(set(costs), reverse=True)
    assert all(width % 16 == 0 or width == 72 for widths in path for width in widths.values())
    assert set(path[-1].values()) == {16}


# An estimated target gives the same latencies on a busy machine as on an idle one.
def test_search_meets_budget_with_upper_estimate(wide):
    unpruned = compile_model(wide, (TRAIN, VAL), target="arm64").report["latency"]
    report = compile_model(
        wide, (TRAIN, VAL), "auto", target="arm64", latency_ms=0.5 * unpruned["high_ms"], time="8s"
    ).report
    assert report["latency"]["high_ms"] <= 0.5 * unpruned["high_ms"]


@pytest.mark.parametrize("data", [(TRAIN, VAL), IMAGES], ids=["labelled", "unlabelled"])
def test_search_without_budget_holds_limit_and_charts_result(wide, data):
    report = compile_model(wide, data, "auto", target="arm64", max_drop=5, time="15s").report
    assert report["accuracy"]["drop"] <= report["accuracy"]["limit"]
    assert {step["name"] for step in report["plan"]} & {"prune-channels", "remove-blocks", "lower-resolution"}
    assert report["parameters"]["compiled"] in [point["parameters"] for point in report["curve"]]
