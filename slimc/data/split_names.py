"""Recognition of common names for the train, val and test splits."""

import re

SPLITS = ("train", "val", "test")

_SPELLINGS = {"train": "train|training", "val": "val|valid|validation|dev|eval", "test": "test|testing"}
_PATTERNS = {
    split: re.compile(rf"(.+[ _.-])?({words})([ _.-]?(set|split|data|dataset|images|imgs|labels|\d+))?", re.IGNORECASE)
    for split, words in _SPELLINGS.items()
}


def parse_split_name(name: str) -> str | None:
    """Return the split that a name such as `Validation`, `train2017` or `seg_test` denotes, or None."""
    return next((split for split, pattern in _PATTERNS.items() if pattern.fullmatch(name)), None)
