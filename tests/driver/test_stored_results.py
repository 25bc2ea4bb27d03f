"""Backward compatibility with format 1. The files in format1/ must never be regenerated."""

import shutil
from pathlib import Path

import pytest

import slimc
from slimc.passes.plan_file import read_plan
from slimc.report.html_report import render_html
from slimc.report.summary import format_summary
from tests.helpers.classifiers import TRAIN, VAL
from tests.helpers.compile import assert_close_to_range, compile_model, hash_files, read_report, run_onnx_model

STORED_DIRECTORY = Path(__file__).with_name("format1")


def test_load_format1_student_matches_onnx_outputs():
    student = slimc.load(STORED_DIRECTORY)
    assert_close_to_range(
        student(VAL[0]), run_onnx_model((STORED_DIRECTORY / "model.onnx").read_bytes(), VAL[0])["output"], 1e-4
    )
    assert sum(p.numel() for p in student.parameters()) == read_report(STORED_DIRECTORY)["parameters"]["compiled"]


def test_report_in_format1_renders_summary_and_html():
    report = read_report(STORED_DIRECTORY)
    assert "13.4x fewer" in format_summary(report)
    assert "13.4x fewer" in render_html(report)


@pytest.mark.parametrize(("name", "parameters"), [("plan.toml", 1476), ("search.toml", 548)])
def test_plan_in_format1_replays_and_replaces_stored_result(classifier, tmp_path, name, parameters):
    passes = [
        step | {"steps": min(step["steps"], 30)} if "steps" in step else step
        for step in read_plan(STORED_DIRECTORY / name).passes
    ]
    result = compile_model(classifier, (TRAIN, VAL), passes)
    report = result.report
    assert [step["name"] for step in report["plan"]] == [step["name"] for step in passes]
    assert (report["parameters"]["compiled"], report["resolution"]["inside"]) == (parameters, [12, 12])
    assert report["accuracy"]["compiled"] > 90
    assert set(read_report(STORED_DIRECTORY)) - {"files"} <= set(report)
    output_directory = result.save(shutil.copytree(STORED_DIRECTORY, tmp_path / "out"))
    assert hash_files(output_directory)["student.safetensors"] != hash_files(STORED_DIRECTORY)["student.safetensors"]
