"""Text labels as zero-padded rows of int32 code points. No other label type uses int32."""

import unicodedata
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from slimc.errors import InputError

MAX_TEXT_LENGTH = 256


def encode_texts(texts: Sequence[str], width: int = MAX_TEXT_LENGTH) -> Tensor:
    texts = [unicodedata.normalize("NFC", text) for text in texts]
    if too_long := [text for text in texts if len(text) > min(width, MAX_TEXT_LENGTH)]:
        raise InputError(f"The label {too_long[0][:20]!r}... is over the limit of {MAX_TEXT_LENGTH} characters.")
    return torch.from_numpy(np.array(texts, dtype=f"U{width}").view(np.int32).reshape(len(texts), width))


def is_text(labels: Tensor) -> bool:
    return labels.dtype == torch.int32


def decode_texts(labels: Tensor) -> list[str]:
    return ["".join(map(chr, filter(None, row))) for row in labels.tolist()]
