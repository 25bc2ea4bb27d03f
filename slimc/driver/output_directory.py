"""Atomic replacement of the files in an output directory. Files that slimc did not write are never replaced.

New files go to a hidden staging directory, and renaming that directory commits them. If the process dies while moving
them out of it, the next run completes the move. The report is removed first and installed last.
A file's name is its POSIX path relative to the output directory.
"""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from slimc.errors import InputError
from slimc.utils.files import MAX_DOCUMENT_BYTES, read_bytes

logger = logging.getLogger(__name__)

REPORT_FILENAME = "report.json"
_PARTIAL, _COMMITTED, _PREVIOUS_REPORT, _LOCK = ".slimc-partial", ".slimc-committed", ".earlier", ".slimc-lock"


def check_output_directory(output_directory: Path, names: Sequence[str], inputs: Sequence[Path]) -> None:
    """Raise `InputError` if `output_directory` is unwritable, or one of `names` is in `inputs` or not slimc's file."""
    existing = next(path for path in (output_directory, *output_directory.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(
            f"Cannot write to {output_directory}: {existing} is not a writable directory. Choose another with -o."
        )
    if existing == output_directory:
        with _lock_directory(output_directory):
            _check_files(output_directory, names, inputs, output_directory / REPORT_FILENAME)


def write_output_directory(output_directory: Path, contents: Mapping[str, bytes], inputs: Sequence[Path]) -> None:
    """Write `contents` (name to bytes), which must include a report with the hashes of the other files.

    Unedited files of the previous result that are not in `contents` are removed.
    """
    check_output_directory(output_directory, (), ())
    with _lock_directory(output_directory):
        report = output_directory / REPORT_FILENAME
        _check_files(output_directory, [*contents, *_list_unedited_files(output_directory, report)], inputs, report)
        partial = output_directory / _PARTIAL
        try:
            for name, content in contents.items():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                with (partial / name).open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())  # some file systems report ENOSPC only here
            partial.rename(output_directory / _COMMITTED)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        _install_committed_files(output_directory)


def read_file_hashes(report: Path) -> dict[str, str]:
    """Return the SHA-256 of each file that `report` lists, or {} if it is not a readable slimc report."""
    try:
        fields = json.loads(read_bytes(report, "file", MAX_DOCUMENT_BYTES))
        return dict(fields["files"]) if "slimc" in fields else {}
    except InputError, KeyError, TypeError, ValueError:
        return {}


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _lock_directory(output_directory: Path) -> Iterator[None]:
    """Lock `output_directory` and recover any interrupted write."""
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(output_directory / _LOCK):
            try:
                shutil.rmtree(output_directory / _PARTIAL, ignore_errors=True)
                if (output_directory / _COMMITTED).is_dir():
                    logger.debug("Completing an interrupted write in %s", output_directory)
                    _install_committed_files(output_directory)
                yield
            finally:
                # On Unix, a waiter that locks the unlinked inode retries. On Windows, filelock unlinks on release.
                with suppress(OSError):
                    (output_directory / _LOCK).unlink()
    except OSError as error:
        raise InputError(
            f"Cannot write to {output_directory}: {error.strerror}. Choose another directory with -o."
        ) from error


def _install_committed_files(output_directory: Path) -> None:
    """Move the committed files into `output_directory`. Safe to rerun after an interruption at any point."""
    committed, report = output_directory / _COMMITTED, output_directory / REPORT_FILENAME
    previous_report = committed / _PREVIOUS_REPORT
    paths = (path for path in committed.rglob("*") if path.is_file() and path != previous_report)
    names = sorted((path.relative_to(committed).as_posix() for path in paths), key=lambda name: name == REPORT_FILENAME)
    _check_files(output_directory, names, (), previous_report if previous_report.exists() else report)
    if REPORT_FILENAME in names and report.exists():
        report.replace(previous_report)
    new_hashes = read_file_hashes(committed / REPORT_FILENAME if REPORT_FILENAME in names else report)
    stale_names = [name for name in _list_unedited_files(output_directory, previous_report) if name not in new_hashes]
    for name in (*stale_names, *names):  # unlink all first, so that files of two results never coexist
        (output_directory / name).unlink(missing_ok=True)
    for subdirectory in {(output_directory / name).parent for name in stale_names} - {output_directory}:
        with suppress(OSError):  # it holds other files
            subdirectory.rmdir()
    for name in names:
        (output_directory / name).parent.mkdir(exist_ok=True)
        (committed / name).rename(output_directory / name)
    shutil.rmtree(committed)


def _list_unedited_files(output_directory: Path, report: Path) -> list[str]:
    """Return the names in `report` of the files that are inside `output_directory` and match their hashes."""
    root = output_directory.resolve()
    return [
        name
        for name, digest in read_file_hashes(report).items()
        if (path := root / name).is_file()
        and path.resolve() == path
        and path.is_relative_to(root)
        and hash_file(path) == digest
    ]


def _check_files(output_directory: Path, names: Sequence[str], inputs: Sequence[Path], report: Path) -> None:
    hashes = read_file_hashes(report)
    for name in dict.fromkeys(names):
        path = output_directory / name
        subdirectory = path.parent if path.parent != output_directory else None
        if subdirectory and (subdirectory.is_symlink() or subdirectory.is_file()):
            raise InputError(
                f"{subdirectory} is a file or a symbolic link, but slimc writes a directory of that name. "
                "Move it, or choose another directory with -o."
            )
        if not os.path.lexists(path):
            continue
        if any(path.resolve() == input_path.resolve() for input_path in inputs):
            raise InputError(f"{path} is an input of this run and would be replaced. Choose another directory with -o.")
        is_slimc_output = hashes if path == report else path.is_file() and hashes.get(name) == hash_file(path)
        if not is_slimc_output:
            raise InputError(
                f"{path} was not written by slimc, or has been edited, and would be replaced. "
                "Move it, or choose another directory with -o."
            )
