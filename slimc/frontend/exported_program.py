"""Loading a `torch.export.save` archive as a float32 module on the CPU."""

import io
import json
import logging
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch._export.serde.schema import ScalarType
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import load_pt2

from slimc.errors import InputError
from slimc.frontend.export_validation import sanitize_program_json
from slimc.frontend.file_format import summarize_exception
from slimc.frontend.model_metadata import LoadedModel
from slimc.frontend.safe_deserialization import UntrustedCodeError

logger = logging.getLogger(__name__)

_GRAPH_MEMBER = "models/model.json"
_TENSOR_CONFIG_MEMBERS = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")
_RAW_MEMBER = re.compile(
    r"archive_format|archive_version|byteorder|\.data/version|data/weights/weight_\d+|data/constants/tensor_\d+"
)
_OTHER_FLOAT_TYPES = (ScalarType.HALF, ScalarType.BFLOAT16, ScalarType.DOUBLE)


def load_exported_program(path: Path, trust_code: bool) -> LoadedModel:
    try:
        with warnings.catch_warnings(action="ignore"):
            program = _read_program(path, trust_code)
            for tensors in (program.state_dict, program.constants):
                _convert_to_float32(tensors)
            module = program.module(check_guards=False)  # guards are source code from the file
    except UntrustedCodeError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot load the exported program {path} ({summarize_exception(error)}). "
            f"Export it again with this version of PyTorch, {torch.__version__}."
        ) from error
    _reject_training_mode(path, program)
    for name in ("train", "eval"):  # PyTorch overrides these to raise; restore the defaults
        vars(module).pop(name, None)
    shapes = _get_input_shapes(path, program)
    channels = shapes[0][1] if shapes and len(shapes[0]) == 4 else None
    return LoadedModel(module, input_shapes=shapes, input_channels=channels)


def _read_program(path: Path, trust_code: bool) -> ExportedProgram:
    try:
        return load_pt2(_create_sanitized_archive(path)).exported_programs["model"]
    except UntrustedCodeError as error:
        if not trust_code:
            raise
        logger.debug("%s requires %s; loading it with trust_code", path, error)
    with path.open("rb") as file:
        return torch.export.load(file)


def _create_sanitized_archive(path: Path) -> io.BytesIO:
    """Return an archive of only the raw tensors and the validated graph, so that PyTorch loads nothing else."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(path) as original, zipfile.ZipFile(buffer, "w") as archive:
        members = {name.partition("/")[2]: name for name in original.namelist()}
        if not members.keys() >= {_GRAPH_MEMBER, *_TENSOR_CONFIG_MEMBERS}:
            raise UntrustedCodeError("the pickled weights of an older or compiled archive")
        for name in (_GRAPH_MEMBER, *_TENSOR_CONFIG_MEMBERS):
            content = _map_to_cpu(
                sanitize_program_json(json.loads(original.read(members[name]))), as_float32=name == _GRAPH_MEMBER
            )
            archive.writestr(f"model/{name}", json.dumps(content))
            if name != _GRAPH_MEMBER and not all(
                _RAW_MEMBER.fullmatch(f"{name.rpartition('/')[0]}/{entry['path_name']}")
                for entry in content["config"].values()
            ):
                raise UntrustedCodeError("a pickled object")
        for name in filter(_RAW_MEMBER.fullmatch, members):
            archive.writestr(f"model/{name}", original.read(members[name]))
        archive.writestr("model/data/sample_inputs/model.pt", b"")
    buffer.seek(0)
    return buffer


def _map_to_cpu(value: Any, as_float32: bool, key: str = "") -> Any:
    if key in ("device", "as_device"):
        return {"type": "cpu", "index": None}
    if isinstance(value, dict):
        # These entries are keyed by user-defined names, which may include "device".
        has_user_keys = key in ("config", "tensor_values")
        return {name: _map_to_cpu(item, as_float32, "" if has_user_keys else name) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_to_cpu(item, as_float32) for item in value]
    return (
        ScalarType.FLOAT if as_float32 and key in ("dtype", "as_scalar_type") and value in _OTHER_FLOAT_TYPES else value
    )


def _convert_to_float32(tensors: dict[str, Any]) -> None:
    for tensor in tensors.values():
        if isinstance(tensor, torch.Tensor):
            tensor.data = tensor.data.to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)


def _reject_training_mode(path: Path, program: ExportedProgram) -> None:
    for node in program.graph.nodes:
        if not isinstance(node.target, torch._ops.OpOverload):
            continue
        arguments = dict(zip((argument.name for argument in node.target._schema.arguments), node.args, strict=False))
        arguments |= node.kwargs
        updates_statistics = arguments.get("training") and arguments.get("running_mean") is not None
        if updates_statistics or (arguments.get("train") and arguments.get("p")):
            raise InputError(
                f"{path} was exported in training mode ({node.name} is fixed to it). "
                "Call model.eval() before torch.export.export, and save it again."
            )


def _get_input_shapes(path: Path, program: ExportedProgram) -> tuple[tuple[int, ...], ...]:
    """Return the shapes of the example inputs, with a dynamic batch size replaced by 1."""
    placeholders = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    shapes = []
    for name in program.graph_signature.user_inputs:
        example = placeholders.get(name)
        if not isinstance(example, torch.Tensor):
            raise InputError(f"{path} takes an input that is not a tensor ({name!r}). Export it with tensors only.")
        shapes.append(
            tuple(
                size if isinstance(size, int) else 1 if axis == 0 else int(size.node.hint)
                for axis, size in enumerate(example.shape)
            )
        )
    return tuple(shapes)
