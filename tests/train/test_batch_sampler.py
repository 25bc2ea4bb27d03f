"""Repeat factor sampling of rare classes."""

import pytest
import torch

from slimc.passes import Loss
from slimc.train.batch_sampler import BatchSampler
from tests.helpers.classifiers import VAL, generate_samples
from tests.helpers.passes import make_distill_entry, run_passes

BATCH_SIZE = 32


def sample_batches(sampler, classes, batch_indices):
    batches = []
    for batch_index in batch_indices:
        batches.append(sampler.sample_batch(batch_index))
        sampler.record_classes((index, [classes[index]]) for index in batches[-1])
    return batches


@pytest.mark.parametrize("class_sizes", [[500] * 2, [30] * 100, [3] * 300, [140, 200, 160, 190, 130]])
def test_batch_sampler_with_balanced_classes_only_shuffles(class_sizes):
    classes = torch.repeat_interleave(torch.tensor(class_sizes)).tolist()
    for seed in range(5):
        sampler, plain = (BatchSampler(len(classes), BATCH_SIZE, seed) for _ in range(2))
        assert sample_batches(sampler, classes, range(200)) == [plain.sample_batch(index) for index in range(200)]


@pytest.mark.parametrize("class_sizes", [[980, 20], [950, 10, 10, 10, 10, 10], [140] * 7 + [10]])
def test_batch_sampler_with_rare_class_repeats_its_samples(class_sizes):
    classes = torch.repeat_interleave(torch.tensor(class_sizes)).tolist()
    batches = sample_batches(BatchSampler(len(classes), BATCH_SIZE, 0), classes, range(200))
    rare = [index for batch in batches for index in batch if classes[index] == classes[-1]]
    assert 2.5 < len(rare) / (200 * BATCH_SIZE) / (class_sizes[-1] / len(classes)) < 6
    assert len(set(rare)) == class_sizes[-1]


def test_batch_sampler_after_restore_gives_same_batches():
    classes = [0] * 300 + [1] * 6 + [2] * 9
    sampler, restored = (BatchSampler(len(classes), BATCH_SIZE, 0) for _ in range(2))
    sample_batches(sampler, classes, range(7))
    restored.restore_checkpoint(*sampler.create_checkpoint())
    assert sample_batches(restored, classes, range(7, 40)) == sample_batches(sampler, classes, range(7, 40))


@pytest.mark.parametrize("labelled", [True, False])
def test_distill_with_rare_class_trains_on_it_more_often(classifier, labelled):
    predictions = []

    class RecordPredictions(Loss):
        name = "record-predictions"

        def value(self, step):
            predictions.append(step.lesson.outputs[0].argmax(1))
            return torch.zeros(())

    images, labels = generate_samples(320, seed=2)
    kept = (labels != 3) | (torch.arange(320) < 16)  # 4 of 244 samples
    data = ((images[kept], labels[kept]), VAL) if labelled else (images[kept], VAL[0])
    run_passes(classifier, make_distill_entry(steps=30, losses={RecordPredictions.name: 1.0}), data=data)
    assert (torch.cat(predictions) == 3).float().mean() > 2.5 * 4 / 244
