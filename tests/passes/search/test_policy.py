"""The search policy on simulated runs, with no clock and no model."""

import math
import statistics
from dataclasses import dataclass, replace

import numpy as np
import pytest

from slimc.passes.search import policy
from slimc.passes.search.config import PolicyConfig
from slimc.passes.search.trials import Trial, list_passing_trials, select_fastest_trial, select_most_accurate_trial

CONFIG, LIMIT = PolicyConfig(), 2.0


@dataclass(frozen=True)
class Simulator:
    """A task whose true drop follows other exponents than the policy's priors."""

    difficulty: float
    depth_exponent: float = 2.0
    step_exponent: float = 0.22
    sample_count: int = 1000
    overhead_seconds: float = 10.0

    def compute_drop(self, trial):
        depth = 0.15 - math.log(trial.latency_ratio)
        return self.difficulty * depth**self.depth_exponent / ((trial.step_count + 20) / 300) ** self.step_exponent

    def run_action(self, action, trials, rng):
        rate, steps = 1 / action.latency_ratio, 0.0
        if action.parent is not None:
            steps = policy.count_inherited_steps(trials[action.parent], action.latency_ratio, CONFIG)
        trial = Trial(action.latency_ratio, 0, 0, 0, step_count=steps + rate * action.seconds, steps_per_second=rate)
        drop = self.compute_drop(trial)
        error = 8 * math.sqrt(drop / self.sample_count)
        estimate = drop + error * rng.normal()
        return replace(
            trial,
            divergence=0.05 * drop * math.exp(0.05 * rng.normal()),
            estimated_drop=estimate,
            drop_bound=estimate + 1.28 * error,
            max_latency_ratio=math.sqrt(action.latency_ratio),
            overhead_seconds=self.overhead_seconds,
        )

    def run_search(self, seconds, seed, first_ratio=0.5):
        rng, trials = np.random.default_rng(seed), []
        action = policy.plan_first_trial(first_ratio, seconds, self.overhead_seconds, CONFIG)
        while action:
            trials.append(self.run_action(action, trials, rng))
            seconds -= action.seconds + self.overhead_seconds
            action = policy.plan_descent(trials, seconds, LIMIT, CONFIG)
        return trials, seconds

    def find_results(self, seconds, run_count=40):
        runs = (self.run_search(seconds, seed)[0] for seed in range(run_count))
        return [None if (index := select_fastest_trial(trials, LIMIT)) is None else trials[index] for trials in runs]


TASKS = {"easy": Simulator(0.4), "hard": Simulator(6.0), "small": Simulator(0.8, sample_count=350)}


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_search_delivers_faster_model_within_limit_near_the_frontier(task):
    results = task.find_results(300)
    assert all(results)
    drops = [task.compute_drop(trial) for trial in results]
    assert statistics.fmean(drop > LIMIT for drop in drops) <= 0.1
    assert statistics.median(drops) > 0.45 * LIMIT


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_search_with_more_time_delivers_lower_latency(task):
    short, long = ([trial.latency_ratio for trial in task.find_results(seconds)] for seconds in (180, 720))
    assert statistics.geometric_mean(long) < 0.97 * statistics.geometric_mean(short)


@pytest.mark.parametrize("seconds", [40, 100, 300, 3600])
def test_search_stays_within_time_and_uses_it(seconds):
    _, seconds_left = TASKS["easy"].run_search(seconds, 0)
    assert 0 <= seconds_left + 1e-6 <= 1.25 * TASKS["easy"].overhead_seconds


@pytest.mark.parametrize("seed", range(10))
def test_best_trial_never_gets_slower(seed):
    trials, _ = TASKS["small"].run_search(300, seed)
    indices = [select_fastest_trial(trials[:count], LIMIT) for count in range(1, len(trials) + 1)]
    ratios = [1.0 if index is None else trials[index].latency_ratio for index in indices]
    assert ratios == sorted(ratios, reverse=True)


def test_search_recovers_from_far_too_deep_first_trial():
    trials, _ = TASKS["hard"].run_search(300, 0, first_ratio=0.15)
    assert trials[0].estimated_drop > 10 * LIMIT
    assert select_fastest_trial(trials, LIMIT) is not None


def test_lucky_score_with_high_divergence_does_not_pass():
    failed, lucky = Trial(0.5, 0.20, 2.4, 3.2), Trial(0.4, 0.22, 0.9, 1.8)
    assert list_passing_trials([lucky], LIMIT) == [0]
    assert list_passing_trials([failed, lucky], LIMIT) == []


def test_class_limit_failure_sends_search_to_slower_candidate():
    trial = Trial(0.3, 0.05, 0.2, 0.8, is_within_limits=False, step_count=300, steps_per_second=1)
    trials = [trial, replace(trial, step_count=400)]
    assert policy.plan_descent(trials, 60, LIMIT, CONFIG).latency_ratio > 0.3


def test_search_without_passing_trial_reserves_time_for_unpruned_model():
    failed = Trial(0.5, 0.3, 6.0, 7.0, step_count=20, steps_per_second=1, overhead_seconds=30)
    assert policy.plan_descent([failed], 100, LIMIT, CONFIG).seconds == 40
    assert policy.plan_descent([failed], 60, LIMIT, CONFIG) is None


@pytest.mark.parametrize(("drop", "continues"), [(2.5, True), (30.0, False)])
def test_failed_first_trial_is_continued_only_if_training_could_close_the_gap(drop, continues):
    failed = Trial(0.3, 0.05 * drop, drop, drop + 1, step_count=60, steps_per_second=10, overhead_seconds=2)
    assert (policy.plan_descent([failed], 60, LIMIT, CONFIG).latency_ratio == 0.3) is continues


def test_budgets_are_trained_as_a_chain_from_the_slowest():
    budgets, trials, seconds, rng = [(0.2, 0.21), (0.6, 0.62), (0.4, 0.42)], [], 300, np.random.default_rng(0)
    parents = []
    while action := policy.plan_budgets(trials, seconds, budgets, CONFIG):
        trials.append(TASKS["easy"].run_action(action, trials, rng))
        parents.append(action.parent)
        seconds -= action.seconds + trials[-1].overhead_seconds
    assert [trial.latency_ratio for trial in trials] == [0.6, 0.4, 0.2, 0.2]
    assert parents == [None, 0, 1, 2]
    assert trials[select_most_accurate_trial(trials, 0.42)].latency_ratio == 0.4
