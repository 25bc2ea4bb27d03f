"""Parsing and serialization of plans: named plans, TOML files and Python lists."""

import difflib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, get_type_hints

import tomli_w
from pydantic import Field, TypeAdapter, ValidationError

from slimc.errors import InputError
from slimc.passes.base import PASSES, Pass, check_order
from slimc.utils.files import StrictModel, read_document

NAMED_PLANS_DIRECTORY = Path(__file__).parent / "plans"
MAX_PASSES = 1000
PassList = str | Path | Sequence[Pass | str | Mapping[str, Any]]


class PlanFile(StrictModel):
    format: Literal[1] = 1
    description: str = ""
    passes: list[dict[str, Any]] = Field(max_length=MAX_PASSES)


def list_plan_names() -> list[str]:
    return sorted(path.stem for path in NAMED_PLANS_DIRECTORY.glob("*.toml"))


def read_plan(name_or_path: str | Path) -> PlanFile:
    path = Path(name_or_path).expanduser()
    if name_or_path in list_plan_names():
        path = NAMED_PLANS_DIRECTORY / f"{name_or_path}.toml"
    elif not path.suffix and not path.is_file():
        raise _create_unknown_name_error("plan", str(name_or_path), list_plan_names())
    return read_document(path, PlanFile, "plan", "TOML")


def resolve_passes(plan: PassList) -> list[Pass]:
    """Instantiate the passes of `plan` and validate their order."""
    entries = read_plan(plan).passes if isinstance(plan, str | Path) else plan
    passes = [entry if isinstance(entry, Pass) else _make_pass(entry) for entry in entries]
    check_order(passes)
    return passes


def _make_pass(entry: str | Mapping[str, Any]) -> Pass:
    if not isinstance(entry, str | Mapping):
        raise InputError(f"The plan lists {entry!r}. Give each pass as a name, a dict with its name, or an instance.")
    options: dict[str, Any] = {"name": entry} if isinstance(entry, str) else dict(entry)
    if "name" not in options:
        raise InputError(f'A pass in the plan has no name. Add one, such as name = "calibrate", to {options}.')
    if (name := str(options.pop("name"))) not in PASSES:
        raise _create_unknown_name_error("pass", name, PASSES)
    pass_class = PASSES[name]
    types = get_type_hints(pass_class)
    for key, value in options.items():
        if key not in (known := [field.name for field in fields(pass_class)]):
            raise _create_unknown_name_error(f"option of {name}", key, known)
        if isinstance(types[key], type) and issubclass(types[key], Pass):
            options[key] = _make_inner_pass(types[key], value, f"In pass {name}, {key}")
            continue
        try:
            options[key] = TypeAdapter(types[key], config={"arbitrary_types_allowed": True}).validate_python(value)
        except ValidationError as error:
            raise InputError(f"In pass {name}, {key} = {value!r} is wrong. {error.errors()[0]['msg']}.") from error
    try:
        return pass_class(**options)
    except TypeError as error:
        raise InputError(f"Pass {name} lacks an option: {error}.") from error


def _make_inner_pass(pass_class: type[Pass], value: Any, location: str) -> Pass:
    inner = _make_pass({"name": pass_class.name, **value}) if isinstance(value, Mapping) else value
    if not isinstance(inner, pass_class):
        raise InputError(f"{location} must be a table with options of {pass_class.name}.")
    return inner


def _create_unknown_name_error(category: str, name: str, known: Collection[str]) -> InputError:
    nearest = difflib.get_close_matches(name.lower(), known, n=1)
    hint = f"Did you mean '{nearest[0]}'?" if nearest else f"The choices are: {', '.join(known) or 'none'}."
    return InputError(f"Unknown {category} '{name}'. {hint}")


def as_toml(passes: Sequence[Mapping[str, Any]], description: str) -> str:
    sections = [tomli_w.dumps({"format": 1, "description": description})]
    for entry in passes:
        tables = {key: value for key, value in entry.items() if isinstance(value, Mapping)}
        scalars = {key: value for key, value in entry.items() if key not in (*tables, "pace")}
        pace = f"pace = {json.dumps(entry['pace'])}\n" if "pace" in entry else ""  # tomli_w writes one number per line
        sections.append(f"[[passes]]\n{tomli_w.dumps(scalars)}{pace}")
        sections += [tomli_w.dumps({"passes": {key: table}}) for key, table in tables.items()]
    return "\n".join(sections)
