"""Conversion rules from ATen operators to the IR. Importing this package populates `RULES`."""

from slimc.frontend.rules import elementwise, layers, matmul, movement, reductions
from slimc.frontend.rules.registry import RULES

__all__ = ["RULES", "elementwise", "layers", "matmul", "movement", "reductions"]
