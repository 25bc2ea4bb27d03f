"""The contract that the pass manager enforces."""

from dataclasses import FrozenInstanceError, dataclass
from typing import ClassVar

import pytest

from slimc import InputError
from slimc.passes import PASSES, Pass
from slimc.passes.constraints import Constraints
from tests.helpers.passes import make_prune_entry, run_passes


@dataclass(frozen=True)
class ScaleInPlace(Pass):
    name: ClassVar[str] = "scale-in-place"
    returns_copy: bool = False

    def run(self, graph, context):
        next(graph.module.parameters()).data.mul_(2)
        return graph.copy() if self.returns_copy else graph


@pytest.mark.parametrize("returns_copy", [False, True])
def test_manager_rejects_pass_that_modifies_its_input(classifier, returns_copy):
    with pytest.raises(InputError, match="scale-in-place modified its input graph"):
        run_passes(classifier, ScaleInPlace(returns_copy))


def test_pass_with_registered_name_raises_and_keeps_registry():
    registered = PASSES["distill"]
    with pytest.raises(InputError, match=r"'distill' belongs to slimc\.passes"):
        type("OtherDistill", (Pass,), {"name": "distill"})
    assert PASSES["distill"] is registered


def test_context_rejects_assignment(classifier):
    _, context = run_passes(classifier)
    with pytest.raises(FrozenInstanceError):
        context.deadline = 0


def test_fixed_ratio_discards_shallower_cuts_of_earlier_pass(classifier):
    graph, _ = run_passes(classifier, make_prune_entry(default_ratio=0.25))
    assert graph.provenance.shallower_cuts[-1]().parameter_count > graph.parameter_count
    graph, _ = run_passes(classifier, make_prune_entry(default_ratio=0.25), make_prune_entry(ratio=0.5))
    assert graph.provenance.shallower_cuts == ()


@pytest.mark.parametrize(("ms", "expected"), [(9.9, False), (9.6, True), (10.1, False)])
def test_latency_rule_leaves_margin_inside_budget(ms, expected):
    constraints = Constraints(2.0, latency_ms=10)
    assert constraints.fits_latency(ms) is expected
    assert constraints.fits_latency(1.03 * constraints.target_ms)
