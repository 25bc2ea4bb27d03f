"""A user program for torchrun. Each rank writes its observations to RANK.json in the output directory."""

import json
import os
import sys
from pathlib import Path

import torch

import slimc
from slimc.cache.fingerprint import compute_fingerprint
from slimc.passes import Loss
from tests.helpers.classifiers import TRAIN, VAL, Classifier
from tests.helpers.compile import CALIBRATE, compile_model, run_command

RANK = int(os.environ.get("RANK", 0))
OBSERVED = {"weights": [], "batches": []}


class RecordingLoss(Loss):
    name = "recording"

    def attach(self, student):
        self.student = student
        return ()

    def value(self, step):
        OBSERVED["batches"].append(compute_fingerprint(step.lesson.inputs))
        return 0 * step.outputs[0].sum()

    def finish(self):
        OBSERVED["weights"].append(compute_fingerprint(list(self.student.module.parameters())))


class FailingLoss(Loss):
    name = "failing"

    def value(self, step):
        if RANK == 0 and step.progress > 0.5:
            raise ZeroDivisionError
        return 0 * step.outputs[0].sum()


RECORDING_OPTIONS = {"losses": {"recording": 1}, "always_keep": True}
PASSES = [
    {"name": "prune-channels", "ratio": 0.75, "refit": False},
    {"name": "distill", "steps": 40, "rate": 0.02, "batch_size": 16, "optimizer": "soap"} | RECORDING_OPTIONS,
    "assistant",
    {"name": "distill", "epochs": 2} | RECORDING_OPTIONS,
    CALIBRATE,
    {"name": "qat", "steps": 3} | RECORDING_OPTIONS,
]
OPTIONS = {"time": "1h", "target": "raspberry-pi-3"}


def get_compile_error(*arguments):
    try:
        compile_model(*arguments, **OPTIONS)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def main(output_directory, weights):
    model = Classifier().eval()
    model.load_state_dict(torch.load(weights))
    model_arguments = (
        weights,
        "--arch",
        "tests.helpers.classifiers:Classifier",
        "--data",
        Path(weights).with_name("images"),
    )
    OBSERVED["input_error"] = run_command("compile", *model_arguments, "-o", weights)
    limit_arguments = "--prune", 0.5, "--max-drop", 100, "--time", "3s", "--target", OPTIONS["target"]
    OBSERVED["command"] = run_command(
        "compile", *model_arguments, *limit_arguments, "--json", "-o", output_directory / "command" / str(RANK)
    )
    OBSERVED["data_mismatch"] = get_compile_error(model, ((TRAIN[0][RANK:], TRAIN[1][RANK:]), VAL))
    OBSERVED["training_error"] = get_compile_error(
        model, (TRAIN, VAL), [{"name": "distill", "steps": 4, "losses": {"failing": 1}}, CALIBRATE]
    )
    result = slimc.compile(model, slimc.Plan(data=(TRAIN, VAL), passes=PASSES, **OPTIONS))
    result.save(output_directory / f"out{RANK}")
    OBSERVED.update(
        file=compute_fingerprint(result.int8_onnx, result.model.state_dict()), accuracy=result.report["accuracy"]
    )
    (output_directory / f"{RANK}.json").write_text(json.dumps(OBSERVED))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
