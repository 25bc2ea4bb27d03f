"""A few of the zoo benchmark's architectures, on small images."""

import pytest

from benchmarks.zoo import checks, models


@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("torchvision:shufflenet_v2_x0_5", 64),
        ("timm:test_efficientnet", 64),
        ("timm:test_convnext", 64),
        ("timm:test_vit", 160),
    ],
)
def test_zoo_architecture_passes_every_check(name, side):
    outcome = checks.check_model(*models.build_model(name, side))
    assert (outcome.failures, outcome.unknown_operators) == ([], [])
