"""Recognition of slimc's own output directories among the data."""

import json
from pathlib import Path

from slimc.data.file_matching import IMAGE_DIRECTORIES
from slimc.data.image_files import find_images, list_directory
from slimc.data.split_names import parse_split_name
from slimc.errors import InputError
from slimc.utils.files import MAX_DOCUMENT_BYTES, read_bytes

_DEFAULT_OUTPUT_NAME = "slimc-out"
_MAX_NESTING = 3


def is_output_directory(directory: Path, _depth: int = 0) -> bool:
    """Return whether slimc wrote `directory`, or it is an ancestor of such a directory and has no images."""
    if directory.name.lower() in IMAGE_DIRECTORIES or (
        parse_split_name(directory.name) and any(find_images(directory))
    ):
        return False
    if directory.name == _DEFAULT_OUTPUT_NAME or _is_slimc_report(directory / "report.json"):
        return True
    if _depth == _MAX_NESTING or any(find_images(directory)):
        return False
    return any(is_output_directory(subdirectory, _depth + 1) for subdirectory in list_directory(directory)[0])


def _is_slimc_report(path: Path) -> bool:
    try:
        return (
            path.is_file() and {"slimc", "files"} <= json.loads(read_bytes(path, "report", MAX_DOCUMENT_BYTES)).keys()
        )
    except InputError, ValueError, AttributeError:
        return False
