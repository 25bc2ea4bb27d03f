"""State dicts that were saved with parametrizations attached."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from slimc.errors import InputError
from slimc.frontend.loading import load_model

ARCH = f"{__name__}:build_network"
PARAMETRIZATIONS = {
    "mask": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "weight_norm_hook": nn.utils.weight_norm,
    "spectral_norm_hook": nn.utils.spectral_norm,
    "masked_weight_norm_hook": lambda layer: prune.l1_unstructured(nn.utils.weight_norm(layer), "weight_v", 0.5),
    "weight_norm": parametrizations.weight_norm,
    "weight_norm_axis_1": lambda layer: parametrizations.weight_norm(layer, dim=1),
    "weight_norm_whole": lambda layer: parametrizations.weight_norm(layer, dim=None),
    "spectral_norm": parametrizations.spectral_norm,
    "chain": lambda layer: parametrizations.spectral_norm(parametrizations.weight_norm(layer)),
    "orthogonal": parametrizations.orthogonal,
}


def build_network():
    layers = nn.Conv2d(3, 4, 3, bias=False), nn.ConvTranspose2d(4, 4, 3, bias=False)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 5, bias=False))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", PARAMETRIZATIONS)
def test_parametrized_state_dict_loads_as_effective_weights(tmp_path, name):
    model, images = build_network(), torch.randn(2, 3, 4, 4)
    for index in (0, 1, 3):
        PARAMETRIZATIONS[name](model[index])
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if name != "orthogonal" or key.startswith("0"):
                parameter.mul_(1 + torch.rand_like(parameter))
        model(images)  # hooks recompute their tensors
    expected = model.eval()(images)
    torch.save({f"module.{key}": tensor for key, tensor in model.state_dict().items()}, tmp_path / "weights.pt")
    loaded = load_model(tmp_path / "weights.pt", arch=ARCH)
    torch.testing.assert_close(loaded.module(images), expected, rtol=1e-4, atol=1e-4)
    assert "Ignored" not in str(loaded.notes)


def test_unrecorded_parametrization_raises_input_error(tmp_path):
    model = build_network()
    parametrize.register_parametrization(model[0], "weight", nn.Tanh())
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    with pytest.raises(InputError, match=r"0\.weight was saved with a parametrization"):
        load_model(tmp_path / "weights.pt", arch=ARCH)
