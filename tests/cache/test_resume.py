"""End-to-end compiles that are killed, repeated, replayed and run concurrently."""

import copy
import itertools
import os
import signal
import sys
import time

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import TensorDataset

import slimc
from slimc.cache.journal import Journal
from slimc.cache.store import Cache
from slimc.passes import Distill
from slimc.passes.plan_file import as_toml
from slimc.utils.device import DeviceConfig
from slimc.utils.progress import Progress
from tests.helpers import synthetic_datasets
from tests.helpers.classifiers import TRAIN, VAL, create_conv_block, create_head
from tests.helpers.compile import CALIBRATE, HALVE, compile_model, hash_files, read_report, run_command
from tests.helpers.passes import run_passes
from tests.helpers.processes import kill_at_audit_event, limit_file_size, start_process, wait_for_exit_code

DATA = TRAIN, VAL
# An epoch is 3 steps. The best epoch is not the last, so its weights must survive a kill.
FIXED_PASSES = [
    HALVE,
    Distill(steps=20, patience=50, rate=0.02, optimizer="soap", frozen=0.3, always_keep=True),
    CALIBRATE,
    {"name": "qat", "steps": 5, "always_keep": True},
]
OPTIONS = {"time": "1h", "target": "raspberry-pi-3"}  # estimated latency, so that export does no timing


@pytest.fixture
def optimizer_steps():
    """A list that gains one item per optimizer step."""
    recorded_steps = []
    hook = register_optimizer_step_post_hook(lambda *_: recorded_steps.append(1))
    yield recorded_steps
    hook.remove()


@pytest.fixture(scope="module")
def uninterrupted(classifier):
    return compile_model(classifier, DATA, FIXED_PASSES, **OPTIONS)


def compile_until_killed(model, passes, options, write_count):
    kill_at_audit_event(write_count, "os.rename")
    compile_model(model, DATA, passes, **options)


def test_resume_after_sigkill_produces_identical_model(
    classifier, uninterrupted, cache_directory, monkeypatch, optimizer_steps
):
    monkeypatch.setenv("SLIMC_CHECKPOINT_SECONDS", "0")
    for write_count in (24, 19, 21):
        assert (
            wait_for_exit_code(start_process(compile_until_killed, classifier, FIXED_PASSES, OPTIONS, write_count))
            == -signal.SIGKILL
        )
    resumed = compile_model(classifier, DATA, FIXED_PASSES, **OPTIONS)
    assert 0 < len(optimizer_steps) < 5
    assert resumed.int8_onnx == uninterrupted.int8_onnx
    assert resumed.report["training"] == uninterrupted.report["training"]


def run_cli_until_interrupted(arguments):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit it as ignored
    step_counter = itertools.count(1)
    register_optimizer_step_post_hook(lambda *_: next(step_counter) == 4 and os.kill(os.getpid(), signal.SIGINT))
    outcome = run_command(*arguments)
    assert "resumes from the last checkpoint" in outcome.err and "Traceback" not in outcome.err
    sys.exit(outcome.status)


@pytest.mark.parametrize(
    ("model", "write", "options"),
    [
        (synthetic_datasets.Detector, synthetic_datasets.write_yolo, ()),
        (synthetic_datasets.OcrModel, synthetic_datasets.write_texts, ("--classes", "RG")),
    ],
)
def test_cli_after_sigint_resumes_from_checkpoint(
    model, write, options, cache_directory, tmp_path, monkeypatch, optimizer_steps
):
    monkeypatch.setenv("SLIMC_CHECKPOINT_SECONDS", "0")
    torch.save(model().state_dict(), weights := tmp_path / "w.pt")
    passes = [HALVE, {"name": "distill", "steps": 8, "always_keep": True}, CALIBRATE]
    (plan := tmp_path / "plan.toml").write_text(as_toml(passes, ""))
    model_arguments = (
        weights,
        "--arch",
        f"tests.helpers.synthetic_datasets:{model.__name__}",
        "--data",
        write(tmp_path / "data"),
        *options,
    )
    plan_arguments = "--mean", 0, "--std", 1, "--plan", plan, "--max-drop", 100, "--target", OPTIONS["target"]
    arguments = "compile", *model_arguments, *plan_arguments, "-o", (out := tmp_path / "out")
    assert wait_for_exit_code(start_process(run_cli_until_interrupted, arguments)) == 130
    assert not out.exists()
    assert (run_command(*arguments).status, len(optimizer_steps)) == (0, 8 - 3)
    resumed = (out / "model.int8.onnx").read_bytes()
    assert (run_command(*arguments, "--fresh").status, len(optimizer_steps)) == (0, 8 - 3 + 8)
    assert (out / "model.int8.onnx").read_bytes() == resumed


def test_search_after_sigkill_resumes_and_saves_replayable_plan(classifier, cache_directory, monkeypatch, capsys):
    options = {"time": "4s", "latency_ms": 1e-4, "max_drop": 100, "target": "raspberry-pi-3", "progress": True}
    monkeypatch.setenv("SLIMC_CHECKPOINT_SECONDS", "0")
    assert wait_for_exit_code(start_process(compile_until_killed, classifier, "auto", options, 14)) == -signal.SIGKILL
    monkeypatch.delenv("SLIMC_CHECKPOINT_SECONDS")
    resumed = compile_model(classifier, DATA, "auto", **options)
    assert "Resuming from earlier work" in capsys.readouterr().err
    repeated = compile_model(classifier, DATA, "auto", **options)
    assert (repeated.int8_onnx, repeated.report["curve"]) == (resumed.int8_onnx, resumed.report["curve"])
    monkeypatch.setenv("SLIMC_CACHE_SIZE", "0")
    plan = resumed.save(cache_directory.parent / "out") / "plan.toml"
    assert compile_model(classifier, DATA, plan, **options).int8_onnx == resumed.int8_onnx


def test_journal_until_key_differs_replays_results_and_elapsed_time(cache_directory):
    def create_journal():
        return Journal(Progress(1000, time.monotonic(), enabled=False), Cache.from_environment(), run_key="run")

    with create_journal() as first:
        first.progress.elapsed = 500
        recorded = (
            first.get_elapsed_seconds(),
            first.replay_or_compute("a", lambda: 1),
            first.replay_or_compute("b", lambda: 2),
            first.replay_or_compute("c", lambda: 3),
        )
    with create_journal() as second:
        assert (second.get_elapsed_seconds(), second.replay_or_compute("a", lambda: 0)) == recorded[:2]
        assert (second.replay_or_compute("other", lambda: 0), second.replay_or_compute("c", lambda: 0)) == (0, 0)
        assert second.get_elapsed_seconds() > 500


def test_compile_when_repeated_skips_training_and_remeasures_latency(classifier, cache_directory, optimizer_steps):
    first = compile_model(classifier, DATA, FIXED_PASSES, time=60)
    optimizer_steps.clear()
    second = compile_model(classifier, DATA, FIXED_PASSES, time=60)
    assert (len(optimizer_steps), second.int8_onnx) == (0, first.int8_onnx)
    assert second.report["latency"]["source"] == "measured"
    assert second.report["latency"] != first.report["latency"]


def test_cache_with_changed_budget_hits_and_with_changed_inputs_misses(classifier, cache_directory, optimizer_steps):
    def count_steps(model=classifier, data=DATA, rate=1e-3, **options):
        optimizer_steps.clear()
        compile_model(model, data, [Distill(steps=3, rate=rate), CALIBRATE], **OPTIONS | options)
        return len(optimizer_steps)

    other_model, other_images = copy.deepcopy(classifier), TRAIN[0].clone()
    other_model.head[2].bias.data[0] += 1e-3
    other_images[50, 0, 0, 0] += 1e-3
    assert [count_steps(), count_steps(latency_ms=5, max_drop=1, time="2h")] == [3, 0]
    assert [
        count_steps(other_model),
        count_steps(data=((other_images, TRAIN[1]), VAL)),
        count_steps(seed=1),
        count_steps(rate=0.1),
    ] == [3] * 4


def test_compile_with_fresh_or_custom_dataset_reuses_nothing(classifier, cache_directory, optimizer_steps):
    class CustomDataset(TensorDataset):
        pass

    passes = [{"name": "distill", "steps": 2}, CALIBRATE]
    compile_model(classifier, (CustomDataset(*TRAIN), VAL), passes, **OPTIONS)
    assert not cache_directory.exists()
    for _ in range(2):
        slimc.compile(classifier, slimc.Plan(data=DATA, passes=passes, progress=False, **OPTIONS), fresh=True)
    assert len(optimizer_steps) == 6


def compile_with_full_disk(model, output_directory, expected):
    """Simulate a disk that is full for most of the training, and again during `save`."""
    size_limits = iter([None] * 4 + [1000] * 20 + [None])
    register_optimizer_step_post_hook(lambda *_: limit_file_size(next(size_limits)))
    result = compile_model(model, DATA, FIXED_PASSES, **OPTIONS)
    assert result.int8_onnx == expected
    limit_file_size(20_000)
    with pytest.raises(slimc.InputError, match="Cannot write to"):
        result.save(output_directory)


def test_compile_on_full_disk_fails_only_in_save(
    classifier, uninterrupted, cache_directory, tmp_path, monkeypatch, optimizer_steps
):
    monkeypatch.setenv("SLIMC_CHECKPOINT_SECONDS", "0")
    before = hash_files(uninterrupted.save(tmp_path / "out"))
    assert (
        wait_for_exit_code(start_process(compile_with_full_disk, classifier, tmp_path / "out", uninterrupted.int8_onnx))
        == 0
    )
    assert hash_files(tmp_path / "out") == before
    assert {path.suffix for path in cache_directory.iterdir()} == {".safetensors"}
    assert compile_model(classifier, DATA, FIXED_PASSES, **OPTIONS).int8_onnx == uninterrupted.int8_onnx
    assert len(optimizer_steps) == 20 - 4


def compile_and_save(model, output_directory):
    compile_model(model, DATA, FIXED_PASSES, **OPTIONS).save(output_directory)


def test_concurrent_compiles_sharing_output_and_cache_both_succeed(
    classifier, uninterrupted, cache_directory, tmp_path, monkeypatch
):
    monkeypatch.setenv("SLIMC_CHECKPOINT_SECONDS", "0")
    runs = [start_process(compile_and_save, classifier, tmp_path / "out") for _ in range(2)]
    assert list(map(wait_for_exit_code, runs)) == [0, 0]
    recorded = hash_files(tmp_path / "out")
    del recorded["report.json"]
    assert recorded == read_report(tmp_path / "out")["files"]
    assert (tmp_path / "out/model.int8.onnx").read_bytes() == uninterrupted.int8_onnx


def test_short_training_of_large_model_is_recomputed_not_stored(cache_directory):
    model = nn.Sequential(create_conv_block(3, 8), create_head(8, 2048), nn.ReLU(), nn.Linear(2048, 2048)).eval()
    passes = [{"name": "distill", "steps": 2, "always_keep": True}, CALIBRATE]
    first, second = (compile_model(model, (TRAIN[0], VAL[0]), passes, **OPTIONS) for _ in range(2))
    assert max(path.stat().st_size for path in cache_directory.iterdir()) < first.student.parameter_count
    assert second.int8_onnx == first.int8_onnx


def test_segmenter_with_new_step_count_reuses_teacher_cache(cache_directory):
    model = nn.Sequential(create_conv_block(3, 16), create_conv_block(16, 16), nn.Conv2d(16, 3, 1)).eval()
    data = [(images, model(images).argmax(1)) for images in (TRAIN[0], VAL[0])]
    short, long = ([HALVE, Distill(steps=steps, always_keep=True), CALIBRATE] for steps in (8, 9))
    compile_model(model, tuple(data), short, **OPTIONS)
    (shard,) = cache_directory.glob("*-0.*")
    recorded = shard.stat().st_ino
    warm = compile_model(model, tuple(data), long, **OPTIONS)
    assert shard.stat().st_ino == recorded
    cold = slimc.compile(model, slimc.Plan(data=tuple(data), passes=long, progress=False, **OPTIONS), fresh=True)
    assert warm.int8_onnx == cold.int8_onnx


def test_training_seconds_after_replay_equal_recorded_value(classifier, cache_directory):
    graph, context = run_passes(classifier)
    trainer, totals, weights = context.trainer, [], []
    for run_key in ("first", "first", "other-budgets"):
        trainer.training_seconds = 0.0
        with Journal(context.progress, Cache.from_environment(), "inputs", run_key) as trainer.journal:
            weights.append(Distill(steps=3, frozen=0.5).train(graph, context).graph.module.state_dict())
        totals.append(trainer.training_seconds)
    assert totals[0] == totals[1] != totals[2] == 0  # the last run reuses the weights, and spends no time on them
    torch.testing.assert_close(weights[0], weights[2], atol=0, rtol=0)


def test_teacher_cache_with_different_batching_gives_same_feature_maps(classifier):
    feature_maps = []
    for batches in ([range(20)], [[7], [3, 19], range(20)]):
        graph, context = run_passes(classifier)
        teacher = context.trainer.teacher
        teacher = type(teacher)(
            teacher.graph, teacher.samples, context.trainer.task, DeviceConfig(torch.device("cpu"), False)
        )
        feature_maps.append([teacher.compute_targets(list(batch), None, graph).last_map for batch in batches][-1])
    assert torch.equal(*feature_maps)


@pytest.mark.parametrize("optimizer", ["adam", "soap"])
def test_distill_in_float16_with_loss_scaling_recovers_accuracy(classifier, optimizer):
    graph, context = run_passes(classifier, {"name": "prune-channels", "ratio": 0.75, "refit": False})
    context.trainer.device_config = DeviceConfig(torch.device("cpu"), bfloat16=False, float16=True)
    trained = Distill(steps=30, rate=0.02, optimizer=optimizer).train(graph, context)
    assert trained.losses[-1] < trained.losses[0] / 2
    assert context.score(trained.graph).drop < context.score(graph).drop
