"""The operator table. Importing this package registers every operator.

The function names and keyword names of the operators are stored in student.json, so they must not change.
"""

from slimc.ir.ops import decoding, elementwise, layers, movement, opaque, recurrent, reductions, spatial
from slimc.ir.ops.registry import OPS, Op, Precision, get_op

__all__ = [
    "OPS",
    "Op",
    "Precision",
    "decoding",
    "elementwise",
    "get_op",
    "layers",
    "movement",
    "opaque",
    "recurrent",
    "reductions",
    "spatial",
]
