"""The limits are far enough from the true latencies that no verdict depends on the machine's speed or load."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from slimc.bench.intervals import MIN_ROUNDS, compute_interval
from tests.helpers.qdq_models import build_conv_stack

MARKUP_NAME = "<b>a|b</b>\x1b"


@pytest.fixture(autouse=True)
def models(tmp_path):
    (tmp_path / "fast.onnx").write_bytes(build_conv_stack("first"))
    (tmp_path / "slow.onnx").write_bytes(build_conv_stack("first", MARKUP_NAME, *"abcdef"))


def read_case(path="out.json"):
    return json.loads(Path(path).read_text())["cases"][0]


def test_bench_regression_fails_and_lists_new_layers_in_every_format(run_cli):
    reports = ("--json", "out.json", "--junit", "out/junit.xml", "--markdown", "out.md")
    status, text = run_cli("bench", "slow.onnx", "--against", "fast.onnx", *reports)
    case = read_case()
    assert (status, case["verdict"]) == (1, "fail")
    assert case["checks"][0]["measured"]["low"] > case["checks"][0]["limit"] == 1.05
    assert {layer["name"] for layer in case["layers"] if layer["reference_ms"] == 0} == {MARKUP_NAME, *"abcdef"}
    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("1", "1")
    assert "<b>a|b</b>?" in suite.find("testcase/failure").text
    assert r"\<b\>a\|b\</b\>?" in Path("out.md").read_text()
    assert "\x1b" not in text


def test_suite_applies_shared_limits_and_resolves_relative_paths(run_cli, tmp_path):
    (tmp_path / "ci").mkdir()
    (tmp_path / "ci/suite.toml").write_text(
        "format = 1\nlatency_ms = 1e5\n"
        '[[case]]\nname = "faster"\nmodel = "../fast.onnx"\nagainst = "../slow.onnx"\nmax_regression = -20\n'
        '[[case]]\nmodel = "../fast.onnx"\nlatency_ms = 1e-5\n'
    )
    assert run_cli("bench", "ci/suite.toml", "--json", "out.json")[0] == 1
    faster, over = json.loads(Path("out.json").read_text())["cases"]
    assert (faster["verdict"], [check["limit"] for check in faster["checks"]]) == ("pass", [1e5, 0.8])
    assert (over["name"], over["verdict"]) == ("../fast.onnx", "fail")
    assert "first" in {layer["name"] for layer in over["layers"]}


@pytest.mark.parametrize(("flags", "status", "element"), [((), 0, "skipped"), (("--strict",), 1, "failure")])
def test_bench_timeout_is_inconclusive(flags, status, element, run_cli):
    options = ("--max-seconds", 0, "--json", "out.json", "--junit", "out.xml", *flags)
    assert run_cli("bench", "fast.onnx", "--against", "fast.onnx", *options)[0] == status
    assert read_case()["verdict"] == "inconclusive"
    assert ElementTree.parse("out.xml").find(f".//{element}") is not None


def test_baseline_from_other_machine_is_remeasured_or_rejected(run_cli):
    assert run_cli("bench", "fast.onnx", "--save-baseline", "base")[0] == 0
    index, (copy,) = Path("base/baseline.json"), Path("base").glob("*.onnx")
    original = index.read_text()
    foreign = json.loads(original)
    foreign["machine"]["cpu"] = "another"
    index.write_text(json.dumps(foreign))
    status, text = run_cli("bench", "slow.onnx", "--baseline", "base", "--save-baseline", "base")
    assert (status, "timed again" in text, json.loads(index.read_text())) == (1, True, foreign)

    copy.write_bytes(build_conv_stack("other"))
    assert "is not the model that the baseline recorded" in run_cli("bench", "slow.onnx", "--baseline", "base")[1]
    copy.unlink()
    status, text = run_cli("bench", "slow.onnx", "--baseline", "base")
    assert (status, "another machine" in text) == (2, True)

    index.write_text(original)
    status, text = run_cli("bench", "slow.onnx", "--baseline", "base")
    assert (status, "stored timings" in text) == (1, True)


def test_bench_with_external_weights_measures_on_board(run_cli, sshd):
    onnx.save(onnx.load("fast.onnx"), "split.onnx", save_as_external_data=True, location="weights.bin")
    assert run_cli("bench", "split.onnx", "--board", sshd.get_url(), "--latency-ms", 1e5, "--json", "out.json")[0] == 0
    assert (read_case()["verdict"], sshd.login_count) == ("pass", 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.onnx", "no model file"),
        ("text.onnx", "as an ONNX model"),
        ("empty.onnx", "holds no ONNX graph"),
        ("fast.onnx --max-regression 5", "needs something to compare with"),
        ("fast.onnx --latency-ms nan", "--latency-ms"),
        ("fast.onnx --percentile 100", "--percentile"),
        ("fast.onnx --against slow.onnx --baseline base", "not both"),
        ("fast.onnx --baseline base", "Cannot read the baseline"),
        ("fast.onnx --target raspberry-pi-3", "does not estimate"),
        ("twice.toml", "two cases called"),
    ],
)
def test_bench_invalid_input_exits_2(arguments, message, run_cli):
    Path("text.onnx").write_text("version https://git-lfs")
    Path("empty.onnx").touch()
    Path("twice.toml").write_text("format = 1\n" + '[[case]]\nmodel = "fast.onnx"\n' * 2)
    status, text = run_cli("bench", *arguments.split())
    assert status == 2
    assert message in text


def test_bench_does_not_import_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "slimc", "bench", "fast.onnx", "--max-seconds", "0"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "onnxruntime" in imported
    assert "torch" not in imported


@pytest.mark.parametrize(("true_ratio", "min_failures", "max_failures"), [(1.0, 0, 0), (1.05, 0, 10), (1.1, 300, 300)])
def test_interval_tested_every_round_bounds_error_rate(true_ratio, min_failures, max_failures):
    failures = 0
    for ratios in (true_ratio * np.random.default_rng(0).lognormal(0, 0.02, (300, 30))).tolist():
        verdicts = (compute_interval(ratios[:rounds]).compare_to_limit(1.05) for rounds in range(MIN_ROUNDS, 31))
        failures += next((verdict for verdict in verdicts if verdict != "inconclusive"), None) == "fail"
    assert min_failures <= failures <= max_failures


@pytest.mark.parametrize("kept_bytes", [0, 1000, None])
def test_bench_with_truncated_or_missing_external_data_exits_2(kept_bytes, run_cli):
    onnx.save(onnx.load("fast.onnx"), "split.onnx", save_as_external_data=True, location="weights.bin")
    content = Path("weights.bin").read_bytes()
    Path("weights.bin").unlink()
    if kept_bytes is not None:
        Path("weights.bin").write_bytes(content[:kept_bytes])
    status, text = run_cli("bench", "split.onnx")
    assert (status, "external data of split.onnx" in text) == (2, True)
