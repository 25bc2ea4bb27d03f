"""Reader for CSV files of image names and labels.

The separator and the file column are chosen to maximize the number of cells that name existing images, so detection
does not depend on the header text or on any preamble.
"""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from slimc.data.file_matching import PathSuffixIndex, normalize_filename
from slimc.data.image_files import find_images, is_image_name
from slimc.data.split_names import parse_split_name
from slimc.errors import InputError
from slimc.utils.files import read_text
from slimc.utils.text import format_truncated_list

TABLE_SUFFIXES = (".csv", ".tsv")
MAX_TABLE_BYTES = 128 * 2**20

_SEPARATORS = ",;\t| "
_PROBE_ROW_COUNT = 200
_FILE_HEADERS = {"file", "filename", "filepath", "path", "image", "imagename", "imagepath", "imageid", "img", "id"}
_LABEL_HEADERS = ("label", "labels", "class", "target", "category", "classname", "labelname", "classid", "labelid", "y")
_TEXT_HEADERS = ("text", "plate", "transcription")
_SPLIT_HEADERS = ("split", "set", "subset", "partition", "dataset")
_NO_LABEL = {"", "na", "n/a", "#n/a", "nan", "null"}


class NotALabelTableError(InputError):
    """The table does not map images to labels."""


class UnusableLabelsError(NotALabelTableError):
    """The table has labels for images, but not in a form that can be read."""


class LabelRow(NamedTuple):
    path: str
    label: str
    split: str | None


class _Line(NamedTuple):
    number: int
    cells: list[str]

    def get_cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class _ImageIndex:
    """Looks up images under a table's directory by path, path suffix, or file name without the extension."""

    def __init__(self, table: Path) -> None:
        self._table = table
        self._by_name: dict[str, list[str]] = {}
        for path in find_images(table.parent):
            name = normalize_filename(path.rpartition(os.sep)[2])
            for key in (name, name.rpartition(".")[0]):
                self._by_name.setdefault(key, []).append(path)
        self._get_suffix_index = cache(lambda name: PathSuffixIndex(self._by_name[name]))

    def find_paths(self, cell: str) -> list[str]:
        listed_path = cell.replace("\\", "/")
        name = normalize_filename(listed_path.rpartition("/")[2])
        matches = self._by_name.get(name, [])
        if len(matches) == 1 and "/" not in listed_path:
            return matches
        if is_image_name(listed_path) and os.path.isfile(exact := self._table.parent / listed_path):  # noqa: PTH113 - Path raises on long names
            return [os.path.normpath(exact)]
        if len(matches) > 1:
            matches = self._get_suffix_index(name).find_paths(listed_path)
        if len(matches) > 1 and (split := parse_split_name(self._table.stem)):
            matches = [path for path in matches if parse_split_name(Path(path).parent.name) == split] or matches
        return matches


def read_label_table(table: Path, notes: list[str], *, named_by_user: bool) -> list[LabelRow]:
    """Return the rows that have an existing image and a label, and report the skipped rows in `notes`.

    Unless `named_by_user`, the table overrides class directories only if it has a label column header.
    """
    text = read_text(table, "label table", MAX_TABLE_BYTES)
    images = _ImageIndex(table)
    separator, file_column = _find_file_column(table, text, images)
    try:
        lines = list(_parse_lines(text, separator, strict=True))
    except csv.Error as error:
        raise InputError(f"{table} is not valid CSV ({error}). Check that every quote is closed.") from None
    header, lines = _split_header(lines, file_column, images)
    split_column = next((header.index(name) for name in _SPLIT_HEADERS if name in header), None)
    label_column = _find_label_column(table, header, lines, used_columns={file_column, split_column})

    rows: dict[str, LabelRow] = {}
    skipped = []
    for line in lines:
        name, label = line.get_cell(file_column), line.get_cell(label_column)
        location = f"{table}, line {line.number}"
        matches = images.find_paths(name)
        if not matches or label.lower() in _NO_LABEL:
            skipped.append(f"line {line.number} ({'no label for' if matches else 'no image named'} {name!r})")
            continue
        if len(matches) > 1:
            raise InputError(
                f"{location}: {name!r} could be {format_truncated_list(matches)}. "
                "Use a path relative to the table's directory."
            )
        if header and any(line.cells[len(header) :]):
            raise InputError(f"{location} has more cells than the header. Quote values that contain {separator!r}.")
        split = (
            _infer_split_from_path(table, matches[0])
            if split_column is None
            else parse_split_name(line.get_cell(split_column))
        )
        if split_column is not None and split is None:
            raise InputError(f"{location}: the split is {line.get_cell(split_column)!r}. Expected train, val or test.")
        first_row = rows.setdefault(matches[0], LabelRow(matches[0], label, split))
        if first_row.label != label:
            raise InputError(
                f"{location}: {name} is both {first_row.label!r} and {label!r}. Give each image one label."
            )
    if not rows:
        raise NotALabelTableError(f"{table} contains no labelled image. Fill in its label column.")
    directory_names = {Path(path).parent.name for path in rows}
    if (
        not named_by_user
        and not set(header) & set(_LABEL_HEADERS)
        and sum(not parse_split_name(directory_name) for directory_name in directory_names) > 1
    ):
        raise NotALabelTableError(f"{table} has no 'label' column. To use it anyway, pass it as --data.")
    heading = f" ({header[label_column]})" if any(header[label_column : label_column + 1]) else ""
    notes.append(f"Read {len(rows)} labels from column {label_column + 1}{heading} of {table}.")
    if skipped:
        notes.append(f"Skipped {len(skipped)} row(s) of {table}: {format_truncated_list(skipped)}.")
    return list(rows.values())


def _parse_lines(text: str, separator: str, *, strict: bool = False) -> Iterator[_Line]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    for raw_cells in reader:
        cells = [unicodedata.normalize("NFC", cell).strip("\0").strip() for cell in raw_cells]
        if strict and any(
            cell.count("\n") and is_image_name(cell.split("\n")[1].split(separator)[0]) for cell in cells
        ):
            raise csv.Error(f"a quoted value spans several rows, up to line {reader.line_num}")
        if any(cells):
            yield _Line(reader.line_num, cells)


def _find_file_column(table: Path, text: str, images: _ImageIndex) -> tuple[str, int]:
    scores: Counter[tuple[str, int]] = Counter()
    for separator in _SEPARATORS:
        try:
            lines = [line for line in islice(_parse_lines(text, separator), _PROBE_ROW_COUNT) if len(line.cells) > 1]
        except csv.Error:
            continue
        for column in range(max((len(line.cells) for line in lines), default=0)):
            cells = {line.get_cell(column) for line in lines}
            has_file_header = any(_normalize_header(cell) in _FILE_HEADERS for cell in cells)
            # Any integer column matches files named 1.jpg, 2.jpg, so integers count only under a file header.
            matches = [cell for cell in cells if (has_file_header or not cell.isdigit()) and images.find_paths(cell)]
            confidence = 2 * any(map(is_image_name, matches)) + has_file_header
            if matches:
                scores[separator, column] = confidence * _PROBE_ROW_COUNT + len(matches)
    if not scores:
        raise NotALabelTableError(
            f"{table} has no column that names images in {table.parent}. "
            "It needs a column of file names and one of labels, and must be in the image directory or an ancestor of "
            "it."
        )
    return scores.most_common(1)[0][0]


def _split_header(lines: list[_Line], file_column: int, images: _ImageIndex) -> tuple[list[str], list[_Line]]:
    first_data_index = next(index for index, line in enumerate(lines) if images.find_paths(line.get_cell(file_column)))
    preamble = [index for index in range(first_data_index) if not is_image_name(lines[index].get_cell(file_column))]
    with_label_header = [
        index for index in preamble if set(map(_normalize_header, lines[index].cells)) & set(_LABEL_HEADERS)
    ]
    multi_column = [index for index in preamble if sum(map(bool, lines[index].cells)) > 1]
    if not with_label_header and not multi_column:
        return [], [line for index, line in enumerate(lines) if index not in preamble]
    header_index = (with_label_header or multi_column)[-1]
    return list(map(_normalize_header, lines[header_index].cells)), [
        line for line in lines[header_index + 1 :] if line.cells != lines[header_index].cells
    ]


def _find_label_column(table: Path, header: list[str], lines: list[_Line], used_columns: set[int | None]) -> int:
    if {"xmin", "ymin"} <= set(header):
        raise UnusableLabelsError(
            f"{table} lists boxes rather than one label for each image. Give boxes in YOLO, VOC or COCO format, and "
            "pass their directory as --data."
        )
    for name in (*_LABEL_HEADERS, *_TEXT_HEADERS):
        if header.count(name) > 1:
            raise InputError(f"{table} has {header.count(name)} columns named {name!r}. Keep one.")
        if name in header and header.index(name) not in used_columns:
            return header.index(name)
    candidates = {column for line in lines for column, cell in enumerate(line.cells) if cell} - used_columns
    candidates = {column for column in candidates if column < len(header) and header[column]} or candidates
    if len(candidates) != 1:
        raise (UnusableLabelsError if candidates else NotALabelTableError)(
            f"{table} has {len(candidates)} columns that could hold the labels. Name the label column 'label'."
        )
    return candidates.pop()


def _infer_split_from_path(table: Path, path: str) -> str | None:
    directory_names = Path(os.path.relpath(path, table.parent)).parent.parts
    return next(filter(None, map(parse_split_name, directory_names)), None)


def _normalize_header(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).lower()
