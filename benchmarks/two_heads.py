"""ImageNet models with a second, linear head fitted on flowers, so that one file gives both of their measures."""

from dataclasses import replace
from pathlib import Path

import timm
import torch
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from torch import Tensor, nn

from benchmarks.images import Images
from benchmarks.training import enable_mixed_precision

FLOWERS_MODEL = "flowers.safetensors"
"""A plain timm state dict, which `slimc compile --arch timm:NAME` takes as it is."""
IMAGENET_HEAD = "imagenet-head.safetensors"
FLOWER_CLASSES = 5


class TwoHeads(nn.Module):
    """Returns the flowers logits, then the ImageNet logits."""

    def __init__(self, model: nn.Module, imagenet_head: nn.Linear) -> None:
        super().__init__()
        self.model, self.imagenet_head = model, imagenet_head

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = _extract_features(self.model, images)
        return self.model.get_classifier()(features), self.imagenet_head(features)


def apply_model_normalization(name: str, images: Images) -> Images:
    config = timm.models.get_pretrained_cfg(name)
    return replace(images, mean=config.mean, std=config.std)


def fit_head(name: str, images: Images, directory: Path) -> None:
    """Download the weights and fit a logistic regression on their frozen features, its penalty cross-validated."""
    model = timm.create_model(name, pretrained=True).to(memory_format=torch.channels_last).eval()
    with torch.no_grad(), enable_mixed_precision():
        features = torch.cat([_extract_features(model, inputs).float() for inputs, _ in images.iter_batches(8)])
    # One scale for all features: standardizing each would amplify the near-constant ones, and their rounding error.
    mean = features.mean(0)
    scale = (features - mean).std()
    search = GridSearchCV(LogisticRegression(max_iter=1000), {"C": [1e-3, 1e-2, 1e-1, 1]}, scoring="neg_log_loss", cv=3)
    fitted = search.fit(((features - mean) / scale).numpy(), images.labels.numpy()).best_estimator_
    weight = torch.tensor(fitted.coef_).float() / scale
    bias = torch.tensor(fitted.intercept_).float() - weight @ mean

    directory.mkdir(parents=True, exist_ok=True)
    save_file(model.get_classifier().state_dict(), directory / IMAGENET_HEAD)
    model.reset_classifier(FLOWER_CLASSES)
    model.get_classifier().load_state_dict({"weight": weight, "bias": bias})
    save_file({key: value.contiguous() for key, value in model.state_dict().items()}, directory / FLOWERS_MODEL)


def load_model(directory: Path) -> TwoHeads:
    """Load the model that `fit_head` saved in `directory`. Its `model` attribute is the flowers classifier."""
    model = timm.create_model(directory.name, num_classes=FLOWER_CLASSES)
    model.load_state_dict(load_file(directory / FLOWERS_MODEL))
    state = load_file(directory / IMAGENET_HEAD)
    head = nn.Linear(*reversed(state["weight"].shape))
    head.load_state_dict(state)
    return TwoHeads(model, head).eval()


def _extract_features(model: nn.Module, images: Tensor) -> Tensor:
    return model.forward_head(model.forward_features(images), pre_logits=True)
