"""The input size and preprocessing that models and checkpoints state."""

import argparse

import pytest
import timm
import torch
import torchvision

from slimc.data import Preprocessing
from slimc.data.preprocessing import IMAGENET_MEAN
from slimc.frontend.loading import describe_model, load_model


@pytest.mark.parametrize("create_arguments", [argparse.Namespace, dict])
@pytest.mark.parametrize("size", [{"img_size": 96, "input_size": None}, {"img_size": None, "input_size": [3, 96, 96]}])
def test_timm_checkpoint_args_override_architecture_config(tmp_path, create_arguments, size):
    arguments = create_arguments(**size, mean=[0.1, 0.2, 0.3], std=None, interpolation="nearest", crop_pct=0.8)
    model = timm.create_model("test_resnet")
    torch.save({"state_dict": model.state_dict(), "args": arguments}, tmp_path / "last.pth.tar")
    loaded = load_model(tmp_path / "last.pth.tar", arch="timm:test_resnet")
    assert loaded.input_shapes == ((1, 3, 96, 96),)
    assert loaded.preprocessing == Preprocessing(
        (0.1, 0.2, 0.3), model.pretrained_cfg["std"], crop_fraction=0.8, interpolation="nearest"
    )
    assert "checkpoint's args" in loaded.preprocessing_source


def test_timm_weights_tag_selects_its_config(tmp_path):
    torch.save(timm.create_model("mobilenetv3_small_050").state_dict(), tmp_path / "weights.pt")
    loaded = load_model(tmp_path / "weights.pt", arch="timm:mobilenetv3_small_050.lamb_in1k")
    assert loaded.preprocessing.interpolation == "bicubic"
    assert "lamb_in1k" in loaded.preprocessing_source


@pytest.mark.parametrize(("tag", "resized_side"), [("IMAGENET1K_V1", 256), ("IMAGENET1K_V2", 232)])
def test_torchvision_weights_tag_selects_its_preset(tmp_path, tag, resized_side):
    torch.save(torchvision.models.mobilenet_v2(num_classes=3).state_dict(), tmp_path / "weights.pt")
    loaded = load_model(tmp_path / "weights.pt", arch=f"torchvision:mobilenet_v2.{tag}")
    assert loaded.input_shapes == ((1, 3, 224, 224),)
    assert loaded.preprocessing == Preprocessing(crop_fraction=224 / resized_side)
    assert tag in loaded.preprocessing_source


@pytest.mark.parametrize("mean", [None, IMAGENET_MEAN])
def test_ultralytics_classifier_checkpoint_gives_its_transforms(tmp_path, monkeypatch, mean):
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    model = pytest.importorskip("ultralytics.nn.tasks").ClassificationModel("yolo11n-cls.yaml", nc=3, verbose=False)
    if mean:
        augment = pytest.importorskip("ultralytics.data.augment")
        model.transforms = augment.classify_transforms(64, mean, interpolation="BICUBIC")
    torch.save({"model": model.half(), "train_args": {"imgsz": 64}}, tmp_path / "best.pt")
    loaded = load_model(tmp_path / "best.pt")
    assert loaded.input_shapes == ((1, 3, 64, 64),)
    assert loaded.preprocessing == Preprocessing(
        mean or 0, (1, 1, 1) if mean else 1, interpolation="bicubic" if mean else "bilinear"
    )


def test_transformers_model_gives_its_image_processor(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(**sizes, image_size=32, id2label={0: "cat", 1: "dog"})
    model = transformers.ViTForImageClassification(config)
    loaded = describe_model(model)
    assert (loaded.input_shapes, loaded.class_names) == (((1, 3, 32, 32),), ["cat", "dog"])
    assert loaded.preprocessing == Preprocessing((0.5,) * 3, (0.5,) * 3, resize="stretch")

    model.save_pretrained(tmp_path / "pets")
    transformers.ViTImageProcessor(size=32, image_mean=[0.1, 0.2, 0.3], resample=3).save_pretrained(tmp_path / "pets")
    loaded = describe_model(transformers.ViTForImageClassification.from_pretrained(tmp_path / "pets"))
    assert loaded.preprocessing == Preprocessing((0.1, 0.2, 0.3), (0.5,) * 3, resize="stretch", interpolation="bicubic")
    assert loaded.preprocessing_source == "from the image processor of pets"
