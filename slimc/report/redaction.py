"""Removal of directory names from the report, which is meant for sharing."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# Keys whose values are layer names, class names or predictions, in which a slash is not a path separator.
_NAME_KEYS = frozenset({"layer", "at", "float_layers", "features", "name", "class_names", "examples", "outputs"})
_PATH_START = r"(?<![\w.~/\\])"
_ROOT = r"(?:[A-Za-z]:|~\w*|\.\.|\\)?[/\\]"
# A directory name may contain spaces, but not at either end, and no punctuation that separates two paths in a message.
_DIRECTORY = r"(?![\s/\\])(?:(?![,;:.] | (?:\.\.|~|[A-Za-z]:)[/\\])[^/\\\n])+(?<!\s)[/\\]"
_SSH_INTERPRETER = re.compile(r"(ssh://[^/\s]+)/\S*[^\s.,:]")


def redact_paths(report: dict[str, Any], input_paths: Iterable[str | Path]) -> dict[str, Any]:
    """Return `report` without the directories above each of `input_paths`.

    A path inside one of them starts at that input's name. Any other absolute path is reduced to its last component.
    """
    names: dict[str, str] = {}
    ancestors: set[str] = set()
    for path in map(Path, input_paths):
        absolute = Path(os.path.abspath(path.expanduser()))  # noqa: PTH100 - `Path.absolute` keeps ".."
        given = path.expanduser().absolute()
        relative = given.relative_to(Path.cwd()) if given.is_relative_to(Path.cwd()) else given
        for spelling in (path, relative, given, absolute, absolute.resolve()):
            if len(spelling.parts) > 1:
                names[str(spelling)] = absolute.name
                ancestors.update(str(parent) for parent in spelling.parents if parent.name)

    def join_alternatives(spellings: Iterable[str]) -> str:
        return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"

    pattern = re.compile(
        rf"{_PATH_START}(?:(?P<input>{join_alternatives(names)})(?![\w-]|\.\w)"
        rf"|(?P<ancestor>{join_alternatives(filter(os.path.isabs, ancestors))})(?=$|[.,;:)](?:\s|$))"
        rf"|(?:{join_alternatives(ancestors)})[/\\](?:{_DIRECTORY})*"
        rf"|{_ROOT}(?:{_DIRECTORY})+)"
    )

    def replace_match(match: re.Match[str]) -> str:
        return names[match["input"]] if match["input"] else ".." if match["ancestor"] else ""

    def redact_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item if key in _NAME_KEYS else redact_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(redact_value, value))
        return pattern.sub(replace_match, _SSH_INTERPRETER.sub(r"\1", value)) if isinstance(value, str) else value

    return redact_value(report)
