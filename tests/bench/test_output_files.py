"""Commands replace only the files that slimc wrote."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.helpers.qdq_models import build_conv_stack

BENCH = ("bench", "model.onnx", "--max-seconds", 0)
REPORT_OPTIONS = ("--json", "--junit", "--markdown")
WORKFLOW = Path(__file__).parents[2] / "examples" / "github-actions.yml"


@pytest.fixture(autouse=True)
def model(tmp_path):
    (tmp_path / "model.onnx").write_bytes(build_conv_stack("first"))


@pytest.mark.parametrize("command", [*((*BENCH, option) for option in REPORT_OPTIONS), ("calibrate", "-o")])
@pytest.mark.parametrize(
    "content",
    [None, b'{"format": 1}', b'<testsuites><testsuite name="pytest"/></testsuites>', b"# Notes\n", b"format = 1\n"],
)
def test_command_with_foreign_output_file_exits_2_before_measuring(command, content, run_cli):
    path = Path("model.onnx" if content is None else "mine")
    path.write_bytes(content := content or path.read_bytes())
    status, text = run_cli(*command, path)
    assert (status, "would be replaced" in text, "Measuring" in text, path.read_bytes()) == (2, True, False, content)


@pytest.mark.parametrize("option", REPORT_OPTIONS)
def test_bench_replaces_empty_file_and_own_report_until_extended(option, run_cli):
    Path("report").touch()
    Path("link").symlink_to("report")
    for _ in range(2):
        assert run_cli(*BENCH, "--against", "model.onnx", "--latency-ms", 1e-5, option, "link")[0] in (0, 1)
    assert Path("link").is_symlink()
    Path("report").write_text(content := Path("report").read_text() + "Reviewed.\n")
    assert (run_cli(*BENCH, option, "report")[0], Path("report").read_text()) == (2, content)


def test_bench_with_unusable_output_paths_exits_2(run_cli):
    os.mkfifo("pipe")
    assert (run_cli(*BENCH, "--json", "pipe")[0], Path("pipe").is_fifo()) == (2, True)
    assert "same path" in run_cli(*BENCH, "--json", "out", "--junit", "./out")[1]
    assert "not a writable directory" in run_cli(*BENCH, "--json", "model.onnx/out")[1]


def test_save_baseline_keeps_foreign_files(run_cli):
    assert run_cli(*BENCH, "--save-baseline", "base")[0] == 0
    (copy,) = Path("base").glob("*.onnx")
    copy.write_text("mine")
    assert run_cli(*BENCH, "--save-baseline", "base")[0] == 2
    for name in ("second", "third"):
        Path("model.onnx").write_bytes(build_conv_stack(name))
        assert run_cli(*BENCH, "--save-baseline", "base")[0] == 0
    assert (copy.read_text(), len(list(Path("base").glob("*.onnx")))) == ("mine", 2)

    Path("base/baseline.json").write_text('{"accuracy": 0.9}')
    assert run_cli(*BENCH, "--save-baseline", "base")[0] == 2
    assert Path("base/baseline.json").read_text() == '{"accuracy": 0.9}'


@pytest.mark.parametrize("base_has_model", [False, True])
def test_example_workflow_passes_and_compares_only_with_existing_base(base_has_model, tmp_path):
    if base_has_model:
        (tmp_path / "base").mkdir()
        (tmp_path / "base/model.onnx").write_bytes(build_conv_stack(*"abcdefgh"))
    steps = yaml.safe_load(WORKFLOW.read_text())["jobs"]["latency"]["steps"]
    scripts = [step["run"] for step in steps if "latency.md" in step.get("run", "")]
    environment = {
        "MODEL": "model.onnx",
        "RUNNER_TEMP": ".",
        "GITHUB_STEP_SUMMARY": "summary",
        "PYTHON": sys.executable,
    }
    script = "\n".join(['slimc() { "$PYTHON" -m slimc "$@" --max-seconds 0; }', *scripts])
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=os.environ | environment, check=True)
    summary = (tmp_path / "summary").read_text()
    assert ("0 of 1 failed" in summary, "against base" in summary) == (True, base_has_model)
