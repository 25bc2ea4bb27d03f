import pytest

from slimc.targets.calibration import calibrate_target
from tests.helpers.fixtures import run_cli, sshd  # noqa: F401


@pytest.fixture(scope="package", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLIMC_CACHE", str(directory := tmp_path_factory.mktemp("cache")))
        yield directory


@pytest.fixture(scope="package")
def calibrated(cache):
    """The host as a calibrated target. Fitting it also fills the cache."""
    return calibrate_target("desk", None, 1, None, seconds=0)
