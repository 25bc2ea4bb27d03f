"""Weights and checkpoints with `--arch`."""

import argparse
import random

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision

from slimc.errors import InputError
from slimc.frontend.loading import load_model
from tests.helpers.model_files import (
    NET_SOURCE,
    assert_same_outputs,
    build_net,
    randomize_vectors,
    save_model_file,
    write_net_source,
)


@pytest.fixture
def arch(tmp_path):
    return write_net_source(tmp_path)


def prefix_state_dict(prefix, module):
    return {prefix + key: tensor for key, tensor in module.state_dict().items()}


def test_weights_without_arch_raise_with_arch_usage(tmp_path):
    with pytest.raises(InputError, match=r"only weights.*file\.py:callable.*--arch timm:resnet50"):
        load_model(save_model_file({"arch": "resnet50", "state_dict": build_net().state_dict()}, tmp_path))


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "model.backbone."])
def test_key_prefixes_are_removed(tmp_path, arch, prefix):
    model = build_net()
    loaded = load_model(save_model_file(prefix_state_dict(prefix, model), tmp_path), arch=arch)
    assert_same_outputs(loaded.module, model)
    assert not loaded.module.training


def test_lightning_checkpoint_loads_in_full_and_lists_what_was_ignored(tmp_path, arch):
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 3, 8, 8)).sum().backward()
    optimizer.step()
    checkpoint = {
        "epoch": 3,
        "best": torch.tensor(0.9),
        "score": np.float64(0.9),
        "state_dict": prefix_state_dict("model.", model) | {"criterion.weight": torch.ones(2)},
        "optimizer_states": [optimizer.state_dict()],
        "hyper_parameters": argparse.Namespace(directory=tmp_path),
        "class_to_idx": {"dog": 1, "cat": 0},
    }
    loaded = load_model(save_model_file(checkpoint, tmp_path), arch=arch)
    assert_same_outputs(loaded.module, model)
    assert "criterion.weight" in str(loaded.notes)
    assert "optimizer_states" in str(loaded.notes)
    assert loaded.class_names == ["cat", "dog"]


def test_weights_with_missing_layer_raise_with_key_names(tmp_path, arch):
    weights = {key: tensor for key, tensor in build_net().state_dict().items() if not key.startswith("head")}
    with pytest.raises(InputError, match=r"lack 2 .*head\.weight, head\.bias"):
        load_model(save_model_file(weights, tmp_path), arch=arch)


def test_weights_of_deeper_network_are_rejected(tmp_path):
    path = save_model_file(timm.create_model("test_resnet", layers=(2, 1, 1, 1)).state_dict(), tmp_path)
    with pytest.raises(InputError, match=r"unexpected key.*layer1\.1\.conv1\.weight"):
        load_model(path, arch="timm:test_resnet")


def test_weights_of_different_width_are_rejected(tmp_path, arch):
    with pytest.raises(InputError, match=r"norm\.weight is \(5,\), not \(4,\)"):
        load_model(save_model_file(build_net().state_dict() | {"norm.weight": torch.ones(5)}, tmp_path), arch=arch)


@pytest.mark.parametrize("layout", ["entries", "prefixes"])
def test_checkpoint_with_ema_selects_it_unless_weights_key_is_set(tmp_path, arch, layout):
    plain, ema = build_net(1), build_net(2)
    if layout == "entries":
        content, key = {"state_dict": plain.state_dict(), "state_dict_ema": ema.state_dict()}, "state_dict"
    else:
        content, key = (
            {"state_dict": prefix_state_dict("model.", plain) | prefix_state_dict("model_ema.module.", ema)},
            "model",
        )
    path = save_model_file(content, tmp_path)
    loaded = load_model(path, arch=arch)
    assert_same_outputs(loaded.module, ema)
    assert "(EMA)" in str(loaded.notes)
    assert_same_outputs(load_model(path, arch=arch, weights_key=key).module, plain)
    with pytest.raises(InputError, match=r"no entry or key prefix 'nope'.*state_dict"):
        load_model(path, arch=arch, weights_key="nope")


@pytest.mark.parametrize("layout", ["entries", "prefixes"])
def test_checkpoint_with_two_networks_requires_weights_key(tmp_path, arch, layout):
    teacher, student = build_net(1), build_net(2)
    entries = {"teacher": teacher.state_dict(), "student": student.state_dict()}
    path = save_model_file(
        entries
        if layout == "entries"
        else prefix_state_dict("teacher.", teacher) | prefix_state_dict("student.", student),
        tmp_path,
    )
    with pytest.raises(InputError, match=r"teacher, student.*--weights-key"):
        load_model(path, arch=arch)
    assert_same_outputs(load_model(path, arch=arch, weights_key="student").module, student)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("writer", [torch.save, safetensors.torch.save_file])
def test_other_precisions_become_float32(tmp_path, arch, dtype, writer):
    model = build_net().to(dtype)
    writer(model.state_dict(), tmp_path / "weights.bin")
    assert_same_outputs(load_model(tmp_path / "weights.bin", arch=arch).module, model.float())


def test_tensors_tagged_cuda_load_on_the_cpu(tmp_path, arch):
    model = build_net()
    path = save_model_file(model.state_dict(), tmp_path, _use_new_zipfile_serialization=False)
    on_cpu = path.read_bytes()
    path.write_bytes(on_cpu.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0"))
    assert path.read_bytes() != on_cpu
    assert_same_outputs(load_model(path, arch=arch).module, model)


def test_timm_model_takes_its_classes_and_channels_from_the_weights(tmp_path):
    model = randomize_vectors(timm.create_model("test_resnet", num_classes=7, in_chans=1))
    loaded = load_model(save_model_file(model.state_dict(), tmp_path), arch="timm:test_resnet")
    assert_same_outputs(loaded.module, model, (2, 1, 32, 32))
    assert loaded.input_shapes == ((1, 1, 160, 160),)
    assert len(loaded.preprocessing.broadcast_to_channels(1).mean) == 1


@pytest.mark.parametrize("arch", ["torchvision:squeezenet1_1", "torchvision.models:squeezenet1_1"])
def test_torchvision_model_takes_its_classes_and_channels_from_the_weights(tmp_path, arch):
    model = torchvision.models.squeezenet1_1(num_classes=7)
    model.features[0] = torch.nn.Conv2d(1, 64, 3, 2)
    loaded = load_model(save_model_file(randomize_vectors(model).state_dict(), tmp_path), arch=arch)
    assert_same_outputs(loaded.module, model, (2, 1, 32, 32))
    assert (loaded.input_channels, loaded.input_shapes) == (1, None)


def test_segmenter_is_built_without_downloading_a_backbone(tmp_path):
    model = randomize_vectors(
        torchvision.models.get_model("lraspp_mobilenet_v3_large", weights_backbone=None, num_classes=4)
    )
    loaded = load_model(save_model_file(model.state_dict(), tmp_path), arch="torchvision:lraspp_mobilenet_v3_large")
    assert_same_outputs(loaded.module, model)


@pytest.mark.parametrize("seed", range(8))
def test_checkpoint_with_random_nesting_prefix_and_size_round_trips(tmp_path, arch, seed):
    rng = random.Random(seed)
    channels = rng.choice([1, 3, 4])
    model = build_net(seed, num_classes=rng.choice([1, 2, 13, 26, 100]), in_channels=channels)
    content = prefix_state_dict("".join(rng.choices(["module.", "_orig_mod.", "net."], k=rng.randrange(3))), model)
    for key in rng.sample(["model", "state_dict", "best"], rng.randrange(3)):
        content = {key: content, "step": 1}
    path = save_model_file(content, tmp_path, pickle_protocol=rng.choice([2, 4, 5]))
    loaded = load_model(path, arch=arch.replace(":Net", rng.choice([":Net", ":fixed"])))
    assert_same_outputs(loaded.module, model, (2, channels, 8, 8))


def test_tied_weights_stored_once_stay_tied(tmp_path):
    source = """
from torch import nn
def build():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    return model
"""
    (tmp_path / "tied.py").write_text(source)
    weights = {"0.weight": torch.randn(3, 3), "0.bias": torch.randn(3), "1.bias": torch.randn(3)}
    safetensors.torch.save_file(weights, tmp_path / "w.safetensors")
    module = load_model(tmp_path / "w.safetensors", arch=f"{tmp_path}/tied.py:build").module
    assert module[1].weight is module[0].weight
    assert torch.equal(module[1].weight, weights["0.weight"])


def test_arch_file_imports_sibling_modules_without_side_effects(tmp_path):
    (tmp_path / "neighbouring_blocks.py").write_text(NET_SOURCE)
    (tmp_path / "entry.py").write_text("from neighbouring_blocks import Net")
    model = build_net()
    path, state = save_model_file(model.state_dict(), tmp_path), torch.get_rng_state()
    loaded = load_model(path, arch=f"{tmp_path}/entry.py:Net")
    assert torch.equal(state, torch.get_rng_state())
    assert_same_outputs(loaded.module, model)
    assert {path.name for path in tmp_path.iterdir()} == {"neighbouring_blocks.py", "entry.py", "model.pt"}


@pytest.mark.parametrize(
    ("bad_arch", "message"),
    [
        ("timm:resnet81", "Did you mean resnet18"),
        ("torchvision:resnet_18", "Did you mean resnet18"),
        ("resnet18", "Use --arch timm:NAME"),
        ("{}/absent.py:Net", "does not exist"),
        ("{}/net.py:Absent", "defines: Net, fixed"),
        ("absent_package.nets:Net", "No module named 'absent_package'"),
        ("torch.nn:Linear", "required positional"),
        ("collections:Counter", "returned a Counter"),
    ],
)
def test_invalid_arch_is_rejected(tmp_path, arch, bad_arch, message):
    with pytest.raises(InputError, match=message):
        load_model(save_model_file(build_net().state_dict(), tmp_path), arch=bad_arch.format(tmp_path))


def test_weights_with_nan_are_rejected(tmp_path, arch):
    with pytest.raises(InputError, match=r"NaN in head\.bias"):
        load_model(
            save_model_file(build_net().state_dict() | {"head.bias": torch.full((2,), torch.nan)}, tmp_path), arch=arch
        )
