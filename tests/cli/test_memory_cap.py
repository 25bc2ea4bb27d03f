"""Input that would exhaust memory is rejected by a process with a low RLIMIT_AS."""

import resource
import shutil
import struct
import sys
import zlib
from pathlib import Path

import pytest
import safetensors.torch
import torch
from PIL import Image

from tests.helpers.compile import read_report, run_command
from tests.helpers.processes import start_process, wait_for_exit_code

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
MEMORY_HEADROOM_BYTES = 2**30
ARCH = "--arch", "tests.helpers.classifiers:Classifier"


def compile_with_memory_limit(arguments, expected_status, message):
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + MEMORY_HEADROOM_BYTES,) * 2)
    outcome = run_command("compile", *arguments)
    assert outcome.status == expected_status and message in outcome.err, outcome


@pytest.mark.parametrize(
    ("shape", "message"), [("1,3,100000,100000", "is not usable"), ("1,3,4096,4096", "does not run on input shape")]
)
def test_compile_with_oversized_input_shape_exits_2(weights, tmp_path, shape, message):
    assert (
        wait_for_exit_code(
            start_process(compile_with_memory_limit, (*weights, "--input-shape", shape, "-o", tmp_path), 2, message)
        )
        == 0
    )


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_compile_with_truncated_model_exits_2(classifier, tmp_path, save):
    save(classifier.state_dict(), path := tmp_path / "model")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert (
        wait_for_exit_code(
            start_process(compile_with_memory_limit, (path, *ARCH, "-o", tmp_path / "out"), 2, str(path))
        )
        == 0
    )


def write_png_with_declared_size(side, path):
    Image.new("RGB", (1, 1)).save(path)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


def test_compile_with_oversized_images_skips_them(weights, project, tmp_path):
    images = shutil.copytree(project / "images", tmp_path / "images")
    write_png_with_declared_size(12_000, images / "train/red/0.png")
    write_png_with_declared_size(100_000, images / "train/red/1.png")
    arguments = *weights, "--data", images, "--plan", "quantize", "--time", "1s", "-o", tmp_path / "out"
    assert (
        wait_for_exit_code(
            start_process(compile_with_memory_limit, (*arguments, "--max-drop", 100), 0, "Skipped 2 unusable image(s)")
        )
        == 0
    )
    assert read_report(tmp_path / "out")["data"] == {"kind": "labelled", "train": 96, "val": 240}
