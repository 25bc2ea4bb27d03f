import os

# Workers share the cores. This runs before torch is imported, and child processes inherit it.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

from tests.helpers.classifiers import Classifier, train_model, write_image_directory


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test sees the user's cache, or reuses the work of another unless it enables the cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLIMC_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("SLIMC_CACHE_SIZE", "0")
        yield


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def classifier():
    torch.manual_seed(0)
    return train_model(Classifier())


@pytest.fixture(scope="session")
def project(tmp_path_factory, classifier):
    """A user's directory, with weights.pt and images/."""
    directory = tmp_path_factory.mktemp("project")
    torch.save(classifier.state_dict(), directory / "weights.pt")
    write_image_directory(directory / "images")
    return directory


@pytest.fixture(scope="session")
def weights(project):
    return project / "weights.pt", "--arch", "tests.helpers.classifiers:Classifier"


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """Enable an empty cache and return the directory of its entries."""
    monkeypatch.setenv("SLIMC_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("SLIMC_CACHE_SIZE")
    return tmp_path / "cache" / "runs"
