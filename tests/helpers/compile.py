"""Helpers that run slimc's API, its command line and the ONNX files that it writes."""

import hashlib
import io
import json
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import pytest
import torch

import slimc  # isort: skip  (before onnxruntime, whose telemetry it turns off)

import onnxruntime

from slimc.cli import main

CALIBRATE = {"name": "calibrate", "forms": {}}
HALVE = {"name": "prune-channels", "ratio": 0.5}
FIXED_STEP_PASSES = [HALVE, {"name": "distill", "steps": 20}, CALIBRATE, {"name": "qat", "steps": 5}]


def compile_model(model, data, passes=(CALIBRATE,), **options):
    return slimc.compile(model, slimc.Plan(data=data, passes=passes, **{"time": "10s", "progress": False} | options))


def run_onnx_model(content, *inputs, options=None):
    """Run the ONNX model `content` one sample at a time, and return its outputs by name."""
    session = onnxruntime.InferenceSession(content, options)
    rows = [
        session.run(None, {i.name: x[None].numpy() for i, x in zip(session.get_inputs(), row, strict=True)})
        for row in zip(*inputs, strict=True)
    ]
    return {
        o.name: torch.cat([torch.from_numpy(row[index]) for row in rows])
        for index, o in enumerate(session.get_outputs())
    }


def assert_close_to_range(actual, expected, tolerance):
    """Assert closeness to within `tolerance` times the largest absolute value in `expected`."""
    torch.testing.assert_close(actual, expected.detach(), rtol=0, atol=tolerance * float(expected.detach().abs().max()))


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


def run_command(*arguments):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:  # noqa: SIM117
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
    return CommandResult(exit.value.code, out.getvalue(), err.getvalue())


def read_report(directory):
    return json.loads((directory / "report.json").read_text())


def hash_files(directory):
    files = filter(lambda path: path.is_file(), directory.rglob("*"))
    return {str(path.relative_to(directory)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
