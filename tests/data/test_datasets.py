"""Datasets, loaders and tensors given in Python."""

import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset
from torchvision import datasets, transforms

from slimc.data import find_common_image_size, open_data, streams
from slimc.errors import InputError
from tests.helpers.images import RAW, open_raw_data, read_all_samples, read_labels_by_tag, read_tags, write_directories

X = torch.arange(20.0).view(20, 1, 1, 1).repeat(1, 3, 8, 8)
Y = torch.arange(20) % 2
PAIRS = TensorDataset(X, Y)
LABELS = dict(enumerate(Y.tolist()))


class CallableDataset(torch.utils.data.Dataset):
    def __init__(self, item):
        self.item = item

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self.item(index)


class StreamDataset(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def collate_indices(indices):
    return {"pixel_values": X[indices], "labels": Y[indices]}


SOURCES = {
    "dataset": lambda: PAIRS,
    "shuffled loader": lambda: DataLoader(PAIRS, 3, shuffle=True, drop_last=True),
    "tensors": lambda: (X, Y),
    "arrays": lambda: (X.double().numpy(), Y.int().numpy()),
    "uint8 pixels": lambda: (X.byte().permute(0, 2, 3, 1).numpy(), Y),
    "list of items": lambda: list(zip(X, Y.tolist(), strict=True)),
    "list of batches": lambda: list(DataLoader(PAIRS, 3)),
    "generator": lambda: iter(DataLoader(PAIRS, 3)),
    "dicts": lambda: CallableDataset(lambda i: {"id": torch.tensor(i), "path": "x", "label": int(Y[i]), "image": X[i]}),
    "extras": lambda: CallableDataset(lambda i: (X[i], Y[i], f"{i}.png")),
    "iterable dataset": StreamDataset,
    "loader over an iterable": lambda: DataLoader(StreamDataset(), 6),
    "collate function": lambda: DataLoader(range(20), 4, collate_fn=collate_indices),
    "batch sampler": lambda: DataLoader(PAIRS, batch_sampler=[range(15), range(15, 20)]),
    "infinite sampler": lambda: DataLoader(PAIRS, 4, sampler=itertools.cycle(range(20))),
    "unbatched loader": lambda: DataLoader(PAIRS, batch_size=None),
    "pair of loaders": lambda: (DataLoader(Subset(PAIRS, range(16))), DataLoader(Subset(PAIRS, range(16, 20)))),
    "pair of tensor pairs": lambda: ((X[:16], Y[:16]), (X[16:], Y[16:])),
    "pair without val": lambda: (PAIRS, None),
    "same dataset twice": lambda: (DataLoader(PAIRS, shuffle=True), DataLoader(PAIRS)),
    "overlapping samplers": lambda: (DataLoader(PAIRS), DataLoader(PAIRS, sampler=SubsetRandomSampler([1, 5, 7, 8]))),
}


@pytest.mark.parametrize("name", SOURCES)
def test_python_source_yields_each_sample_once_with_its_label(name):
    data = open_raw_data(SOURCES[name]())
    assert (len(data.train), len(data.val), data.kind) == (16, 4, "labelled")
    assert read_labels_by_tag(data) == LABELS
    batch = data.train.read_batch([3, 0])
    assert (batch.inputs[0].dtype, batch.labels.dtype) == (torch.float32, torch.int64)
    assert batch.inputs[0].is_contiguous(memory_format=torch.channels_last)
    assert data.train.repeatable


@pytest.mark.parametrize("source", [X, list(X), TensorDataset(X), DataLoader(X, 4), (X[:16], X[16:]), list(X.split(5))])
def test_python_source_without_labels_is_unlabelled(source):
    data = open_raw_data(source)
    assert (data.kind, sorted(read_tags(data.train) + read_tags(data.val))) == ("unlabelled", list(range(20)))


DEPTH = -X[:, :2]


@pytest.mark.parametrize(
    "source",
    [
        (X, DEPTH, Y),
        DataLoader(TensorDataset(X, DEPTH, Y), 4),
        iter(DataLoader(TensorDataset(X, DEPTH, Y), 4)),
        CallableDataset(lambda i: ((X[i], DEPTH[i]), Y[i])),
        CallableDataset(lambda i: {"image": X[i], "depth": DEPTH[i], "target": Y[i]}),
    ],
)
def test_python_source_with_two_inputs_keeps_them_aligned(source):
    batch = read_all_samples(open_data(source, input_shapes=[(1, 3, 8, 8), (1, 2, 8, 8)], preprocessing=None).val)
    assert torch.equal(batch.inputs[1], -batch.inputs[0][:, :2])
    assert torch.equal(batch.labels, batch.inputs[0][:, 0, 0, 0].long() % 2)


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: iter(DataLoader(dataset, 3))])
def test_multidimensional_labels_are_unchanged(wrap):
    batch = read_all_samples(open_raw_data(wrap(TensorDataset(X, X[:, 0].long()))).val)
    assert torch.equal(batch.labels, batch.inputs[0][:, 0].long())


def test_non_tensor_labels_set_label_error():
    boxes = CallableDataset(lambda i: (X[i], {"boxes": torch.ones(i, 4)}))
    data = open_raw_data(DataLoader(boxes, 4, collate_fn=lambda items: tuple(zip(*items, strict=True))))
    assert (data.kind, len(read_tags(data.val))) == ("unlabelled", 4)
    assert "not one tensor for each sample" in data.label_error


def test_loader_with_subset_sampler_gives_stratified_split_of_subset():
    data = open_raw_data(DataLoader(PAIRS, 2, sampler=SubsetRandomSampler(range(10))))
    assert sorted(read_labels_by_tag(data)) == list(range(10))
    assert read_all_samples(data.val).labels.bincount().tolist() == [1, 1]


@pytest.mark.parametrize("noise", [lambda: random.random(), lambda: float(torch.rand(()) < 1e-9)])
def test_dataset_with_random_transform_is_not_repeatable(noise):
    state = torch.get_rng_state()
    data = open_raw_data((CallableDataset(lambda i: (X[i] + 100 + noise(), Y[i])), PAIRS))
    assert (data.train.repeatable, data.train.select_subset([0]).repeatable, data.val.repeatable) == (
        False,
        False,
        True,
    )
    assert torch.equal(state, torch.get_rng_state())


def test_torchvision_image_folder_is_preprocessed_only_without_transform(tmp_path):
    write_directories(tmp_path, {"a": 5, "b": 5})
    plain, tensors = datasets.ImageFolder(tmp_path), datasets.ImageFolder(tmp_path, transforms.ToTensor())
    data = open_raw_data(plain)
    assert (data.class_names, data.preprocessing) == (["a", "b"], RAW.broadcast_to_channels(3))
    assert read_labels_by_tag(data) == {tag: tag // 5 for tag in range(10)}
    assert open_raw_data(tensors).preprocessing is None
    assert len(open_raw_data((tensors, Subset(plain, [0, 9]))).train) == 8


def test_read_batch_does_not_alias_source_tensors():
    original = X.clone()
    read_all_samples(open_raw_data(X).train).inputs[0].zero_()
    assert torch.equal(X, original)


def test_infinite_stream_stops_at_max_stream_samples():
    data = open_raw_data(itertools.repeat(torch.ones(4096, 2)), (1, 2))
    assert len(data.train) + len(data.val) == streams.MAX_STREAM_SAMPLES
    assert "first 50,000 samples" in str(data.notes)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (X[..., :4], r"shape \(3, 8, 4\).*takes \(3, 8, 8\)"),
        ((X, Y[:5]), "one row for every sample"),
        (TensorDataset(X, X, Y), "has 1 input"),
        (X * torch.nan, "NaN"),
        ([], "empty"),
        (iter([]), "no samples"),
        (["a.png", "b.png", "c.png"], "type str"),
        (42, "Cannot use a int"),
        (("directory", PAIRS), "mixes a path"),
    ],
)
def test_invalid_python_source_raises_input_error(source, message):
    with pytest.raises(InputError, match=message):
        open_raw_data(source)


def test_missing_second_input_raises_input_error():
    with pytest.raises(InputError, match=r"takes \(2, 8, 8\)"):
        open_data(PAIRS, input_shapes=[(1, 3, 8, 8), (1, 2, 8, 8)], preprocessing=None)


@pytest.mark.parametrize("name", SOURCES)
def test_find_common_image_size_does_not_consume_source(name):
    source = SOURCES[name]()
    assert find_common_image_size(source) == (None if name == "generator" else (8, 8))
    assert read_labels_by_tag(open_raw_data(source)) == LABELS
