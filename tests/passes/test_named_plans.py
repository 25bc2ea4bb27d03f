"""Named plans: pruning amounts, budgets and time allocation."""

import tomllib
from dataclasses import dataclass

import pytest

import slimc
from slimc.passes import Distill
from slimc.passes.plan_file import as_toml, read_plan, resolve_passes
from tests.helpers.compile import CALIBRATE, compile_model
from tests.helpers.passes import DATA, STEPS_PER_EPOCH, get_group_widths, get_pass_names, has_note, run_passes

PRUNE = "prune-channels"
STAGES = {
    "prune-only": [PRUNE, "fine-tune"],
    "distill-only": [PRUNE, "distill"],
    "prune-then-distill": ["sparsity-train", PRUNE, "distill"],
    "distill-then-prune": ["distill", "sparsity-train", PRUNE, "distill"],
    "early-cut": ["sparsity-train", PRUNE, "distill"],
    "online": [PRUNE, "distill"] * 6,
    "iterative": [PRUNE, "distill"] * 3,
}
ESTIMATED_TARGET = "raspberry-pi-3"  # its latency is estimated, so it does not depend on this machine's load


def shorten_plan(plan):
    """Return the plan's passes before quantization, with one epoch each."""

    def shorten_entry(entry):
        return {key: 1 if key == "epochs" else shorten_entry(v) if key == "recovery" else v for key, v in entry.items()}

    return [shorten_entry(entry) for entry in read_plan(plan).passes[:-3]]


@pytest.mark.parametrize("plan", STAGES)
def test_named_plan_with_prune_option_reaches_ratio(classifier, plan):
    entries = get_pass_names(read_plan(plan).passes)
    assert (entries[0], entries[-3:]) == ("restate-norms", ["calibrate", "qat", "rescue"])
    graph, context = run_passes(classifier, *shorten_plan(plan), prune=0.5)
    assert sum(get_group_widths(graph).values()) == pytest.approx(32, abs=0.03 * 64)
    # The last steps of gradual pruning can round to zero channels.
    assert min(4, STAGES[plan].count(PRUNE)) <= get_pass_names(graph.history).count(PRUNE) <= STAGES[plan].count(PRUNE)
    assert [entry["stage"] for entry in context.trainer.log] == [stage for stage in STAGES[plan] if stage != PRUNE]


@pytest.fixture(scope="module")
def unpruned_ms(classifier):
    graph, context = run_passes(classifier, target=ESTIMATED_TARGET)
    context.profiler.select_implementations(graph)
    return context.latency(graph)


@pytest.mark.parametrize("plan", ["prune-only", "early-cut", "online", "iterative"])
def test_named_plan_with_latency_budget_meets_budget(classifier, unpruned_ms, plan):
    graph, context = run_passes(classifier, *shorten_plan(plan), target=ESTIMATED_TARGET, latency_ms=0.7 * unpruned_ms)
    assert 0.4 * unpruned_ms < context.latency(graph) <= 0.7 * unpruned_ms


def test_prune_gradually_resolved_plan_replays_identically(classifier, tmp_path):
    recovery = {"steps": 8, "always_keep": True}
    gradual = {"name": "prune-gradually", "cuts": 3, "cut": {"allocation": "global"}, "recovery": recovery}
    first = compile_model(classifier, DATA, [gradual, "assistant", CALIBRATE], prune=0.75)
    assert get_pass_names(first.report["plan"]) == [*[PRUNE, "distill"] * 3, "assistant", "calibrate"]
    assert [entry["step"] for entry in first.report["training"]] == [2, 2, 3, 4]
    replayed = compile_model(classifier, DATA, first.save(tmp_path) / "plan.toml", prune=0.75, time=0.001)
    assert replayed.report["channels_removed"] == pytest.approx(0.75, abs=0.03)
    assert replayed.int8_onnx == first.int8_onnx


def test_plan_with_nested_options_round_trips_through_toml():
    entries = [
        {"name": "prune-in-rounds", "recovery": {"name": "fine-tune", "features": {"a": "b"}, "feature_weight": 1}},
        "calibrate",
    ]
    passes = resolve_passes(entries)
    assert resolve_passes(tomllib.loads(as_toml([step.as_dict() for step in passes], ""))["passes"]) == passes


def test_time_allocation_is_proportional_to_epochs(classifier):
    allocated_hours = []

    @dataclass(frozen=True)
    class Clocked(Distill):
        def run(self, graph, context):
            allocated_hours.append(context.seconds_left / 3600)
            return self.train(graph, context).graph

    graph, _ = run_passes(classifier, Clocked(epochs=1), Clocked(epochs=3))
    # Of ten hours in total; the second pass also gets the time that the first did not use.
    assert allocated_hours == pytest.approx([2.5, 10], rel=0.05)
    assert [step["steps"] for step in graph.history] == [STEPS_PER_EPOCH, 3 * STEPS_PER_EPOCH]


@pytest.mark.parametrize(
    ("budget", "section", "key", "limit"),
    [({"max_parameters": "6k"}, "parameters", "compiled", 6000), ({"max_size": "15kB"}, "size", "bytes", 15000)],
)
def test_shrink_with_size_budget_meets_it_without_overpruning(classifier, budget, section, key, limit):
    report = compile_model(classifier, DATA, ["shrink", "calibrate"], time=0.001, max_drop=100, **budget).report
    assert report["status"] == "met"
    assert 0.6 * limit < report[section][key] <= limit


def test_shrink_within_size_budget_returns_original(classifier):
    graph, context = run_passes(classifier, "shrink", max_size="1MiB")
    assert (graph.module is context.original.module, context.constraints.max_bytes) == (True, 2**20)
    assert has_note(context, "within the size budget")


@pytest.mark.parametrize(
    "field", [{"max_size": "big"}, {"max_size": 0}, {"max_parameters": "2MB"}, {"teacher": "t.pt"}]
)
def test_plan_with_invalid_budget_or_teacher_names_option_in_error(field):
    with pytest.raises(slimc.InputError, match=next(iter(field)).replace("_", "-")):
        slimc.Plan(**field)
