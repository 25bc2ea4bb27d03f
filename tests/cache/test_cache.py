"""Cache entries and fingerprints."""

import os
import stat
from dataclasses import replace

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate
from torchvision import transforms
from torchvision.datasets import ImageFolder

import slimc
from slimc.cache.fingerprint import FingerprintError, compute_fingerprint, get_data_identity
from slimc.cache.store import Cache
from slimc.data import open_data
from slimc.data.samples import LabelSpec
from tests.helpers.classifiers import TRAIN, VAL, write_image_directory


def fingerprint_data(source, **options):
    return compute_fingerprint(get_data_identity(source, open_data(source, input_shapes=[(1, 3, 16, 16)], **options)))


def test_cache_round_trip_preserves_strides_in_private_directory(cache_directory):
    weight = torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    Cache.from_environment().put("a", {"tied": (weight, weight), "count": torch.tensor(3), "loss": float("inf")})
    loaded = Cache.from_environment().get("a")
    assert all(torch.equal(x, weight) and x.stride() == weight.stride() for x in loaded["tied"])
    assert (loaded["count"].item(), loaded["loss"]) == (3, float("inf"))
    assert stat.S_IMODE(cache_directory.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-9], lambda b: b[:-1] + b"\x01", lambda b: b.replace(b"[7,", b"[8,"), bytes.swapcase],
)
def test_cache_get_with_corrupt_entry_returns_none(cache_directory, damage):
    Cache.from_environment().put("a", [7, torch.zeros(8)])
    (path,) = cache_directory.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert Cache.from_environment().get("a") is None


def test_cache_when_full_evicts_least_recently_used(cache_directory, monkeypatch):
    monkeypatch.setenv("SLIMC_CACHE_SIZE", "35kB")
    store = Cache.from_environment()
    a, b, c, d, too_large = (letter * 32 for letter in "abcde")
    for age, key in enumerate((a, b, c)):
        store.put(key, torch.zeros(2500))
        os.utime(cache_directory / f"{key}.safetensors", (age, age))
    for name in ("users.safetensors", ".tmpAb12Cd"):
        (cache_directory / name).write_bytes(bytes(9000))
        os.utime(cache_directory / name, (0, 0))
    store.get(a)
    store.put(d, torch.zeros(2500))
    store.put(too_large, torch.zeros(10_000))
    assert sorted(path.stem for path in cache_directory.iterdir()) == [a, c, d, "users"]


def test_cache_when_unwritable_warns_once(cache_directory):
    cache_directory.parent.write_text("a file")
    warnings = []
    store = replace(Cache.from_environment(), warn=warnings.append)
    store.put("a", 1)
    store.put("b", 2)
    assert (store.get("a"), len(warnings)) == (None, 1)


def test_cache_with_invalid_size_raises_input_error(monkeypatch):
    monkeypatch.setenv("SLIMC_CACHE_SIZE", "plenty")
    with pytest.raises(slimc.InputError, match="SLIMC_CACHE_SIZE is 'plenty'"):
        Cache.from_environment()


def test_fingerprint_of_directory_tracks_images_and_ignores_outputs(tmp_path):
    fingerprints = [fingerprint_data(write_image_directory(tmp_path))]
    (tmp_path / "out").mkdir()
    for name in ("out/student.safetensors", "out/report.json", "run.log"):
        (tmp_path / name).write_text("{}")
    assert fingerprint_data(tmp_path) == fingerprints[0]
    image = tmp_path / "train/blue/0.png"
    before = image.stat()
    image.write_bytes(image.read_bytes())
    os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    fingerprints.append(fingerprint_data(tmp_path))
    image.rename(tmp_path / "train/red/0.png")
    assert len({*fingerprints, fingerprint_data(tmp_path)}) == 3


def test_fingerprint_of_csv_tracks_labels(tmp_path):
    fingerprints, table = set(), write_image_directory(tmp_path) / "labels.csv"
    for labels in ("aabb", "abab", "aabb"):
        rows = (f"train/blue/{4 * index}.png,{label}\n" for index, label in enumerate(labels))
        table.write_text("file,label\n" + "".join(rows))
        fingerprints.add(fingerprint_data(table))
    assert len(fingerprints) == 2


def test_fingerprint_of_images_tracks_sibling_masks(tmp_path):
    for directory, mode in (("images", "RGB"), ("masks", "L")):
        (tmp_path / directory).mkdir()
        for index in range(4):
            Image.new(mode, (16, 16), index).save(tmp_path / directory / f"{index}.png")
    before = fingerprint_data(tmp_path / "images", label_spec=LabelSpec("masks", range(4)))
    Image.new("L", (16, 16), 3).save(tmp_path / "masks/1.png")
    assert fingerprint_data(tmp_path / "images", label_spec=LabelSpec("masks", range(4))) != before


def test_fingerprint_of_torch_dataset_tracks_values(project):
    def create_loaders(images, indices=range(50)):
        return DataLoader(Subset(TensorDataset(images, TRAIN[1]), indices), shuffle=True), VAL

    def create_image_dataset(mean):
        steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize(mean, 1)])
        return ImageFolder(project / "images/val", steps)

    edited = TRAIN[0].clone()
    edited[37, 1, 5, 5] += 1
    sources = (
        create_loaders(TRAIN[0]),
        create_loaders(edited),
        create_loaders(TRAIN[0], range(51)),
        create_image_dataset(8),
        create_image_dataset(9),
    )
    assert len(set(map(fingerprint_data, sources))) == len(sources)
    assert (fingerprint_data(create_loaders(TRAIN[0].clone())), fingerprint_data(create_image_dataset(8))) == (
        fingerprint_data(sources[0]),
        fingerprint_data(sources[3]),
    )


def test_fingerprint_of_user_code_raises_fingerprint_error(project):
    class CustomDataset(TensorDataset):
        pass

    dataset, custom_transform = TensorDataset(*TRAIN), transforms.Lambda(lambda image: image)
    for source in (
        CustomDataset(*TRAIN),
        iter([TRAIN]),
        DataLoader(dataset, collate_fn=lambda items: default_collate(items)),
        DataLoader(dataset, sampler=[1, 2]),
        ImageFolder(project / "images/val", custom_transform),
    ):
        with pytest.raises(FingerprintError):
            fingerprint_data(source)
