"""Whole models from `torch.save`, and files that are not models."""

import copy
import functools
import pickle
import random
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from torch import nn
from torch.nn.utils import prune

from slimc.errors import InputError
from slimc.frontend.loading import describe_model, load_model
from tests.helpers.model_files import (
    TouchOnUnpickle,
    assert_same_outputs,
    build_net,
    build_sequential_net,
    randomize_vectors,
    save_model_file,
    write_net_source,
)


def build_masked_net():
    model = build_sequential_net()
    prune.l1_unstructured(model[0], "weight", 0.5)
    return model


ALLOWLISTED_MODELS = {
    "sequential": build_sequential_net,
    "masked": build_masked_net,
    "numpy sizes": lambda: nn.Conv2d(np.int64(3), np.int64(4), 3),
    "function attribute": lambda: nn.TransformerEncoderLayer(32, 2, 8, activation="gelu", batch_first=True),
    "torchvision": lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=3),
    "torchvision partial": lambda: torchvision.models.VisionTransformer(32, 16, 1, 2, 8, 8),
    "timm": lambda: timm.create_model("test_efficientnet"),
    "timm enum": lambda: timm.create_model("test_vit", img_size=32),
}


@pytest.mark.parametrize("name", ALLOWLISTED_MODELS)
def test_load_allowlisted_model_needs_no_options(tmp_path, name):
    model = randomize_vectors(ALLOWLISTED_MODELS[name]())
    loaded = load_model(save_model_file(model.train(), tmp_path)).module
    assert type(loaded) is type(model)
    assert_same_outputs(loaded, model.eval(), (2, 3, 32) if name == "function attribute" else (2, 3, 32, 32))


@pytest.mark.parametrize("options", [{"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}])
def test_load_float16_data_parallel_model_in_other_formats_unwraps_it(tmp_path, options):
    model = build_sequential_net().half()
    loaded = load_model(save_model_file({"model": nn.DataParallel(model), "epoch": 1}, tmp_path, **options)).module
    assert type(loaded) is nn.Sequential
    assert_same_outputs(loaded, model.float())


def test_load_compiled_model_unwraps_it(tmp_path):
    model = build_sequential_net()
    assert_same_outputs(load_model(save_model_file(torch.compile(model, backend="eager"), tmp_path)).module, model)


def test_load_shared_layers_preserves_sharing(tmp_path):
    layer = nn.Linear(2, 2)
    loaded = load_model(save_model_file(nn.Sequential(layer, layer), tmp_path)).module
    assert loaded[0] is loaded[1]


def test_describe_model_reads_metadata_without_mutation():
    model = timm.create_model("test_vit", img_size=32).half().train()
    before = copy.deepcopy(model.pretrained_cfg)
    described = describe_model(model)
    assert described.input_shapes == ((1, 3, 32, 32),)
    assert described.preprocessing.mean == tuple(before["mean"])
    assert (model.training, model.head.weight.dtype, model.pretrained_cfg) == (True, torch.float16, before)
    assert describe_model(build_sequential_net()).input_shapes is None


@pytest.fixture
def pickled_from_main(tmp_path, monkeypatch):
    model = build_net(gain=3.0)
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules["__main__"], "Net", type(model), raising=False)
        return model, save_model_file(model, tmp_path)


@pytest.mark.parametrize("trust_code", [False, True])
def test_load_class_from_main_requires_arch(tmp_path, pickled_from_main, trust_code):
    model, path = pickled_from_main
    with pytest.raises(InputError, match=r"__main__\.Net.*--arch net\.py:Net"):
        load_model(path, trust_code=trust_code)
    assert_same_outputs(load_model(path, arch=write_net_source(tmp_path), trust_code=trust_code).module, model)


@pytest.mark.parametrize("legacy", [False, True])
def test_load_pickled_code_runs_only_with_trust_code(tmp_path, legacy):
    model = build_sequential_net()
    model[0].extra = TouchOnUnpickle(tmp_path / "ran")
    path = save_model_file(model, tmp_path, _use_new_zipfile_serialization=not legacy)
    with pytest.raises(InputError, match="--trust-code"):
        load_model(path)
    assert not (tmp_path / "ran").exists()
    assert_same_outputs(load_model(path, trust_code=True).module, model)
    assert (tmp_path / "ran").exists()


def test_load_with_arch_file_does_not_allow_its_functions(tmp_path, monkeypatch):
    def fixed():
        pass

    fixed.__module__, fixed.__qualname__ = "__main__", "fixed"
    monkeypatch.setattr(sys.modules["__main__"], "fixed", fixed, raising=False)
    model = build_net()
    monkeypatch.setattr(sys.modules["__main__"], "Net", type(model), raising=False)
    model.act = fixed
    loaded = load_model(save_model_file(model, tmp_path), arch=write_net_source(tmp_path))
    assert not hasattr(loaded.module, "act")
    assert "needs __main__.fixed, so only its weights were read" in str(loaded.notes)


def test_load_checkpoint_with_pickled_config_does_not_run_it(tmp_path):
    model = build_net()
    path = save_model_file({"state_dict": model.state_dict(), "config": TouchOnUnpickle(tmp_path / "ran")}, tmp_path)
    assert_same_outputs(load_model(path, arch=write_net_source(tmp_path)).module, model)
    assert not (tmp_path / "ran").exists()


class CallsAConstructor:
    def __reduce__(self):
        return nn.Linear, (2, 2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("act", torch.load),
        ("act", functools.partial(timm.create_model, "resnet18")),
        ("act", functools.partial(torchvision.models.AlexNet, 3)),
        ("extra", CallsAConstructor()),
        ("forward", torch.nn.functional.relu),
    ],
)
def test_load_non_layer_library_code_requires_trust_code(tmp_path, name, value):
    model = build_sequential_net()
    vars(model)[name] = value
    with pytest.raises(InputError, match="--trust-code"):
        load_model(save_model_file(model, tmp_path))


def test_load_graph_module_requires_trust_code_or_arch(tmp_path):
    model = build_net()
    path = save_model_file(torch.fx.symbolic_trace(model), tmp_path)
    with pytest.raises(InputError, match=r"torch\.fx.*--trust-code"):
        load_model(path)
    assert_same_outputs(load_model(path, trust_code=True).module, model)
    assert_same_outputs(load_model(path, arch=write_net_source(tmp_path)).module, model)


def test_load_torchscript_archive_reports_its_format(tmp_path):
    # The member layout of torch.jit.save, which current PyTorch no longer provides.
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(None))
        archive.writestr("model/constants.pkl", pickle.dumps(()))
        archive.writestr("model/code/__torch__.py", "")
        archive.writestr("model/version", "3")
    with pytest.raises(InputError, match=r"TorchScript.*torch\.export\.save"):
        load_model(tmp_path / "model.pt", trust_code=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
        (pickle.dumps([1]), "plain pickle"),
        (b"some text", "not a PyTorch model"),
        (None, "does not exist"),
    ],
)
def test_load_unsupported_file_reports_its_format(tmp_path, content, message):
    if content is not None:
        (tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "model.pt")


@pytest.mark.parametrize("content", [torch.ones(3), [1, 2], {"epoch": 1}])
def test_load_non_model_value_is_rejected(tmp_path, content):
    with pytest.raises(InputError, match="no model or weights"):
        load_model(save_model_file(content, tmp_path))


@pytest.mark.parametrize(
    "writer",
    [torch.save, functools.partial(torch.save, _use_new_zipfile_serialization=False), safetensors.torch.save_file],
)
def test_load_truncated_file_is_rejected(tmp_path, writer):
    path, arch = tmp_path / "model.pt", write_net_source(tmp_path)
    writer(build_net().state_dict(), path)
    content = path.read_bytes()
    for length in random.Random(0).sample(range(32, len(content)), 20):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match="truncated or damaged"):
            load_model(path, arch=arch)


def test_load_oversized_tensor_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"shape \(1000000, 1000000\)"):
        load_model(save_model_file({"w": torch.ones(1).expand(10**6, 10**6)}, tmp_path))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("timm:resnet81", {}, "Did you mean"),
        ("torchvision:resnet18.V9", {}, "IMAGENET1K_V1"),
        ("timm:resnet18", {"arch": "timm:resnet18"}, "Remove --arch"),
    ],
)
def test_load_invalid_pretrained_name_is_rejected(name, options, message):
    with pytest.raises(InputError, match=message):
        load_model(name, **options)
