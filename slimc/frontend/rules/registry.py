"""The rules by ATen operator name. A rule that returns None leaves the operator opaque."""

from collections.abc import Callable

from slimc.frontend.converter import Rule

RULES: dict[str, Rule] = {}


def register_rule(*names: str) -> Callable[[Rule], Rule]:
    def register_function(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register_function
