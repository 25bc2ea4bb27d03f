"""The command line: options, messages and exit statuses."""

import json
import logging
import shutil
import subprocess
import sys
import tomllib

import onnx
import pytest
import torch
from torch import nn

from slimc.passes import PASSES, Pass
from slimc.passes.plan_file import as_toml, list_plan_names
from tests.helpers.classifiers import create_conv, generate_frames, normalize_frames
from tests.helpers.compile import CALIBRATE, assert_close_to_range, hash_files, read_report, run_command, run_onnx_model


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def calibrate_only_options(tmp_path_factory):
    plan = tmp_path_factory.mktemp("plans") / "quick.toml"
    plan.write_text(as_toml([CALIBRATE], "int8 alone"))
    return "--plan", plan, "--time", "5s"


@pytest.fixture(scope="module")
def compile_arguments(weights, project):
    return "compile", *weights, "--data", project / "images"


@pytest.fixture(scope="module")
def generous_budget_run(compile_arguments, project, tmp_path_factory):
    """The default plan with a budget that any machine meets."""
    before, directory = hash_files(project), tmp_path_factory.mktemp("generous_budget_run")
    command_result = run_command(
        *compile_arguments, "--latency-ms", 1000, "--percentile", 99, "--strict", "--time", "2s", "-o", directory
    )
    return command_result, directory, before


def test_compile_within_budget_skips_pruning_and_reports_reason(generous_budget_run):
    command_result, directory, _ = generous_budget_run
    report = read_report(directory)
    assert (command_result.status, report["status"], report["channels_removed"]) == (0, "met", 0)
    assert report["parameters"]["compiled"] == report["parameters"]["original"]
    assert "within the 1000 ms budget" in command_result.out
    assert "Input shape 1,3,16,16 (from the images)" in command_result.err
    assert command_result.err.count("] Started: calibrate\n") == 1
    assert "\x1b" not in command_result.out + command_result.err


def test_compile_with_percentile_compares_it_to_budget(generous_budget_run):
    latency = read_report(generous_budget_run[1])["latency"]
    assert (latency["percentile"], latency["ms"]) == (99, latency["p99_ms"])
    assert "Latency (p99, measured)" in generous_budget_run[0].out


def test_compile_leaves_input_files_unchanged(generous_budget_run, project):
    assert hash_files(project) == generous_budget_run[2]


def test_compile_failure_preserves_previous_result(generous_budget_run, compile_arguments, tmp_path):
    before = hash_files(shutil.copytree(generous_budget_run[1], tmp_path / "out"))
    assert run_command(*compile_arguments, "--input-shape", "1,5,16,16", "-o", "out").status == 2
    assert hash_files(tmp_path / "out") == before


def test_compile_with_unknown_output_file_fails_early(compile_arguments, tmp_path):
    (tmp_path / "model.onnx").write_text("mine")
    command_result = run_command(*compile_arguments, "-o", ".")
    assert (command_result.status, len(command_result.err.splitlines())) == (2, 1)
    assert (tmp_path / "model.onnx").read_text() == "mine"


def test_compile_with_unreachable_budget_exits_1_and_writes_best_result(project, tmp_path):
    upsample = nn.Upsample(size=512, mode="bicubic")
    torch.save(nn.Sequential(create_conv(3, 16), nn.ReLU(), create_conv(16, 1), upsample), "model.pt")
    images = project / "images" / "val" / "red"
    command_result = run_command("compile", "model.pt", "--data", images, "--latency-ms", 0.0001, "--time", "2s")
    report = read_report(tmp_path / "slimc-out")
    assert (command_result.status, report["status"]) == (1, "missed")
    assert "The best latency reached is" in command_result.out
    assert "What dominates:" in command_result.out and "the slowest layer is 3.resize" in command_result.out
    assert run_onnx_model("slimc-out/model.int8.onnx", torch.zeros(1, 3, 16, 16))["output"].shape == (1, 1, 512, 512)


@pytest.mark.parametrize("fraction", [0.3, 0.7])
def test_compile_with_prune_removes_requested_fraction(compile_arguments, fraction):
    command_result = run_command(*compile_arguments, "--prune", fraction, "--max-drop", 100, "--time", "1s", "--json")
    widths = (report := json.loads(command_result.out))["widths"]
    removed = 1 - sum(group["compiled"] for group in widths) / sum(group["original"] for group in widths)
    assert command_result.status == 0
    assert report["channels_removed"] == pytest.approx(removed) == pytest.approx(fraction, abs=0.03)


@pytest.mark.parametrize(("flags", "status"), [((), 0), (("--strict",), 1)])
def test_compile_with_estimated_latency_is_unverified(
    compile_arguments, calibrate_only_options, tmp_path, flags, status
):
    command_result = run_command(*compile_arguments, *calibrate_only_options, "--target", "raspberry-pi-3", *flags)
    report = read_report(tmp_path / "slimc-out")
    assert (command_result.status, report["status"], report["latency"]["source"]) == (status, "unverified", "estimated")
    assert "Latency is unverified" in command_result.out


def test_compile_without_data_skips_pruning_and_omits_accuracy(weights, tmp_path):
    command_result = run_command("compile", *weights, "--input-shape", "1x3x16x16", "--time", "2s")
    report = read_report(tmp_path / "slimc-out")
    assert (command_result.status, report["status"], report["channels_removed"]) == (0, "unverified", 0)
    assert [report["accuracy"][key] for key in ("original", "compiled", "agreement")] == [None] * 3
    assert "Accuracy is unverified" in command_result.out


def test_compile_with_uint8_input_accepts_frames(compile_arguments, calibrate_only_options, classifier):
    assert run_command(*compile_arguments, *calibrate_only_options, "--uint8-input", "-o", "out").status == 0
    pixels, _ = generate_frames(8, seed=5)
    for name, fraction in (("out/model.onnx", 1e-4), ("out/model.int8.onnx", 0.1)):
        assert_close_to_range(run_onnx_model(name, pixels)["output"], classifier(normalize_frames(pixels)), fraction)
        metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(name).metadata_props}
        assert metadata["preprocessing"]["inside_file"] is True


def test_compile_with_json_redirects_model_output_to_stderr(project, calibrate_only_options, tmp_path):
    (tmp_path / "chatty.py").write_text(
        "from tests.helpers.classifiers import Classifier\n"
        "def build():\n    print('building')\n    return Classifier()\n"
    )
    model = project / "weights.pt", "--arch", "chatty.py:build"
    command_result = run_command("compile", *model, "--data", project / "images", *calibrate_only_options, "--json")
    assert json.loads(command_result.out)["status"] == "met"
    assert "building" in command_result.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--input-shape", "1,5,16,16"), "does not run on input shape 1,5,16,16"),
        (("--input-shape", "1,3,99999,99999"), "is not usable"),
        (("--data", "nowhere"), "nowhere"),
        (("--plan", "quantise"), "Did you mean 'quantize'?"),
        (("--plan", "missing.toml"), "Cannot read the plan missing.toml"),
        (("--plan", "quantize", "--prune", 0.5), "--prune has no effect"),
        (("--target", "arm65"), "arm64"),
        (("--prune", 50), "such as 0.5"),
        (("--latency-ms", "nan"), "a positive number"),
        (("--time", "soon"), "such as 90s"),
        (("--device", "abacus"), "--device cpu"),
        (("--classes", "blue,green,grey,red,pink"), "lists 5 names, but the model has 4"),
        (("--classes", "red,blue,green,grey"), "about what guessing among 4 classes gives"),
        (("--mean", 0, "--std", 1000), "Use --mean 0.485,0.456,0.406"),
    ],
)
def test_compile_with_invalid_input_exits_2_without_output(compile_arguments, tmp_path, options, message):
    command_result = run_command(*compile_arguments, *options)
    (error_line,) = (line for line in command_result.err.splitlines() if "] Loading" not in line)
    assert (command_result.status, command_result.out) == (2, "")
    assert message in error_line
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["compile", "inspect"])
def test_command_with_missing_model_exits_2(name):
    command_result = run_command(name, "missing.pt")
    assert (command_result.status, len(command_result.err.splitlines())) == (2, 1)
    assert "missing.pt" in command_result.err


def test_internal_error_exits_3_with_traceback(compile_arguments, tmp_path):
    (tmp_path / "plan.toml").write_text(as_toml([{"name": "faulty"}, CALIBRATE], ""))
    type("Faulty", (Pass,), {"name": "faulty", "run": lambda *_: 1 / 0})
    try:
        command_result = run_command(*compile_arguments, "--plan", "plan.toml")
    finally:
        del PASSES["faulty"]
    assert command_result.status == 3
    assert "ZeroDivisionError" in command_result.err
    assert not (tmp_path / "slimc-out").exists()


def test_inspect_prints_graph_groups_and_latency(weights, classifier, tmp_path):
    command_result = run_command("inspect", *weights, "--input-shape", "1,3,16,16")
    parameters = sum(p.numel() for p in classifier.parameters())
    assert command_result.status == 0
    for text in ("conv[stem.0]", "= stem.0: 32 channels\n", "4 channels, locked at", f"{parameters:,} parameters"):
        assert text in command_result.out
    assert "QLinearConv" in command_result.out
    assert list(tmp_path.iterdir()) == []


def test_plans_lists_every_plan_and_pass_with_its_options():
    command_result = run_command("plans")
    assert {*list_plan_names(), *PASSES} <= {line.split()[0] for line in command_result.out.splitlines() if line}
    assert "equalize='auto'" in command_result.out


@pytest.mark.parametrize("name", list_plan_names())
def test_plans_output_round_trips_as_plan_file(name, tmp_path):
    printed = run_command("plans", name).out
    (tmp_path / "mine.toml").write_text(printed)
    assert "calibrate" in [entry["name"] for entry in tomllib.loads(printed)["passes"]]
    assert run_command("plans", "mine.toml") == (0, printed, "")


@pytest.mark.parametrize("name", ["--help", "bench"])
def test_help_and_bench_do_not_import_torch(generous_budget_run, name):
    arguments = [name, generous_budget_run[1] / "model.int8.onnx"] if name == "bench" else [name]
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "slimc", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0
    assert "click" in imported
    assert "torch" not in imported


@pytest.mark.parametrize(("before", "after", "count"), [(0, 0, 0), (1, 0, 1), (0, 1, 1), (1, 1, 1)])
def test_verbose_logs_debug_messages_once(compile_arguments, before, after, count):
    stderr = run_command(*["--verbose"] * before, *compile_arguments, "--data", "missing", *["--verbose"] * after).err
    assert stderr.count("DEBUG slimc.driver.compile: Target") == count
    assert not logging.getLogger("slimc").handlers
