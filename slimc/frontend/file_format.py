"""Detection of model file formats by content, regardless of extension."""

import tarfile
import zipfile
from enum import Enum, auto
from pathlib import Path

from slimc.errors import InputError

MAX_MODEL_BYTES = 8 * 2**30
ACCEPTED_FORMATS = (
    "slimc accepts torch.save(model), torch.export.save(program), weights (a state dict, checkpoint or safetensors "
    "file) with --arch, and the names timm:NAME and torchvision:NAME."
)

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_UNSUPPORTED_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer; run 'git lfs pull' to get the model",
    b"<": "a web page; download the model again",
    b"\x89HDF": "an HDF5 (Keras) file",
    b"\x1f\x8b": "a gzip archive; unpack it first",
    b"\x08": "an ONNX file; give the PyTorch model that it was exported from",
    b"\x80": "a plain pickle; save the model with torch.save instead",
}


class FileFormat(Enum):
    TORCH_SAVE = auto()
    EXPORTED_PROGRAM = auto()
    SAFETENSORS = auto()


def detect_file_format(path: Path) -> FileFormat:
    """Return the format of `path`. Raise `InputError`, naming the format if known, if it is unsupported."""
    try:
        if not path.is_file():
            raise InputError(
                f"The model {path} {'is not a file' if path.exists() else 'does not exist'}. {ACCEPTED_FORMATS}"
            )
        _check_size(path, path.stat().st_size)
        with path.open("rb") as file:
            header = file.read(32)
    except OSError as error:
        raise InputError(f"Cannot read the model {path}: {error.strerror}. Check the path and permissions.") from None
    if header.startswith(b"PK\x03\x04"):
        return _detect_archive_format(path)
    if header.startswith(b"\x80") and _LEGACY_MAGIC in header and not tarfile.is_tarfile(path):
        return FileFormat.TORCH_SAVE
    if header[4:9] == b"\0\0\0\0{":
        return FileFormat.SAFETENSORS
    description = next(
        (label for signature, label in _UNSUPPORTED_SIGNATURES.items() if header.startswith(signature)),
        "not a PyTorch model",
    )
    raise InputError(f"{path} is {description if header else 'empty'}. {ACCEPTED_FORMATS}")


def create_corrupt_file_error(path: Path, error: BaseException) -> InputError:
    return InputError(f"{path} is truncated or damaged ({summarize_exception(error)}). Copy or save it again.")


def summarize_exception(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}".rstrip(": ")


def _detect_archive_format(path: Path) -> FileFormat:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise create_corrupt_file_error(path, error) from None
    _check_size(path, sum(member.file_size for member in members))
    names = {member.filename.split("/", 1)[-1].lower() for member in members}
    if "constants.pkl" in names:
        raise InputError(
            f"{path} is a TorchScript archive (torch.jit.save), which cannot be pruned. {ACCEPTED_FORMATS}"
        )
    if names & {"archive_format", "serialized_exported_program.json"}:
        return FileFormat.EXPORTED_PROGRAM
    if "data.pkl" in names:
        return FileFormat.TORCH_SAVE
    raise InputError(f"{path} is a zip archive of other files; unpack it first. {ACCEPTED_FORMATS}")


def _check_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_MODEL_BYTES:
        raise InputError(
            f"{path} holds {size_bytes / 2**30:.1f} GiB, over the limit of {MAX_MODEL_BYTES >> 30} GiB. "
            "Save the model's weights alone, without optimiser state."
        )
