"""The evaluator's statistics, with a model whose inputs are its logits."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from slimc.data import Batch, Samples
from slimc.evaluation.batch_cache import BatchCache
from slimc.evaluation.evaluator import Evaluator
from slimc.evaluation.metrics import MeanMetric, PerSampleMetric
from slimc.evaluation.tasks import infer_task
from slimc.frontend.capture import capture_model

LABELS = torch.cat([torch.arange(370) % 3, torch.full((30,), 3)])  # class 3 is rare
LOGITS = 5 * F.one_hot(LABELS).float()


class NoisyReader:
    """Reads `LOGITS` with a random transform, and counts the samples read."""

    labelled, repeatable, read_count = True, False, 0

    def read_batch(self, positions):
        self.read_count += len(positions)
        return Batch((LOGITS[positions] + 0.1 * torch.randn(len(positions), 4),), LABELS[positions])


class ThreeOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.age = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        return self.first(x), self.second(x), self.age(x)


def run_original(inputs):
    (x,) = inputs
    return [x, x.flip(1), 40 + 5 * x[:, :1]]


def create_evaluator(use_labels=True, groups=None):
    graph = capture_model(ThreeOutputs(), [(1, 4)])
    samples = Samples(NoisyReader(), range(len(LABELS)), use_labels=use_labels, groups=groups)
    return Evaluator(samples, infer_task(graph, None, LABELS), graph, run_original)


def evaluate_with_change(evaluator, index, change):
    return evaluator.evaluate_model(
        lambda inputs: [change(x) if i == index else x for i, x in enumerate(run_original(inputs))]
    )


@pytest.mark.parametrize(("use_labels", "scale"), [(True, 0.5), (False, 1.0)])
def test_evaluator_with_several_outputs_limits_each(use_labels, scale):
    evaluator = create_evaluator(use_labels)
    assert evaluator.original.compute_drop_bound() < 1
    assert evaluate_with_change(evaluator, 1, lambda x: 2 * x).drop == 0  # the classes are unchanged
    broken_head = evaluate_with_change(evaluator, 1, lambda x: x.roll(1, 1))
    assert broken_head.output_drops == [0, 100 * scale, 0]
    assert broken_head.compute_drop_bound() >= broken_head.drop == 100 * scale
    assert evaluate_with_change(evaluator, 2, lambda x: x + 5).compute_drop_bound() > 10


def test_evaluator_with_degraded_rare_class_finds_it():
    result = evaluate_with_change(create_evaluator(), 0, lambda x: x - 10 * (x > 5) * torch.tensor([0, 0, 0, 1]))
    assert (result.find_significant_classes(), result.class_counts.tolist()) == ([3], [124, 123, 123, 30])
    assert result.estimated_drop == pytest.approx(result.drop, rel=0.01)
    assert float(result.expected_deltas.mean()) == pytest.approx(-result.drop / 100, rel=0.01)


def test_evaluator_with_near_duplicates_counts_groups():
    original = create_evaluator(groups=np.arange(400) // 100).original
    assert (original.independent_count, original.class_counts.tolist()) == (4, [4, 4, 4, 1])
    assert original.compute_drop_bound() > 40


def test_bootstrap_with_groups_matches_clustered_error():
    groups, before = np.arange(50).repeat(8), MeanMetric(torch.ones(400))
    after = MeanMetric(torch.from_numpy(groups % 5 > 0).float())
    error = after.compute_standard_error(before, groups)
    assert error == pytest.approx(8**0.5 * after.compute_standard_error(before))
    assert PerSampleMetric.compute_standard_error(after, before, groups) == pytest.approx(error, rel=0.15)


def test_batch_cache_within_byte_limit_stops_reading():
    reader = NoisyReader()
    cache = BatchCache(Samples(reader, range(40)), 10, max_bytes=3 * 10 * (4 * 4 + 8))
    expected = [batch.inputs[0] for batch in cache]
    for batch in cache:
        batch.inputs[0].zero_()
    assert all(batch.inputs[0].equal(x) for batch, x in zip(cache, expected, strict=True))
    assert reader.read_count == 40 + 40 + 10
