"""Validation that the graph of an exported program contains no executable code.

PyTorch's loader evaluates size expressions, imports the types in tree specs and inserts names into generated source.
Every string must therefore match the allowlist for its JSON key.
"""

import ast
import json
import re
from typing import Any

import torch

from slimc.frontend.safe_deserialization import UntrustedCodeError

_SAFE_NAME = re.compile(r"(?!(.*\.)?__\w+__(\.|$))[\w .+-]*", re.ASCII)
_OPERATOR = re.compile(r"torch\.ops\.(aten|prims|torchvision)\.(?!from_file\.|save\.)(\w+)\.(\w+)", re.ASCII)
_SIZE_OPERATOR = re.compile(
    r"_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|eq|ne|lt|le|gt|ge|and_|or_|lshift|rshift)"
    r"|math\.(trunc|floor|ceil)|torch\._?sym_(int|float|ite|max|min|not|sqrt)"
    r"|torch\.ops\.higher_order\.(cond|wrap_with_set_grad_enabled|wrap_with_autocast)"
)
_SIZE_IDENTIFIER = re.compile(
    r"[a-z]{1,2}\d+|true|false|oo|Symbol|Integer|Rational|Float|Add|Mul|Pow|Mod|Max|Min|Abs|floor|ceiling|And|Or|Not"
    r"|Eq|Ne|Equality|Unequality|(Strict)?(Less|Greater)Than|(Floor|Ceil|Clean|IntTrue|FloatTrue)Div|PythonMod"
    r"|(Trunc|Floor|Ceil|Round)ToInt|(Trunc)?ToFloat|PowByNatural|FloatPow"
)
_SIZE_STRING_LITERAL = re.compile(r"[a-z]{1,2}\d+|-?[\d.]+(e[+-]?\d+)?")
_SIZE_SYNTAX = (ast.Expression, ast.Call, ast.keyword, ast.Load, ast.UnaryOp, ast.USub, ast.BinOp, ast.operator)
_CONTAINERS = (None, "builtins.tuple", "builtins.list", "builtins.dict", "collections.OrderedDict")
_KEPT_METADATA = ("stack_trace", "nn_module_stack", "torch_fn")  # shown in messages, never run


def sanitize_program_json(value: Any, key: str = "") -> Any:
    """Return the JSON `value` without source code. Raise `UntrustedCodeError` if the program requires code."""
    if key == "guards_code":
        return []
    if key == "metadata":
        return {name: str(text) for name, text in value.items() if name in _KEPT_METADATA}
    if key in ("custom_obj", "as_custom_obj") or (key == "use_pickle" and value):
        raise UntrustedCodeError("a pickled object")
    if isinstance(value, dict):
        return {_validate_name(name): sanitize_program_json(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [sanitize_program_json(item, key) for item in value]
    if not isinstance(value, str) or key in ("as_string", "as_strings"):  # arguments are written out with repr()
        return value
    if key in ("target", "as_operator"):
        _check_operator(value)
    elif key == "expr_str":
        _check_size_expression(value)
    elif key in ("in_spec", "out_spec"):
        _check_tree_spec(json.loads(value)[1])
    else:
        _validate_name(value)
    return value


def _validate_name(name: str) -> str:
    if not _SAFE_NAME.fullmatch(name):
        raise UntrustedCodeError(f"the name {name[:60]!r} as source code")
    return name


def _check_operator(target: str) -> None:
    if match := _OPERATOR.fullmatch(target):
        if match[1] == "torchvision":
            import torchvision  # noqa: F401 - registers its operators
        packet = getattr(getattr(torch.ops, match[1]), match[2], None)
        if isinstance(getattr(packet, match[3], None), torch._ops.OpOverload):
            return
    if not _SIZE_OPERATOR.fullmatch(target):
        raise UntrustedCodeError(f"the operator {target[:80]}")


def _check_size_expression(expression: str) -> None:
    for node in ast.walk(ast.parse(expression, mode="eval")):
        if isinstance(node, ast.Name):
            is_safe = bool(_SIZE_IDENTIFIER.fullmatch(node.id))
        elif isinstance(node, ast.Constant):  # sympy evaluates string arguments too
            is_safe = isinstance(node.value, int | float) or bool(_SIZE_STRING_LITERAL.fullmatch(str(node.value)))
        else:
            is_safe = isinstance(node, _SIZE_SYNTAX)
        if not is_safe:
            raise UntrustedCodeError(f"the size expression {expression[:60]!r}")


def _check_tree_spec(tree: dict[str, Any]) -> None:
    if tree["type"] not in _CONTAINERS:
        raise UntrustedCodeError(f"the container {str(tree['type'])[:60]}")
    keys = tree["context"]
    for key in (json.loads(keys) if isinstance(keys, str) else keys) or ():
        _validate_name(str(key))
    for child in tree["children_spec"]:
        _check_tree_spec(child)
