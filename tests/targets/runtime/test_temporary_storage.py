"""Timing, profiling and the fusion check when temporary files cannot be written."""

import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
import pytest

from slimc.targets.latency.providers import open_latency_provider
from slimc.targets.runtime.fusion import find_float_layers
from slimc.targets.runtime.sessions import TemporaryStorageError
from tests.helpers.processes import limit_file_size
from tests.helpers.qdq_models import HOST, build_classifier, build_conv_stack

CHECK_SCRIPT = """
import onnx, tempfile
from slimc.targets.latency.providers import open_latency_provider
from slimc.targets.runtime.fusion import find_float_layers
from tests.helpers.qdq_models import HOST, build_classifier
assert tempfile.gettempdir().endswith("full")
model = build_classifier()
assert find_float_layers(onnx.load_from_string(model), HOST) == []
assert "stem" in {layer.name for layer in open_latency_provider(HOST).profile_layers(model)}
"""


def test_profile_and_fusion_check_with_full_temporary_directory_succeed(tmp_path):
    (directory := tmp_path / "full").mkdir()
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=4k none "$0" && TMPDIR="$0" "$@"', directory]
    if sys.platform != "linux" or subprocess.run([*mount, "true"], check=False).returncode:
        pytest.skip("this system does not allow a private tmpfs")
    subprocess.run([*mount, sys.executable, "-c", CHECK_SCRIPT], cwd=Path(__file__).parents[3], check=True)


def test_profile_with_missing_temporary_directory_succeeds(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert "stem" in {layer.name for layer in open_latency_provider(HOST).profile_layers(build_classifier())}


def test_no_storage_anywhere_keeps_verdict_and_names_cause(run_cli, caplog):
    model = build_classifier()
    Path("model.onnx").write_bytes(build_conv_stack("first"))
    limit_file_size(500)
    try:
        with pytest.raises(TemporaryStorageError, match="Cannot write temporary files"):
            find_float_layers(onnx.load_from_string(model), HOST)
        status, text = run_cli("bench", "model.onnx", "--latency-ms", 1e-5)
    finally:
        limit_file_size(None)
    assert (status, "FAIL" in text, "TMPDIR" in caplog.text) == (1, True, True)
