"""Discovery, validation and decoding of image files."""

import os
import re
import struct
import sys
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from slimc.errors import InputError

MAX_PIXELS = 64_000_000
MAX_DIRECTORY_DEPTH = 16
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".avif", ".tif", ".tiff", ".gif", ".ppm", ".pgm")

# Pillow detects the format from the content, and some of its other decoders run external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF")
_TRAILERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_TAIL_BYTES = 512
_LOW_BYTES_KEY = "low_bytes"
_OPPOSITE_BYTE_ORDERS = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_SYSTEM_DIRECTORIES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_DECODING_ERRORS = (OSError, ValueError, TypeError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError)


class InvalidImageError(Exception):
    """An image file cannot be used. The message is the reason."""


def list_directory(directory: Path) -> tuple[list[Path], list[str]]:
    """Return the subdirectories and the file names in lexicographic order, without hidden and system entries."""
    try:
        with os.scandir(directory) as scan:
            entries = sorted(
                (entry.name, entry.is_dir())
                for entry in scan
                if not entry.name.startswith(".") and entry.name.lower() not in _SYSTEM_DIRECTORIES
            )
    except OSError as error:
        raise InputError(f"Cannot read the directory {directory}: {error.strerror}. Check its permissions.") from None
    return [directory / name for name, is_dir in entries if is_dir], [name for name, is_dir in entries if not is_dir]


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def find_images(directory: Path, _ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield the path of every image under `directory`, as a str, which takes a fifth of the memory of a Path."""
    resolved = directory.resolve()
    if resolved in _ancestors:  # symbolic link cycle
        return
    if len(_ancestors) > MAX_DIRECTORY_DEPTH:
        raise InputError(
            f"{directory} is more than {MAX_DIRECTORY_DEPTH} directories deep. "
            "Set --data to a directory closer to the images."
        )
    subdirectories, names = list_directory(directory)
    yield from (f"{directory}{os.sep}{name}" for name in names if is_image_name(name))
    for subdirectory in subdirectories:
        yield from find_images(subdirectory, (*_ancestors, resolved))


def validate_image(path: str) -> int:
    """Validate the header and trailer of an image, and return a content key that is equal for identical files.

    The image is decoded only if the trailer does not show that the file is complete.
    """
    with _open_image(path) as image, Path(path).open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _TAIL_BYTES))
        tail = file.read()
        if image.format == "BMP":
            file.seek(2)
            is_complete = int.from_bytes(file.read(4), "little") == size
        else:  # opening a WebP file has already checked its length
            is_complete = image.format == "WEBP" or tail.endswith(_TRAILERS.get(image.format or "", ()))
        if not is_complete:
            image.load()
    return size << 32 | zlib.crc32(tail)


def decode_image(path: str, longest_side: int | None = None) -> Image.Image:
    """Decode an image and apply its EXIF orientation.

    A large JPEG is decoded at a reduced size of at least `2 * longest_side` pixels per side.
    """
    with _open_image(path) as image:
        if longest_side is not None:
            image.draft(None, (2 * longest_side, 2 * longest_side))
        has_16_bit_color = all(_get_low_byte_arguments(tile.args) for tile in image.tile) and bool(image.tile)
        ImageOps.exif_transpose(image, in_place=True)
        image.load()
        if has_16_bit_color:
            image.info[_LOW_BYTES_KEY] = _decode_low_bytes(path)
        return image


def read_16_bit_pixels(image: Image.Image) -> np.ndarray | None:
    """Return the HWC uint16 pixels of a 16-bit `image`, or None if it has 8 bits."""
    if image.mode.startswith("I;16"):
        return np.asarray(image).astype(np.uint16)[..., None]
    if _LOW_BYTES_KEY in image.info:
        return np.asarray(image).astype(np.uint16) << 8 | image.info[_LOW_BYTES_KEY]
    return None


def _decode_low_bytes(path: str) -> np.ndarray:
    """Pillow keeps only the high bytes of 16-bit colour. Decoding in the opposite byte order gives the low ones."""
    with _open_image(path) as image:
        image.tile = [tile._replace(args=_get_low_byte_arguments(tile.args)) for tile in image.tile]
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(image)


def _get_low_byte_arguments(arguments: Any) -> Any:
    """Return a tile's decoder `arguments` with the opposite byte order, or None unless it is 16-bit RGB or RGBA."""
    raw_mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    if not isinstance(raw_mode, str) or not re.fullmatch("(RGB[AX]?|[RGBA]);16[BLN]", raw_mode):
        return None
    raw_mode = raw_mode[:-1] + _OPPOSITE_BYTE_ORDERS[raw_mode[-1]]
    return (raw_mode, *arguments[1:]) if isinstance(arguments, tuple) else raw_mode


def read_oriented_size(path: str) -> tuple[int, int]:
    """Return (height, width) after applying the EXIF orientation."""
    with _open_image(path) as image:
        # Pillow already applies the orientation to the size of a TIFF.
        is_transposed = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.width, image.height) if is_transposed else (image.height, image.width)


@contextmanager
def _open_image(path: str) -> Iterator[ImageFile.ImageFile]:
    try:
        if not Path(path).is_file():  # opening a FIFO would block
            raise InvalidImageError("missing, or not a regular file")
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_list_available_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InvalidImageError(f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
            if image.mode in ("F", "I", "LAB"):
                raise InvalidImageError(f"Pillow mode {image.mode} has no standard conversion to 8-bit colour")
            yield image
    except Image.UnidentifiedImageError:
        raise InvalidImageError("not an image" if Path(path).stat().st_size else "empty file") from None
    except _DECODING_ERRORS as error:
        raise InvalidImageError(str(error)) from None


def _list_available_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]
