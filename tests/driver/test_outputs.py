"""The report and the files in the output directory."""

import hashlib
import json
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from typing import ClassVar

import onnx
import pytest
import torch

import slimc
from slimc.passes import Pass
from tests.helpers.classifiers import CLASS_COLORS, TRAIN, VAL
from tests.helpers.compile import (
    CALIBRATE,
    FIXED_STEP_PASSES,
    assert_close_to_range,
    compile_model,
    hash_files,
    read_report,
    run_onnx_model,
)
from tests.helpers.processes import limit_file_size

EXPECTED_FILES = {
    *("model.int8.onnx", "model.onnx", "model.pt2", "student.json", "student.safetensors"),
    *("report.json", "report.html", "plan.toml", "training.jsonl", "pareto/model-01.int8.onnx"),
}


@pytest.fixture(scope="module")
def result(classifier):
    return compile_model(classifier, (TRAIN, VAL), FIXED_STEP_PASSES, class_names=list(CLASS_COLORS), max_drop=10)


@pytest.fixture(scope="module")
def output_directory(result, tmp_path_factory):
    return result.save(tmp_path_factory.mktemp("result") / "new" / "out")


def test_report_lists_output_file_hashes(result, output_directory):
    written, report = hash_files(output_directory), read_report(output_directory)
    assert set(written) == EXPECTED_FILES
    del written["report.json"]
    assert report.pop("files") == written
    assert report == result.report


def test_report_matches_exported_model(result, output_directory, classifier):
    report, (images, labels) = result.report, VAL
    correct = run_onnx_model(output_directory / "model.int8.onnx", images)["output"].argmax(1) == labels
    assert (report["format"], report["status"], result.passed) == (1, "met", True)
    assert report["accuracy"]["compiled"] == pytest.approx(100 * correct.double().mean().item())
    assert report["accuracy"]["original"] == 100
    assert report["parameters"] == {
        "original": sum(p.numel() for p in classifier.parameters()),
        "compiled": sum(p.numel() for p in result.model.parameters()),
    }
    assert report["size"]["bytes"] == (output_directory / "model.int8.onnx").stat().st_size
    assert [(group["layer"], group["channels"]) for group in report["locked_groups"]] == [("head.2", 4)]
    assert all(entry["reason"] for entry in report["locked_groups"] + report["float_ops"])
    assert sum(report["batch_norm_scales"]["original"]) == 2 * sum(report["batch_norm_scales"]["compiled"]) == 96


def test_drop_interval_without_changed_predictions_has_positive_width(result):
    low, high = result.report["accuracy"]["drop_interval"]
    assert high - low > 2 * 100 / len(VAL[0])


def test_report_records_measurement_conditions(result):
    latency = result.report["latency"]
    assert (latency["source"], latency["batch_size"], latency["machine"]["threads"]) == ("measured", 1, 1)
    assert 0 < latency["ms"] == latency["median_ms"] <= latency["p99_ms"]
    assert f"{latency['machine']['cpu']}, 1 thread(s), batch 1" in result.summary()
    assert f"{latency['runs']} runs" in result.summary()


@pytest.mark.parametrize(("name", "tolerance"), [("model.onnx", 1e-4), ("model.int8.onnx", 0.1)])
def test_onnx_models_preserve_interface_and_outputs(result, output_directory, name, tolerance):
    model = onnx.load(output_directory / name)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert ([x.name for x in model.graph.input], [x.name for x in model.graph.output]) == (["image"], ["output"])
    assert {entry.key: json.loads(entry.value) for entry in model.metadata_props}["class_names"] == list(CLASS_COLORS)
    assert_close_to_range(run_onnx_model(output_directory / name, VAL[0])["output"], result.model(VAL[0]), tolerance)


@pytest.mark.parametrize("batch", [1, 5])
def test_exported_program_matches_student(result, output_directory, batch):
    program = torch.export.load(output_directory / "model.pt2").module()
    assert_close_to_range(program(VAL[0][:batch]), result.model(VAL[0][:batch]), 1e-5)


def test_load_without_user_classes_returns_trainable_student(result, output_directory, tmp_path):
    torch.save(VAL, tmp_path / "data.pt")
    script = """
import sys, torch, slimc
model, (images, labels) = slimc.load(sys.argv[1]), torch.load("data.pt")
outputs, losses = model(images).detach(), []
optimizer = torch.optim.Adam(model.train().parameters(), 1e-2)
for _ in range(20):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(images), (labels + 1) % 4)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
torch.save((outputs, losses, all(p.grad is not None for p in model.parameters())), "found.pt")
"""
    subprocess.run([sys.executable, "-c", script, output_directory], cwd=tmp_path, check=True)
    outputs, losses, all_trained = torch.load(tmp_path / "found.pt")
    assert_close_to_range(outputs, result.model(VAL[0]), 1e-5)
    assert losses[-1] < losses[0] / 2
    assert all_trained


def test_training_log_has_one_line_per_epoch(output_directory):
    lines = [json.loads(line) for line in (output_directory / "training.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines if line["stage"] == "distill"] == [3, 6, 9, 12, 15, 18, 20]
    assert lines[-1]["stage"] == "qat"
    assert all(loss >= 0 for line in lines for loss in line["losses"].values())


def test_plan_replay_with_expired_time_limit_produces_identical_model(result, output_directory, classifier):
    assert tomllib.loads((output_directory / "plan.toml").read_text())["passes"] == result.report["plan"]
    replay = compile_model(
        classifier,
        (TRAIN, VAL),
        output_directory / "plan.toml",
        class_names=list(CLASS_COLORS),
        max_drop=10,
        time=0.001,
    )
    assert hashlib.sha256(replay.int8_onnx).hexdigest() == hash_files(output_directory)["model.int8.onnx"]
    assert "over the 0.001 s limit" in replay.summary()


def test_save_replaces_previous_result_and_preserves_other_files(result, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    result.save(result.save(tmp_path))
    assert set(hash_files(tmp_path)) == EXPECTED_FILES | {"notes.txt"}


@pytest.mark.parametrize(
    ("name", "content"),
    [("model.onnx", "mine"), ("report.html", ""), ("report.json", "[]"), ("report.json", '{"files": {"a": "b"}}')],
)
def test_save_over_unknown_file_raises_input_error(result, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(slimc.InputError, match=f"{name} was not written by slimc"):
        result.save(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: content}


def test_save_over_edited_plan_or_dangling_symlink_raises_input_error(result, tmp_path):
    plan = result.save(tmp_path) / "plan.toml"
    plan.write_text(plan.read_text() + "# mine")
    with pytest.raises(slimc.InputError, match="has been edited"):
        result.save(tmp_path)
    plan.unlink()
    plan.symlink_to("elsewhere")
    with pytest.raises(slimc.InputError, match="not written by slimc"):
        result.save(tmp_path)


def test_recompiled_result_cannot_overwrite_its_input(result, output_directory):
    recompiled = compile_model(output_directory / "model.pt2", (TRAIN, VAL))
    assert recompiled.report["parameters"]["original"] == result.report["parameters"]["compiled"]
    with pytest.raises(slimc.InputError, match="is an input of this run"):
        recompiled.save(output_directory)


def test_load_of_corrupt_result_raises_input_error(result, tmp_path):
    (result.save(tmp_path) / "student.safetensors").write_bytes(b"cut")
    with pytest.raises(slimc.InputError, match="does not contain a complete slimc result"):
        slimc.load(tmp_path)


@pytest.mark.parametrize("has_report", [True, False])
def test_load_of_damaged_weights_raises_input_error(result, tmp_path, has_report):
    weights = result.save(tmp_path) / "student.safetensors"
    weights.write_bytes(weights.read_bytes()[:-400] + bytes(400))
    if not has_report:
        (tmp_path / "report.json").unlink()
    with pytest.raises(slimc.InputError, match=r"student\.safetensors is damaged"):
        slimc.load(tmp_path)


@dataclass(frozen=True)
class FillDisk(Pass):
    name: ClassVar[str] = "fill-disk"
    refuses: ClassVar[dict] = {}

    def run(self, graph, context):
        limit_file_size(1)
        return graph


def test_export_without_temporary_space_names_cause_and_keeps_result(classifier, tmp_path):
    try:
        result = compile_model(classifier, (TRAIN, VAL), [CALIBRATE, FillDisk()])
    finally:
        limit_file_size(None)
    result.save(tmp_path)
    report = read_report(tmp_path)
    assert (report["accuracy"]["compiled"], report["latency"]["layers"]) == (100, [])
    assert any("no layer times" in note and "TMPDIR" in note for note in report["notes"])
