"""Size-limited file reads, schema-validated TOML and JSON documents, and atomic, guarded writes."""

import json
import os
import stat
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from slimc.errors import InputError

MAX_DOCUMENT_BYTES = 16 * 2**20


class StrictModel(BaseModel):
    """Base class of immutable file schemas. Unknown keys and non-finite numbers are validation errors."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def read_bytes(path: Path, description: str, max_bytes: int, *, allow_pipe: bool = False) -> bytes:
    """Read a regular file of at most `max_bytes`, or raise an InputError that refers to it as `description`.

    Opening a pipe blocks until it has a writer, so set `allow_pipe` only for a path that the user passed explicitly.
    """
    try:
        status = path.stat()
        if not (allow_pipe or stat.S_ISREG(status.st_mode)):
            raise InputError(f"Cannot read the {description} {path}: not a regular file. Check the path.")
        if status.st_size > max_bytes:
            raise InputError(f"The {description} {path} is larger than the limit of {max_bytes // 2**20} MiB.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the {description} {path}: {error.strerror}. Check the path.") from error


def read_text(path: Path, description: str, max_bytes: int) -> str:
    """Read a UTF-8 file with `read_bytes`, and strip any byte order mark."""
    try:
        return read_bytes(path, description, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"The {description} {path} is not UTF-8 text. Save it as UTF-8.") from None


def read_lines(path: Path, description: str, max_bytes: int) -> list[tuple[int, str]]:
    """Return (1-based line number, line) for each line that is neither blank nor a `#` comment."""
    lines = (line.strip(" \t\0\x1a\ufeff") for line in read_text(path, description, max_bytes).splitlines())
    return [(number, line) for number, line in enumerate(lines, start=1) if line.strip() and not line.startswith("#")]


def read_document[Document: StrictModel](
    path: Path, schema: type[Document], description: str, syntax: Literal["TOML", "JSON"]
) -> Document:
    """Parse a TOML or JSON file and validate it against `schema`."""
    content = read_bytes(path, description, MAX_DOCUMENT_BYTES, allow_pipe=True)
    try:
        fields = tomllib.loads(content.decode("utf-8-sig")) if syntax == "TOML" else json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The {description} {path} is not valid UTF-8 {syntax}: {error}") from error
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        problems = [
            f"{'.'.join(map(str, problem['loc'])) or 'the file'}: {problem['msg'].removeprefix('Value error, ')}"
            for problem in error.errors()[:5]
        ]
        raise InputError(f"The {description} {path} is invalid: {'; '.join(problems)}") from error


def write_file_atomically(path: Path, content: str | bytes) -> None:
    """Write `content` to a temporary file and rename it to `path`, so that readers never see a partial file."""
    temporary_path = path.parent / f".{path.name}.{os.getpid()}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


@dataclass(frozen=True)
class OutputFile:
    """A path that a command writes. An existing file is replaced only if it is empty or `is_own_content` accepts it."""

    path: Path
    description: str
    is_own_content: Callable[[bytes], bool]
    max_bytes: int = MAX_DOCUMENT_BYTES

    def check(self) -> None:
        """Raise `InputError` if `write` would refuse the path. Call it before the work that produces the content."""
        path = Path(os.path.realpath(self.path))
        parent = next(parent for parent in (*path.parents, path) if os.path.lexists(parent))
        if os.path.lexists(path) and not self.is_replaceable():
            raise InputError(
                f"{self.path} is not a {self.description} that slimc wrote, or has been edited, and would be "
                "replaced. Move it, or choose another path."
            )
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise InputError(f"Cannot write {self.path}: {parent} is not a writable directory. Choose another path.")

    def is_replaceable(self) -> bool:
        try:
            content = read_bytes(self.path, self.description, self.max_bytes)
            return not content or self.is_own_content(content)
        except ValueError, RecursionError:  # unreadable or unparsable
            return False

    def write(self, content: str | bytes) -> None:
        self.check()
        write_file_atomically(Path(os.path.realpath(self.path)), content)  # keeps a symbolic link
