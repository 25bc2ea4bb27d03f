"""click parameter types. Importing them does not import torch."""

import re
from typing import Any

import click


class NumberList(click.ParamType):
    """A list of numbers, written as 1,3,224,224 or 1x3x224x224 or [1, 3, 224, 224]."""

    name = "n,n,..."

    def __init__(self, number_type: type, example: str) -> None:
        self._number_type, self._example = number_type, example

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[Any, ...]:
        try:
            return tuple(map(self._number_type, re.split(r"[\s,xX]+", value.strip("()[], "))))
        except ValueError:
            self.fail(f"'{value}' is not a list of numbers such as {self._example}.", param, ctx)
