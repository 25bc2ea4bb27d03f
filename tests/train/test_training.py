import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from slimc.data.augmentation import NO_AUGMENTATION, Augmentation, AugmentationParams
from slimc.frontend.capture import capture_model
from slimc.passes.quantization.calibrate import Calibrate
from slimc.passes.transforms.batchnorm_reestimation import reestimate_batchnorm
from slimc.train.depthwise import FastDepthwise
from slimc.train.loop import TrainingConfig
from tests.helpers.classifiers import TRAIN, VAL, create_conv_block, create_head, train_model
from tests.helpers.passes import make_distill_entry, run_passes


@pytest.mark.parametrize("kernel, stride, padding", [(3, 2, 1), (3, 2, 0), (5, 1, 2), (5, 2, 2), (7, 1, 3), (4, 3, 1)])
@pytest.mark.parametrize("size", [(9, 12), (8, 7)])
def test_fast_depthwise_with_slow_kernels_matches_pytorch_gradients(kernel, stride, padding, size):
    conv, x = nn.Conv2d(6, 6, kernel, stride, padding, groups=6), torch.randn(2, 6, *size, requires_grad=True)
    plain = conv(x)
    with FastDepthwise():
        fast = conv(x)
    assert fast.grad_fn.name() != plain.grad_fn.name()
    signal = torch.randn_like(plain)
    expected, actual = (torch.autograd.grad(y, [x, conv.weight, conv.bias], signal) for y in (plain, fast))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_feature_map_crop_with_same_params_matches_image_crop():
    params = AugmentationParams(
        torch.tensor([[0.25, 0.5]] * 2), torch.tensor([[0.5, 0.5]] * 2), torch.tensor([False, True])
    )
    images = torch.randn(2, 3, 16, 16)
    crops = params.crop_images(images, (8, 8))
    torch.testing.assert_close(crops, torch.stack([images[0, :, 4:12, 8:], images[1, :, 4:12, 8:].flip(2)]))
    torch.testing.assert_close(params.crop_feature_maps(F.avg_pool2d(images, 2), (2, 2)), F.avg_pool2d(crops, 4))


@pytest.mark.parametrize("strength", [0.0, 0.3, 1.0])
def test_augmentation_at_any_strength_keeps_crops_inside_image(strength):
    params = Augmentation(0.5).sample_params(500, torch.Generator().manual_seed(0), strength)
    assert params.starts.min() >= 0 and (params.starts + params.lengths).max() <= 1 + 1e-6
    assert params.lengths.prod(1).min() == pytest.approx(1 - 0.5 * strength, abs=0.05)
    assert not params.flipped.any()


def test_augmentation_when_flip_changes_class_disables_flips(classifier):
    assert run_passes(classifier)[1].trainer.teacher.augmentation.flips

    labels = torch.arange(192) % 2
    slopes = torch.linspace(-3, 3, 16).expand(192, 1, 16, 16) * (2 * labels - 1).view(-1, 1, 1, 1)
    data = slopes + 0.1 * torch.randn(192, 1, 16, 16), labels
    model = train_model(nn.Sequential(create_conv_block(1, 8), create_conv_block(8, 8), create_head(8, 2)), data)
    chosen = run_passes(model, data=(data, data))[1].trainer.teacher.augmentation
    assert not chosen.flips and chosen is not NO_AUGMENTATION


def test_teacher_with_cache_runs_once_per_image(classifier):
    graph, context = run_passes(classifier)
    teacher = context.trainer.teacher
    teacher.compute_targets([0, 1, 2], None, graph)
    teacher.cache_entries[1][0].zero_()
    batch = teacher.compute_targets([2, 3, 0], None, graph)
    assert list(teacher.cache_entries) == [0, 1, 2, 3]
    assert not teacher.compute_targets([1], None, graph).last_map.any()
    torch.testing.assert_close(batch.outputs[0], classifier(TRAIN[0][[2, 3, 0]]), atol=0.1, rtol=0.03)


def test_distill_with_frozen_layers_leaves_them_unchanged_and_trainable(classifier):
    graph, context = run_passes(classifier, make_distill_entry(steps=4, frozen=0.4, always_keep=True))
    before, now = context.original.module.state_dict(), dict(graph.module.named_parameters())
    assert torch.equal(now["stem.0.weight"], before["stem.0.weight"])
    assert not torch.equal(now["block.body.1.weight"], before["block.body.1.weight"])
    assert all(parameter.requires_grad for parameter in now.values())


@pytest.mark.parametrize("optimizer", ["adam", "soap"])
def test_distill_with_dead_filter_keeps_it_zero(classifier, optimizer):
    model = copy.deepcopy(classifier)
    with torch.no_grad():
        model.stem[0].weight[0] = 0
        model.stem[1].bias[0] = 0.1
    graph, _ = run_passes(model, make_distill_entry(steps=4, optimizer=optimizer, always_keep=True), data=(TRAIN, VAL))
    weight = graph.module.get_parameter("stem.0.weight")
    assert not weight[0].any() and not torch.equal(weight[1], model.stem[0].weight[1])


@pytest.mark.parametrize("tied", [False, True])
def test_batchnorm_reestimation_on_shifted_data_aligns_train_and_eval_modes(tied):
    model, x = (
        nn.Sequential(create_conv_block(3, 8), create_conv_block(8, 8), create_head(8, 2)).eval(),
        3 * torch.randn(64, 3, 16, 16) + 2,
    )
    untrained = capture_model(model, [(1, 3, 16, 16)])
    assert reestimate_batchnorm(untrained, [(x,)]) is untrained
    model.train()(torch.randn_like(x))
    if tied:
        model[1][1].weight, model[1][1].bias = model[0][1].weight, model[0][1].bias
    graph = capture_model(model.eval(), [(1, 3, 16, 16)])
    expected, fitted = model(x), reestimate_batchnorm(graph, [(x[:20],), (x[20:],)])
    assert reestimate_batchnorm(fitted, [(x,)]) is fitted
    torch.testing.assert_close(fitted(x)[0], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(fitted.module.train()(x)[0], expected, atol=1e-3, rtol=0)
    assert (graph.module.train()(x)[0] - expected).abs().max() > 0.05


def test_calibrate_with_same_graph_and_options_reuses_result(classifier):
    graph, context = run_passes(classifier)
    first = Calibrate().run(graph, context)
    assert Calibrate().run(graph, context).module is first.module
    assert Calibrate(float_layers=("stem.0",)).run(graph, context).history[-1]["float_layers"] == ("stem.0",)
    assert Calibrate().run(graph.copy(), context).module is not first.module


def test_feature_map_crop_with_large_map_needs_linear_memory():
    maps = torch.randn(2, 1, 800, 800)  # weights for all pairs of cells would take 800 GB
    params = AugmentationParams(torch.zeros(2, 2), torch.ones(2, 2), torch.tensor([False, True]))
    expected = F.avg_pool2d(torch.stack([maps[0], maps[1].flip(2)]), 2)
    torch.testing.assert_close(params.crop_feature_maps(maps, (400, 400)), expected, atol=2e-3, rtol=0)


def test_batch_size_with_large_activations_is_reduced_on_cpu(classifier):
    graph, context = run_passes(classifier, device="cpu")
    wide = capture_model(nn.Sequential(nn.Conv2d(3, 64, 1), *[nn.LeakyReLU()] * 31).eval(), [(1, 3, 128, 128)])
    assert [context.trainer.compute_batch_size(x, TrainingConfig(())) for x in (graph, wide)] == [32, 12]
