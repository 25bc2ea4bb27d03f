"""Resolution of `--arch` and pretrained names to timm models, torchvision models and user code."""

import difflib
import importlib
import importlib.util
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from torch import Tensor, nn

from slimc.data.preprocessing import Preprocessing
from slimc.errors import InputError
from slimc.frontend.file_format import summarize_exception
from slimc.frontend.input_settings import adapt_to_channels
from slimc.frontend.model_metadata import LoadedModel, describe_model
from slimc.frontend.ssd import build_full_width_ssdlite, has_full_width

ARCH_USAGE = "--arch timm:NAME, torchvision:NAME, file.py:callable or package.module:callable"

_CLASS_PARAMETERS = ("num_classes", "n_classes", "nb_classes", "num_class", "n_class", "classes", "nc", "num_outputs")
_CHANNEL_PARAMETERS = ("in_chans", "in_channels", "input_channels", "n_channels", "num_channels", "in_ch")


class Architecture(Protocol):
    def build_module(self, class_count: int, channel_count: int, weights: Mapping[str, Tensor]) -> nn.Module:
        """Return an untrained network with the given counts, where supported. `weights` is only inspected."""


@dataclass(frozen=True)
class TimmArchitecture:
    name: str

    def __post_init__(self) -> None:
        import timm

        if not timm.is_model(self.name) or ":" in self.name:
            raise _create_unknown_model_error("timm", self.name, timm.list_models())

    def build_module(self, class_count: int, channel_count: int, weights: Mapping[str, Tensor]) -> nn.Module:
        import timm

        with _wrap_build_errors(f"timm:{self.name}"):
            return timm.create_model(self.name, num_classes=class_count, in_chans=channel_count)

    def load_pretrained(self) -> LoadedModel:
        import timm
        from timm.data import ImageNetInfo, infer_imagenet_subset

        with _wrap_download_errors(f"timm:{self.name}"):
            module = timm.create_model(self.name, pretrained=True)
        loaded = describe_model(module)
        if loaded.class_names is None and (subset := infer_imagenet_subset(module)):
            return replace(loaded, class_names=list(ImageNetInfo(subset).label_descriptions()))
        return loaded


@dataclass(frozen=True)
class TorchvisionArchitecture:
    """`name` may end in the name of a set of weights, as in `resnet50.IMAGENET1K_V1`."""

    name: str

    def __post_init__(self) -> None:
        from torchvision import models

        if self._model_name not in models.list_models():
            raise _create_unknown_model_error("torchvision", self.name, models.list_models())

    @property
    def _model_name(self) -> str:
        return self.name.partition(".")[0].lower()

    @property
    def has_weights_tag(self) -> bool:
        return "." in self.name

    def build_module(self, class_count: int, channel_count: int, weights: Mapping[str, Tensor]) -> nn.Module:
        from torchvision import models

        builder = models.get_model_builder(self._model_name)
        has_auxiliary_head = any(part.lower().startswith("aux") for key in weights for part in key.split("."))
        options: dict[str, Any] = {"weights_backbone": None, "aux_loss": has_auxiliary_head}
        options = {name: value for name, value in options.items() if name in inspect.signature(builder).parameters}
        if self._model_name in ("googlenet", "inception_v3"):
            options |= {"aux_logits": has_auxiliary_head, "init_weights": False}
            options["transform_input"] = self.has_weights_tag  # as the pretrained builders set it
        with _wrap_build_errors(f"torchvision:{self.name}"):
            if self._model_name.startswith("ssdlite") and has_full_width(weights):
                return build_full_width_ssdlite(class_count)
            return builder(num_classes=class_count, **options)

    def load_pretrained(self) -> LoadedModel:
        from torchvision import models

        weights = self._get_weights()
        with _wrap_download_errors(f"torchvision:{self.name}"):
            loaded = describe_model(models.get_model(self._model_name, weights=weights))
        return self.apply_weights_preset(replace(loaded, class_names=weights.meta.get("categories")))

    def apply_weights_preset(self, loaded: LoadedModel) -> LoadedModel:
        """Return `loaded` with the input size and preprocessing of the named weights."""
        weights = self._get_weights()
        preset, channels = weights.transforms(), loaded.input_channels or 3
        if not hasattr(preset, "mean"):  # detectors normalize internally
            return loaded
        mean, std = (adapt_to_channels(values, channels) for values in (preset.mean, preset.std))
        preprocessing = Preprocessing(mean, std, interpolation=preset.interpolation.value)
        if hasattr(preset, "crop_size"):
            side = preset.crop_size[0]
            preprocessing = replace(preprocessing, crop_fraction=min(side / preset.resize_size[0], 1.0))
            loaded = replace(loaded, input_shapes=((1, channels, side, side),))
        return replace(loaded, preprocessing=preprocessing, preprocessing_source=f"from torchvision's {weights}")

    def _get_weights(self) -> Any:
        from torchvision import models

        available = models.get_model_weights(self._model_name).__members__
        choice = self.name.partition(".")[2].upper() or "DEFAULT"
        if choice not in available:
            raise InputError(
                f"torchvision:{self._model_name} has no weights {choice}. Use one of: {', '.join(available)}."
            )
        return available[choice]


class UserArchitecture:
    """A callable in the file or package given by `--arch`. Naming it authorizes running it."""

    def __init__(self, location: str, attribute: str) -> None:
        self._label = f"{location}:{attribute}".rstrip(":")
        self._attribute = attribute
        self.directory = Path(location).expanduser().resolve().parent if location.endswith(".py") else Path.cwd()
        with prepend_import_paths(self.directory), _wrap_build_errors(self._label):
            self._python_module = (
                _import_file(Path(location).expanduser())
                if location.endswith(".py")
                else importlib.import_module(location)
            )

    def build_module(self, class_count: int, channel_count: int, weights: Mapping[str, Tensor]) -> nn.Module:
        builder = self._get_builder()
        with prepend_import_paths(self.directory), _wrap_build_errors(self._label):
            parameters = inspect.signature(builder).parameters
            sizes = {
                name: size
                for names, size in ((_CLASS_PARAMETERS, class_count), (_CHANNEL_PARAMETERS, channel_count))
                for name in [name for name in names if name in parameters and _is_count_parameter(parameters[name])][:1]
            }
            module = builder(**sizes)
        if not isinstance(module, nn.Module):
            raise InputError(f"{self._label} returned a {type(module).__name__}. Make it return a torch.nn.Module.")
        return module

    def find_definition(self, module: str, name: str) -> Any:
        """Resolve the pickle global `module.name` if the user's file or a sibling module defines it, else None."""
        module_aliases = (
            "__main__",
            self._python_module.__name__.rpartition(".")[2],
            Path(self._python_module.__file__ or "").stem,
        )
        source_module = self._python_module if module.rpartition(".")[2] in module_aliases else sys.modules.get(module)
        found = vars(source_module).get(name) if source_module else None
        defined_in = getattr(found, "__module__", None) or ""
        source = getattr(sys.modules.get(defined_in), "__file__", None)
        sibling_path = self.directory / defined_in.partition(".")[0]
        is_sibling = source is not None and (
            Path(source).is_relative_to(sibling_path) or source == f"{sibling_path}.py"
        )
        return found if is_sibling or defined_in == self._python_module.__name__ else None

    def _get_builder(self) -> Callable[..., Any]:
        builder = getattr(self._python_module, self._attribute, None)
        if isinstance(builder, nn.Module):
            return lambda: builder
        if not callable(builder):
            defined_names = [
                name
                for name, value in vars(self._python_module).items()
                if callable(value) and self.find_definition("__main__", name)
            ]
            raise InputError(
                f"--arch {self._label} names no callable. After the colon, name the class or function that builds "
                f"the model; that code defines: {', '.join(defined_names) or 'none'}."
            )
        return builder


def find_library_architecture(name: str) -> TimmArchitecture | TorchvisionArchitecture | None:
    library, colon, model = name.partition(":")
    if colon and library.lower() == "timm":
        return TimmArchitecture(model)
    return TorchvisionArchitecture(model) if colon and library.lower() == "torchvision" else None


def find_architecture(arch: str) -> Architecture:
    if library := find_library_architecture(arch):
        return library
    location, _, attribute = (arch, "", "") if arch.endswith(".py") else arch.rpartition(":")
    if not location:
        raise InputError(f"--arch {arch} names no library, file or module. Use {ARCH_USAGE}.")
    return UserArchitecture(location, attribute)


@contextmanager
def prepend_import_paths(*directories: Path) -> Iterator[None]:
    """Prepend `directories` to `sys.path`, hide the command-line arguments and disable bytecode caching."""
    saved_state = sys.path, sys.argv, sys.dont_write_bytecode
    sys.path, sys.argv, sys.dont_write_bytecode = [*map(str, directories), *sys.path], sys.argv[:1], True
    try:
        yield
    finally:
        sys.path, sys.argv, sys.dont_write_bytecode = saved_state


def _is_count_parameter(parameter: inspect.Parameter) -> bool:
    return parameter.default in (inspect.Parameter.empty, None) or isinstance(parameter.default, int)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"The architecture file {path} does not exist. Check the path given to --arch.")
    # Prefix the module name: a stem such as "test" or "model" could shadow an installed module.
    spec = importlib.util.spec_from_file_location(f"slimc_arch_{path.stem.replace('.', '_')}", path.resolve())
    assert spec is not None and spec.loader is not None
    python_module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(python_module)
    return python_module


def _create_unknown_model_error(library: str, name: str, known_names: list[str]) -> InputError:
    close_matches = difflib.get_close_matches(name.lower(), known_names)
    hint = (
        f"Did you mean {' or '.join(close_matches)}?"
        if close_matches
        else f"{library}'s list_models() gives the names."
    )
    return InputError(f"{library} has no model named {name!r}. {hint}")


@contextmanager
def _wrap_build_errors(label: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"Building --arch {label} failed ({summarize_exception(error)}). "
            "It must import cleanly and build the model with "
            "no arguments but the class and channel counts; wrap anything else in a function of your own."
        ) from error


@contextmanager
def _wrap_download_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(
            f"Could not get the pretrained weights of {name} ({summarize_exception(error)}). "
            f"Check the name and the network, or give a weights file with --arch {name}."
        ) from error
