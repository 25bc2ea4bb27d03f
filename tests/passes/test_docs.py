"""docs/plans.md and docs/extending.md are complete, and their examples run."""

import re
import tomllib
from dataclasses import fields
from pathlib import Path

import pytest
import torch

from slimc.passes import PASSES
from slimc.passes.int8.autotune import IMPLEMENTATION_CHOICES
from slimc.passes.plan_file import list_plan_names, resolve_passes
from tests.helpers.compile import CALIBRATE, compile_model
from tests.helpers.passes import DATA, get_pass_names

DOCS = Path(__file__).parents[2] / "docs"


def extract_examples(page, language):
    return re.findall(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def run_examples(page):
    namespace = {"__name__": __name__}
    exec("\n".join(extract_examples(page, "python")), namespace)
    return namespace


def test_plans_page_lists_every_plan_pass_option_and_implementation():
    passes = [pass_class for pass_class in PASSES.values() if pass_class.__module__.startswith("slimc.")]
    expected = {
        *list_plan_names(),
        *IMPLEMENTATION_CHOICES,
        *(form for choice in IMPLEMENTATION_CHOICES.values() for form in choice.implementations),
    }
    expected |= {
        name for pass_class in passes for name in (pass_class.name, *(field.name for field in fields(pass_class)))
    }
    assert expected - set(re.findall(r"`([\w-]+)`", (DOCS / "plans.md").read_text())) == set()


def test_plans_page_examples_resolve():
    (toml_example,) = extract_examples("plans.md", "toml")
    assert resolve_passes(tomllib.loads(toml_example)["passes"])[0].regions == {"backbone": 0.4, "neck": 0.2}
    assert resolve_passes(run_examples("plans.md")["passes"])[2].name == "assistant"


def test_custom_pass_criterion_and_loss_apply_and_replay(classifier, tmp_path):
    result = compile_model(classifier, DATA, [*run_examples("extending.md")["passes"][:-1], CALIBRATE])
    plan, log = result.report["plan"], result.report["training"]
    assert get_pass_names(plan) == ["prune-channels", "distill", "clip-weights", "calibrate"]
    largest = classifier.stem[0].weight.flatten(1).abs().amax(1)
    assert plan[0]["keep"]["stem.0"] == sorted(largest.topk(16).indices.tolist())
    assert log[-1]["losses"]["MatchLogits"] < log[0]["losses"]["MatchLogits"]
    magnitudes = result.model.network.get_submodule("block.body.1").weight.detach().abs()
    # The weights beyond two standard deviations were clipped.
    assert float((magnitudes == magnitudes.max()).float().mean()) == pytest.approx(0.04, abs=0.03)
    replayed = compile_model(classifier, DATA, result.save(tmp_path) / "plan.toml")
    torch.testing.assert_close(replayed.model.state_dict(), result.model.state_dict())
