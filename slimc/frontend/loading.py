"""Loading of a model from any format that the `MODEL` argument accepts."""

import logging
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from slimc.errors import InputError
from slimc.frontend.architectures import (
    ARCH_USAGE,
    Architecture,
    TorchvisionArchitecture,
    UserArchitecture,
    find_architecture,
    find_library_architecture,
    prepend_import_paths,
)
from slimc.frontend.checkpoints import Network, find_network
from slimc.frontend.exported_program import load_exported_program
from slimc.frontend.file_format import ACCEPTED_FORMATS, FileFormat, create_corrupt_file_error, detect_file_format
from slimc.frontend.model_metadata import LoadedModel, describe_model
from slimc.frontend.safe_deserialization import UntrustedCodeError, UntrustedObject, deserialize_safely
from slimc.frontend.size_limit import check_weight_count
from slimc.frontend.ultralytics_allowlist import is_ultralytics_missing
from slimc.frontend.unpickling import read_as_stubs, read_trusted_pickle
from slimc.frontend.weights import build_with_weights, unwrap_module
from slimc.utils.text import format_truncated_list

logger = logging.getLogger(__name__)

__all__ = ["LoadedModel", "describe_model", "load_model"]


def load_model(
    source: str | Path,
    *,
    arch: str | None = None,
    trust_code: bool = False,
    weights_key: str | None = None,
    limit_size: bool = True,
) -> LoadedModel:
    """Load a file or a pretrained name as a float32 module on the CPU, in eval mode.

    Without `trust_code`, only allowlisted layers and the code named by `arch` are run. `limit_size` refuses a
    model that is too large to export.
    """
    path = Path(source).expanduser()
    with torch.random.fork_rng(devices=[]):  # layer initialization must not advance the caller's RNG
        if library := find_library_architecture(str(source)):
            _reject_weight_options(f"{source} is a pretrained model", arch, weights_key)
            loaded = library.load_pretrained()
        elif (file_format := detect_file_format(path)) is FileFormat.EXPORTED_PROGRAM:
            _reject_weight_options(f"{path} is an exported program", arch, weights_key)
            try:
                loaded = load_exported_program(path, trust_code)
            except UntrustedCodeError as error:
                raise _create_untrusted_error(path, str(error)) from None
        else:
            loaded = _load_checkpoint(
                path, file_format, find_architecture(arch) if arch else None, trust_code, weights_key, limit_size
            )
    if limit_size:
        check_weight_count(loaded.module)
    _prepare_module(loaded.module, source)
    return loaded


def _reject_weight_options(description: str, arch: str | None, weights_key: str | None) -> None:
    if arch or weights_key:
        raise InputError(
            f"{description}, which includes its architecture and weights. Remove "
            f"{'--arch' if arch else '--weights-key'}."
        )


def _load_checkpoint(
    path: Path,
    file_format: FileFormat,
    architecture: Architecture | None,
    trust_code: bool,
    weights_key: str | None,
    limit_size: bool,
) -> LoadedModel:
    user_architecture = architecture if isinstance(architecture, UserArchitecture) else None
    find_user_class = user_architecture.find_definition if user_architecture else lambda module, name: None
    notes: list[str] = []
    may_unpickle = trust_code and file_format is FileFormat.TORCH_SAVE
    checkpoint = network = None
    with suppress(InputError) if may_unpickle else nullcontext():
        checkpoint = _read_safely(path, file_format, find_user_class)
        network = find_network(checkpoint, weights_key, notes)
    # Unpickle a trusted file only if the network requires it: other entries may reference missing packages.
    if may_unpickle and (network is None or isinstance(network.content, UntrustedObject)):
        logger.debug("Safe deserialization of %s built no network; unpickling it with trust_code", path)
        with prepend_import_paths(
            *([user_architecture.directory] if user_architecture else []), Path.cwd(), path.resolve().parent
        ):
            checkpoint = read_trusted_pickle(path, find_user_class)
        notes = []
        network = find_network(checkpoint, weights_key, notes)
    if network is None:
        raise InputError(
            f"{path} holds a {type(checkpoint).__name__} with no model or weights in it. {ACCEPTED_FORMATS}"
        )

    entries = checkpoint if isinstance(checkpoint, Mapping) else {}
    if isinstance(network.content, nn.Module):
        module = unwrap_module(network.content.get_submodule(network.prefix or ""))
        if architecture is not None and user_architecture is None:
            notes.append("The file holds a whole model, so --arch was not needed.")
    else:
        if limit_size:  # before the architecture is allocated
            check_weight_count(x for key, x in network.get_weights().items() if key.startswith(network.prefix or ""))
        module = _build_from_weights(path, network, architecture, entries.get("arch"), notes)
    loaded = describe_model(module, entries)
    if (
        isinstance(architecture, TorchvisionArchitecture)
        and architecture.has_weights_tag
        and loaded.preprocessing is None
    ):
        loaded = architecture.apply_weights_preset(loaded)
    return replace(loaded, notes=notes + loaded.notes)


def _read_safely(path: Path, file_format: FileFormat, find_user_class: Callable[[str, str], Any]) -> Any:
    try:
        if file_format is FileFormat.SAFETENSORS:
            return safetensors.torch.load_file(path)
        return deserialize_safely(read_as_stubs(path), find_user_class)
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"{path} nests its objects too deeply. Save the state dict alone and give --arch.") from None
    except Exception as error:  # malformed stubs can raise any exception
        raise create_corrupt_file_error(path, error) from None


def _build_from_weights(
    path: Path, network: Network, architecture: Architecture | None, arch_hint: Any, notes: list[str]
) -> nn.Module:
    if isinstance(network.content, UntrustedObject):
        if architecture is None or not network.content.weights:
            raise _create_untrusted_error(path, network.content.required_code, is_module=bool(network.content.weights))
        notes.append(
            f"The saved model needs {network.content.required_code}, so only its weights were read, into --arch."
        )
    if architecture is None:
        example = arch_hint if isinstance(arch_hint, str) and arch_hint.isidentifier() else "resnet18"
        raise InputError(
            f"{path} holds only weights, not the model's architecture. Name it with {ARCH_USAGE}; "
            f"for example, --arch timm:{example}."
        )
    module = build_with_weights(architecture, network.get_weights(), network.prefix, notes)
    if getattr(module, "transform_input", None) is False:
        notes.append(
            "Built with transform_input=False. If the weights were tuned from torchvision's, which use True, "
            "add their tag to --arch, as in .IMAGENET1K_V1."
        )
    return module


def _create_untrusted_error(path: Path, required_code: str, is_module: bool = False) -> InputError:
    if is_ultralytics_missing(required_code):
        return InputError(f"{path} is an Ultralytics model, which needs that package's layers: pip install ultralytics")
    remedy = "If you trust the file, pass --trust-code, which lets it run any code."
    if is_module and re.fullmatch(r"(?!torch\.)[\w.]+\._?[A-Z]\w*", required_code):  # user-defined class
        remedy = f"Name the file that defines it, as in --arch net.py:{required_code.rpartition('.')[2]}. {remedy}"
    return InputError(
        f"Loading {path} needs {required_code}, which is not a tensor or a built-in layer of torch, torchvision or "
        f"timm. {remedy}"
    )


def _prepare_module(module: nn.Module, source: str | Path) -> None:
    if any(tensor.is_meta for tensor in module.parameters()):
        raise InputError(f"{source} has parameters without values (on the meta device). Save a trained model.")
    module.to("cpu").float().eval()
    for layer in nn.Module.modules(module):  # tensors kept as plain attributes are not converted with the rest
        for name, value in vars(layer).items():
            if isinstance(value, Tensor) and value.is_floating_point():
                vars(layer)[name] = value.detach().to("cpu", torch.float32)
    if nan_keys := [name for name, tensor in module.state_dict().items() if _has_nan(tensor)]:
        raise InputError(
            f"{source} has NaN in {format_truncated_list(nan_keys)}. Use a checkpoint from before training diverged."
        )


def _has_nan(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_floating_point() and bool(tensor.isnan().any())
