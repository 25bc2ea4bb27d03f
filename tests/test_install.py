"""slimc installed outside the checkout, from a wheel and from a git URL."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers.classifiers import create_conv

ROOT = Path(__file__).parents[1]


def run_process(*arguments, **options):
    return subprocess.check_output(list(map(str, arguments)), text=True, **options)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree as a repository of its own, so that building leaves nothing in the checkout."""
    directory = tmp_path_factory.mktemp("clone")
    for name in run_process("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if name and os.path.lexists(ROOT / name):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            assert not (ROOT / name).is_symlink(), f"{name} would be a text file in a clone with core.symlinks=false"
            shutil.copy(ROOT / name, directory / name)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for step in (("init", "-q"), ("add", "."), ("commit", "-qm", "Working tree")):
        run_process(*git, *step, cwd=directory)
    return directory


@pytest.mark.parametrize("source_kind", ["wheel", "git"])
def test_install_outside_checkout_contains_only_slimc_and_compiles(clone, project, tmp_path, source_kind):
    source, site = f"git+{clone.as_uri()}", tmp_path / "site"
    if source_kind == "wheel":
        run_process(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, clone)
        (source,) = tmp_path.glob("*.whl")
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"
    run_process(sys.executable, "-m", "pip", "install", *offline, "--target", site, source)

    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"slimc", "bin"}
    tracked = run_process("git", "ls-files", "slimc", "passes", "targets", cwd=clone).splitlines()
    installed = {path.relative_to(site / "slimc").as_posix() for path in site.glob("slimc/**/*") if path.is_file()}
    assert installed == {name.removeprefix("slimc/") for name in tracked}

    torch.save(torch.nn.Sequential(create_conv(3, 16), torch.nn.ReLU(), create_conv(16, 2)), tmp_path / "model.pt")
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert (
        Path(run_process(sys.executable, "-c", "import slimc; print(slimc.__path__[0])", **outside).strip()).parent
        == site
    )
    options = "--data", project / "images", "--plan", "quantize", "--max-drop", 10, "--time", "1s", "--json"
    assert (
        json.loads(run_process(site / "bin" / "slimc", "compile", "model.pt", *options, **outside))["status"] == "met"
    )
    assert "Limits met" in (tmp_path / "slimc-out" / "report.html").read_text()
