"""The teacher's and the frozen layers' inference, and the devices that they run on."""

import pytest
import torch
from torch import nn

import slimc
from slimc.frontend.capture import capture_model
from slimc.passes.transforms.resolution import resize_graph_input
from slimc.train.device_sample_cache import DeviceSampleCache
from slimc.train.freezing import freeze_early_layers, split_frozen_layers
from slimc.train.inference import create_inference_runner
from slimc.utils.device import DeviceConfig
from tests.helpers.classifiers import TRAIN, create_conv_block
from tests.helpers.nets import Net
from tests.helpers.passes import run_passes

CPU = DeviceConfig(torch.device("cpu"), bfloat16=False)
SHAPE = (1, 3, 16, 16)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_inference_runner_with_time_major_output_is_independent_of_batch(bfloat16):
    model = Net(lambda m, x: m.body(x).mean(2).permute(2, 0, 1), body=create_conv_block(3, 8)).eval()
    graph, images = capture_model(model, [SHAPE]), TRAIN[0][:11]
    run = create_inference_runner(graph, graph.outputs, DeviceConfig(CPU.device, bfloat16), 4)
    (outputs,) = run([images])
    torch.testing.assert_close(outputs.float(), model(images), atol=0.03 if bfloat16 else 1e-5, rtol=0)
    assert torch.equal(run([images[[9, 2]]])[0], outputs[:, [9, 2]])


def test_inference_runner_with_batch_merged_into_another_axis_matches_pytorch():
    model = Net(lambda m, x: m.body(x).flatten(0, 1), body=create_conv_block(3, 8)).eval()
    graph, images = capture_model(model, [SHAPE]), TRAIN[0][:3]
    torch.testing.assert_close(create_inference_runner(graph, graph.outputs, CPU)([images])[0], model(images))


@pytest.mark.parametrize("fraction", [0.1, 0.6])  # the boundary is before the residual block, or inside it
@pytest.mark.parametrize("size", [12, 16])
def test_split_frozen_layers_matches_whole_graph_and_its_gradients(classifier, fraction, size):
    graph = resize_graph_input(capture_model(classifier, [SHAPE]), (12, 12))
    run = split_frozen_layers(graph, freeze_early_layers(graph, fraction), graph.outputs, CPU)
    images, trained = torch.randn(5, 3, size, size), [x for x in graph.module.parameters() if x.requires_grad]
    actual, expected = ([y, *torch.autograd.grad(y.square().mean(), trained)] for (y,) in (run(images), graph(images)))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def test_split_frozen_layers_with_bare_parameter_still_trains_it():
    model = Net(
        lambda m, x: m.tail(m.middle(m.stem(x) + m.position)),
        stem=create_conv_block(3, 8),
        middle=create_conv_block(8, 8),
        tail=create_conv_block(8, 8),
        position=nn.Parameter(torch.randn(1, 8, 16, 16)),
    )
    graph = capture_model(model.eval(), [SHAPE])
    run = split_frozen_layers(graph, freeze_early_layers(graph, 0.7), graph.outputs, CPU)
    run(TRAIN[0][:4])[0].sum().backward()
    assert [x.grad.any() for x in graph.module.parameters() if x.shape == model.position.shape] == [True]


@pytest.mark.parametrize("capacity_samples", [0, 3, 100])
def test_device_sample_cache_at_any_capacity_returns_requested_samples(classifier, capacity_samples):
    samples = run_passes(classifier)[1].data.train
    cache = DeviceSampleCache(samples, CPU, capacity_samples * TRAIN[0][0].nbytes)
    for indices in ([4, 7], [7, 1, 1, 9], [9, 4]):
        batch, expected = cache.read_batch(indices), samples.read_batch(indices)
        assert torch.equal(batch.inputs[0], expected.inputs[0]) and torch.equal(batch.labels, expected.labels)
        batch.inputs[0].zero_()


def test_device_config_with_unusable_gpu_falls_back_to_cpu_unless_named():
    config = DeviceConfig.from_name_or_cpu("cuda:99")
    assert config.device.type == "cpu"
    with pytest.raises(slimc.InputError, match="Cannot train on device 'cuda:99'") as raised:
        DeviceConfig.from_name("cuda:99")
    assert str(raised.value.__cause__)[:20] in config.fallback_note
    assert DeviceConfig.from_name("cpu").fallback_note is None
