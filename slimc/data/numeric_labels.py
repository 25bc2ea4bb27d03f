"""Parsing of numeric labels that are written with a decimal comma or with digit group separators."""

import re
import unicodedata
from collections.abc import Sequence

from slimc.errors import InputError
from slimc.utils.text import format_truncated_list

_GROUP_SEPARATORS = " '\N{RIGHT SINGLE QUOTATION MARK}"
# By decimal separator. Groups have three digits, or two before the last group as in India.
_PATTERNS = {
    decimal: re.compile(
        rf"[+-]?((\d+|[1-9]\d{{0,2}}(?P<group>[{_GROUP_SEPARATORS}{other}])(\d{{2,3}}(?P=group))*\d{{3}})([{decimal}]\d*)?"
        rf"|[{decimal}]\d+)([eE][+-]?\d+)?"
    )
    for decimal, other in (".,", ",.")
}
_DECIMAL_WITH_UNIT = re.compile(r"\D{0,4}\d[\d ,.']*[.,]\d+\D{0,8}")


def normalize_numbers(labels: Sequence[str]) -> dict[str, str] | None:
    """Map each label to its spelling as a Python number, or return None unless all labels are numbers.

    All labels must use one decimal separator. Raise InputError if the labels do not determine it.
    """
    texts = {label: unicodedata.normalize("NFKC", label).replace("\N{MINUS SIGN}", "-") for label in labels}
    mismatches = {
        decimal: [label for label, text in texts.items() if not pattern.fullmatch(text)]
        for decimal, pattern in _PATTERNS.items()
    }
    decimals = [decimal for decimal, mismatched in mismatches.items() if not mismatched]
    if not decimals:
        if set(mismatches["."]).isdisjoint(mismatches[","]):
            raise InputError(
                f"The labels {mismatches[','][0]!r} and {mismatches['.'][0]!r} have different decimal separators. "
                "Write numbers as in 1234.5."
            )
        return None
    if len(decimals) > 1 and (ambiguous := [label for label, text in texts.items() if "," in text]):
        raise InputError(
            f"The comma in the label {ambiguous[0]!r} could separate decimals or thousands. Write numbers as in 1234.5."
        )
    translation = str.maketrans(dict.fromkeys(f"{_GROUP_SEPARATORS}.,", "") | {decimals[0]: "."})
    return {label: text.translate(translation) for label, text in texts.items()}


def check_numeric_labels(labels: Sequence[str]) -> None:
    """Raise InputError if `labels`, which are not all numbers, are regression targets with a unit or a typo."""
    non_numeric = [label for label in labels if not any(pattern.fullmatch(label) for pattern in _PATTERNS.values())]
    decimal_count = sum(map(bool, map(_DECIMAL_WITH_UNIT.fullmatch, non_numeric)))
    if 2 * (len(non_numeric) - decimal_count) < len(labels):
        raise InputError(
            f"Most labels are numbers, but not {format_truncated_list(list(map(repr, non_numeric)))}. "
            "Write them as in 1234.5, without a unit, or list the model's classes with --classes."
        )
