"""The output directory under SIGKILL, a full disk and concurrent writers."""

import hashlib
import json
import signal
import sys

import pytest

import slimc
from slimc.driver.output_directory import check_output_directory, write_output_directory
from tests.helpers.processes import kill_at_audit_event, limit_file_size, start_process, wait_for_exit_code


def build_output_files(tag):
    files = {name: f"{tag} {name}".encode() * 2000 for name in ("a.onnx", "z.toml")}
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return files | {"report.json": json.dumps({"slimc": "", "files": hashes}).encode()}


def read_visible_files(output_directory):
    return {path.name: path.read_bytes() for path in output_directory.iterdir() if not path.name.startswith(".")}


def write_until_killed(output_directory, event, count):
    kill_at_audit_event(count, event)
    write_output_directory(output_directory, build_output_files("new"), ())


@pytest.mark.parametrize(
    ("event", "count"), [*(("os.rename", n) for n in range(1, 6)), ("os.remove", 2), ("os.rmdir", 1)]
)
def test_write_after_sigkill_never_mixes_results_and_recovers(tmp_path, event, count):
    old, new = build_output_files("old"), build_output_files("new")
    write_output_directory(tmp_path, old, ())
    assert wait_for_exit_code(start_process(write_until_killed, tmp_path, event, count)) == -signal.SIGKILL
    remaining = read_visible_files(tmp_path)
    assert remaining.items() <= old.items() or remaining.items() <= new.items()
    assert "report.json" not in remaining or remaining in (old, new)
    check_output_directory(tmp_path, list(new), ())
    assert read_visible_files(tmp_path) == (old if (event, count) == ("os.rename", 1) else new)
    assert len(list(tmp_path.iterdir())) == len(new)


def test_recovery_with_new_user_file_preserves_it(tmp_path):
    wait_for_exit_code(start_process(write_until_killed, tmp_path, "os.rename", 2))
    (tmp_path / "z.toml").write_text("mine")
    with pytest.raises(slimc.InputError, match="not written by slimc"):
        check_output_directory(tmp_path, (), ())
    assert read_visible_files(tmp_path) == {"z.toml": b"mine"}


def write_to_full_disk(output_directory):
    limit_file_size(1000)
    with pytest.raises(slimc.InputError, match="Cannot write to"):
        write_output_directory(output_directory, build_output_files("new"), ())
    sys.exit(2)


def test_write_on_full_disk_leaves_only_previous_result(tmp_path):
    write_output_directory(tmp_path, build_output_files("old"), ())
    assert wait_for_exit_code(start_process(write_to_full_disk, tmp_path)) == 2
    assert (read_visible_files(tmp_path), len(list(tmp_path.iterdir()))) == (build_output_files("old"), 3)


def write_repeatedly(output_directory, tag):
    for _ in range(30):
        write_output_directory(output_directory, build_output_files(tag), ())


def test_write_from_concurrent_processes_is_serialized(tmp_path):
    writers = [start_process(write_repeatedly, tmp_path / "out", tag) for tag in "abc"]
    assert list(map(wait_for_exit_code, writers)) == [0, 0, 0]
    assert read_visible_files(tmp_path / "out") in map(build_output_files, "abc")
