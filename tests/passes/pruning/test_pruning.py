"""Channel, block and weight pruning."""

import copy

import numpy as np
import onnx
import pytest
import torch
import torch_pruning as tp
from torch import nn

import slimc
from slimc.passes.pruning.sparsity_training import SparsityTrain, rescale_batchnorm
from slimc.train.batchnorm_sparsity import compute_scale_statistics
from tests.helpers.classifiers import VAL, Residual, create_conv, create_conv_block, create_head
from tests.helpers.compile import CALIBRATE, assert_close_to_range, compile_model, run_command
from tests.helpers.passes import (
    DATA,
    INNER_GROUP,
    STEM_GROUP,
    get_group_widths,
    has_note,
    make_distill_entry,
    make_prune_entry,
    run_passes,
)


@pytest.fixture
def half_inactive_classifier(classifier):
    """The even inner channels have tiny weights and scales, so every criterion should pick them."""
    model = copy.deepcopy(classifier)
    first, norm, _ = model.block.body[0]
    with torch.no_grad():
        for tensor in (first.weight, norm.weight, norm.bias, model.block.body[1].weight.transpose(0, 1)):
            tensor[::2] *= 1e-3
    return model


@pytest.mark.parametrize(
    "importance",
    [
        "l1",
        "l2",
        "bn-scale",
        "taylor",
        "reconstruction",
        tp.importance.GroupHessianImportance(),
        tp.importance.ActivationImportance(),
    ],
    ids=lambda importance: importance if isinstance(importance, str) else type(importance).__name__,
)
def test_importance_criterion_removes_inactive_channels(half_inactive_classifier, importance):
    half_inactive_classifier.block.body[0][1].bias.data[1::2] += 2  # keep the other channels active after the ReLU
    graph, _ = run_passes(
        half_inactive_classifier,
        make_prune_entry(widths={INNER_GROUP: 16}, importance=importance),
        data=[x for x, _ in DATA],
    )
    assert torch.equal(
        graph.module.get_submodule(INNER_GROUP).weight, half_inactive_classifier.block.body[0][0].weight[1::2]
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"ratio": 0.25, "allocation": "uniform"}, (24, 24)),
        ({"ratio": 0.25, "allocation": "global"}, (32, 16)),
        ({"threshold": 0.01}, (32, 16)),
        ({"ratio": 0.25, "allocation": "global", "residual": "uniform"}, (24, 24)),
        ({"ratio": 0.25, "residual": "whole"}, (32, 16)),
        ({"ratio": 0.25, "protect": ["block.body.0"]}, (16, 32)),
        ({"regions": {"stem": 0.25, "block": 0.5}}, (24, 16)),
        ({"regions": {"block.*": 0.75}}, (32, 8)),
        ({"regions": {"block": 0.75}, "ratio": 0.5}, (24, 8)),
    ],
    ids=str,
)
def test_allocation_options_produce_expected_widths(half_inactive_classifier, options, expected):
    kept = get_group_widths(run_passes(half_inactive_classifier, make_prune_entry(importance="bn-scale", **options))[0])
    assert (kept[STEM_GROUP], kept[INNER_GROUP]) == expected


def test_bn_scale_below_min_near_zero_falls_back_to_reconstruction(half_inactive_classifier, classifier):
    entry = make_prune_entry(ratio=0.25, importance="bn-scale", min_near_zero=0.1)
    for model, importance in ((half_inactive_classifier, "bn-scale"), (classifier, "reconstruction")):
        graph, context = run_passes(model, entry)
        assert graph.history[-1]["importance"] == importance
        assert has_note(context, "Too few BatchNorm scales") == (importance != "bn-scale")


def test_sensitivity_allocation_prunes_least_sensitive_group_most(half_inactive_classifier):
    kept = get_group_widths(
        run_passes(half_inactive_classifier, make_prune_entry(ratio=0.3, allocation="sensitivity"))[0]
    )
    assert kept[INNER_GROUP] == pytest.approx(16, abs=1)
    assert kept[STEM_GROUP] == pytest.approx(29, abs=1)


def test_inspect_with_data_prints_sensitivity_and_suggested_ratios(
    half_inactive_classifier, weights, project, tmp_path
):
    torch.save(half_inactive_classifier.state_dict(), tmp_path / "inactive.pt")
    outcome = run_command("inspect", tmp_path / "inactive.pt", *weights[1:], "--data", project / "images")
    rows = [[cell.strip() for cell in line.split("|")] for line in outcome.out.splitlines()[-2:]]
    assert "Sensitivity of accuracy to a 10% cut, on 240 validation samples" in outcome.out
    assert [(row[0], row[1], row[4], row[5]) for row in rows] == [
        (STEM_GROUP, "3 of 32", "#" * 30, "0.10"),
        (INNER_GROUP, "3 of 32", "", "0.50"),
    ]


def test_ratio_after_earlier_pruning_is_relative_to_original(classifier):
    graph, _ = run_passes(classifier, make_prune_entry(ratio=0.25), make_prune_entry(), prune=0.5)
    assert sum(get_group_widths(graph).values()) == 32


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (make_prune_entry(regions={"neck": 0.2}), "'neck' in regions matches no channel group"),
        (make_prune_entry(ratio=0.2, protect=["stem.9"]), "'stem.9' in protect matches no channel group"),
        (make_prune_entry(ratio=0.8, residual="whole"), "80% is not reachable; the nearest is 48%"),
        (make_prune_entry(ratio=0.2, threshold=0.1), "only one of"),
        (make_prune_entry(widths={STEM_GROUP: 8}, protect=[STEM_GROUP]), "cannot be combined with"),
        (make_prune_entry(ratio=0.2, importance="magnitude"), "importance must be one of"),
        ({"name": "remove-blocks", "count": 2}, "more than the model's 1 residual blocks"),
        ({"name": "prune-weights"}, "either ratio or count"),
        ({"name": "prune-weights", "count": 200, "scope": "layer"}, "count must be below 128"),
        ({"name": "prune-gradually", "recovery": {"epoch": 2}}, "Did you mean 'epochs'"),
        ({"name": "step-back", "recovery": "calibrate"}, "must be a table with options of distill"),
        (make_distill_entry(features={"stem": "trunk"}), "'trunk', which the teacher does not have"),
        (make_distill_entry(features={"stem": "head"}), r"\(1, 32, 8, 8\) and the teacher's head has \(1, 4\)"),
        (make_distill_entry(class_outputs={"scores": 1}), "the outputs are output"),
        (make_distill_entry(losses={"focal": 1}), "there is no loss 'focal'"),
    ],
)
def test_invalid_option_raises_before_any_pass_runs(classifier, step, message):
    with pytest.raises(slimc.InputError, match=message):
        compile_model(classifier, DATA, ["stop", step, CALIBRATE])


def test_remove_blocks_with_count_removes_least_important_block():
    blocks = [Residual(create_conv_block(8, 8), create_conv(8, 8)) for _ in range(3)]
    for tensor in blocks[1].body[1].parameters():
        tensor.data *= 1e-3
    model = nn.Sequential(create_conv_block(3, 8), *blocks, create_head(8, 4))
    graph, _ = run_passes(model, {"name": "remove-blocks", "count": 1}, data=VAL[0])
    assert graph.history == ({"name": "remove-blocks", "blocks": ("2.body.0.0",)},)
    assert set(get_group_widths(graph)) == {"0.0", "1.body.0.0", "3.body.0.0"}


def test_sparsity_penalty_ramps_up_after_delay():
    strengths = [SparsityTrain(delay=0.2).get_strength(progress) for progress in (0.1, 0.2, 0.4, 0.6, 0.9)]
    assert strengths == pytest.approx([0, 1e-5, 5.5e-5, 1e-4, 1e-4])


def test_sparsity_train_shrinks_scales_and_reports_weak_penalty(classifier):
    step = {"name": "sparsity-train", "steps": 60, "rate": 0.1, "batch_size": 8}
    (weak, weak_context), (strong, strong_context) = (
        run_passes(classifier, step | {"strength": s}) for s in (1e-9, 0.1)
    )
    assert compute_scale_statistics(strong)["near_zero"] > 0.1 > 0.05 > compute_scale_statistics(weak)["near_zero"]
    assert compute_scale_statistics(strong)["mean"] < 0.5 * compute_scale_statistics(weak)["mean"]
    assert (has_note(weak_context, "too weak"), has_note(strong_context, "too weak")) == (True, False)


def test_rescale_batchnorm_preserves_outputs(classifier):
    graph, _ = run_passes(classifier)
    rescaled = rescale_batchnorm(graph, 0.1)
    assert_close_to_range(
        rescaled.module.get_submodule("block.body.0.1").weight, 0.1 * classifier.block.body[0][1].weight, 1e-6
    )
    assert_close_to_range(rescaled(VAL[0])[0], classifier(VAL[0]), 1e-5)


def count_zeros_per_layer(graph):
    return [int((weight == 0).sum()) for weight in graph.module.parameters() if weight.dim() > 1]


def test_prune_weights_with_count_or_ratio_respects_scope(half_inactive_classifier):
    per_layer, _ = run_passes(
        half_inactive_classifier, {"name": "prune-weights", "count": 100, "scope": "layer", "protect": ["head"]}
    )
    assert count_zeros_per_layer(per_layer) == [100, 100, 100, 0]
    overall, _ = run_passes(half_inactive_classifier, {"name": "prune-weights", "ratio": 0.4})
    stem, first, second, last = count_zeros_per_layer(overall)
    assert (stem, first + second, last) == (0, round(0.4 * (864 + 2 * 9216 + 128)), 0)


def test_prune_weights_sparsity_reaches_int8_model_and_report(classifier):
    zero = {"name": "prune-weights", "ratio": 0.9, "scope": "layer"}
    plain = CALIBRATE | {"forms": {"stem": "plain"}, "equalize": "full"}
    qat = {"name": "qat", "steps": 6, "rate": 3e-3}
    result = compile_model(classifier, DATA, [zero, make_distill_entry(steps=12, rate=3e-3), plain, qat])
    assert [step["name"] for step in result.report["plan"]] == ["prune-weights", "distill", "calibrate", "qat"]
    stored = map(onnx.numpy_helper.to_array, onnx.load_from_string(result.int8_onnx).graph.initializer)
    zero_fractions = [(values == 0).mean() for values in stored if values.dtype == np.int8 and values.ndim > 1]
    assert zero_fractions == pytest.approx([0.9] * 4, abs=0.01)
    sparsity = result.report["sparsity"]
    assert sparsity["gzip_bytes"] < 0.5 * sparsity["dense_gzip_bytes"]
    assert "90% of the int8 weights are zero" in result.summary()


def test_prune_channels_after_prune_weights_preserves_sparsity(classifier):
    graph, _ = run_passes(
        classifier, {"name": "prune-weights", "ratio": 0.9, "scope": "layer"}, make_prune_entry(ratio=0.25)
    )
    assert (graph.module.get_submodule("block.body.1").weight == 0).float().mean() > 0.8
