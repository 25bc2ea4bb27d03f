"""Capture of models whose result for one sample depends on the rest of the batch.

Such a model is exported at batch size 1, as it is deployed. In its graph, every tensor of a larger batch is the
concatenation along axis 0 of the tensors of the single samples. A scalar has shape (1,) for each sample.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from slimc.frontend.converter import Constant, Converter, Rule, Value
from slimc.ir.nodes import Shape
from slimc.ir.verify import EXACT_TOLERANCE, compute_relative_error, select_sample

_BROADCASTING_OPERATORS = {"add", "sub", "rsub", "mul", "div", "true_divide", "maximum", "minimum"}
_PRUNABLE_REDUCTIONS = {"mean", "sum"}
_SAME_KERNEL_TOLERANCE = 1e-6  # at equal batch sizes, the rounding of a sample does not depend on the others


def create_other_sample(x: Tensor) -> Tensor:
    """Return a tensor like `x` with different values, mean and variance, so that batch statistics differ."""
    return 0.5 * x.flip(-1) + 0.5


@torch.no_grad()
def mixes_samples(run: Callable[..., Sequence[Tensor]], sample: Sequence[Tensor]) -> bool:
    """Return whether the outputs of `run` for `sample`, a batch of 1, depend on other samples or on the batch size."""
    alone, other = run(*sample), list(map(create_other_sample, sample))

    def run_pair(first: Sequence[Tensor], second: Sequence[Tensor]) -> list[list[Tensor]]:
        outputs = run(*map(torch.cat, zip(first, second, strict=True)))
        return [[select_sample(*pair, index) for pair in zip(outputs, alone, strict=True)] for index in range(2)]

    # Both samples are compared, because a maximum or a cumulative sum over the batch changes only one of them.
    mixed, first, second = run_pair(sample, other), run_pair(sample, sample)[0], run_pair(other, other)[1]
    return (
        compute_relative_error([*mixed[0], *mixed[1]], [*first, *second]) > _SAME_KERNEL_TOLERANCE
        or compute_relative_error(first, alone) > 10 * EXACT_TOLERANCE
    )


class PerSampleConverter(Converter):
    """Converts a program of batch size 1, and tests each converted operator on a batch of two samples.

    An operator that fails the test is called once for each sample.
    """

    def __init__(self, program: ExportedProgram, rules: Mapping[str, Rule], sample: Sequence[Tensor]) -> None:
        self._input_samples = [[x, create_other_sample(x)] for x in sample]
        self._samples: dict[Node, list[Tensor]] = {}  # the value of each converted node, for each test sample
        with torch.no_grad():
            super().__init__(program, rules, 1)

    def _read_inputs(self) -> None:
        super()._read_inputs()
        self._samples |= zip(self.graph.find_nodes(op="placeholder"), self._input_samples, strict=True)

    def _get_sizes(self, fake: Tensor) -> Shape:
        return super()._get_sizes(fake) or (-1,)

    def _convert_operator(self, node: Node, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        result = self._apply_rule(node, name, *self._adapt_arguments(node, name, args, kwargs))
        if result and self._record_samples(result):
            return result
        result = self._emit_opaque_call(node, args, kwargs)
        if self._record_samples(result):
            return result
        scalars = [self._values[x] for x in node.all_input_nodes if getattr(x.meta.get("val"), "ndim", None) == 0]
        result = self._emit_opaque_call(node, args, kwargs, per_sample=True, scalars=scalars)
        for value in result if isinstance(result, list) else [result]:
            self._samples[value.node] = self._evaluate_samples(value.node)
        return result

    def _adapt_arguments(
        self, node: Node, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        """Return equivalent arguments that keep axis 0, so that a rule applies and the channels stay prunable."""
        shapes: Any = map_arg(node.args, lambda x: tuple(getattr(x.meta.get("val"), "shape", ())))
        if name in _PRUNABLE_REDUCTIONS and shapes[0][:1] == (1,):
            rank = len(shapes[0])
            axes = args[1] if len(args) > 1 and args[1] else range(rank)
            return (args[0], [axis for axis in axes if axis % rank], False), {}
        if name in _BROADCASTING_OPERATORS:
            rank = len(self.sizes)
            return tuple(
                self.emit_reshape(x, (-1, *(1,) * (rank - len(shape) - 1), *shape))
                if isinstance(x, Value) and len(shape) < rank
                else x
                for x, shape in zip(args, shapes, strict=True)
            ), kwargs
        return args, kwargs

    def _record_samples(self, result: Any) -> bool:
        """Evaluate `result`, and return whether it has the captured shapes and computes each sample independently."""
        fake = self.current_node.meta["val"]
        # A rule may omit the trailing results that are unused.
        pairs = zip(result, fake, strict=False) if isinstance(result, list) else [(result, fake)]
        if isinstance(result, list) != isinstance(fake, list | tuple):
            return False
        for value, expected in pairs:
            if value is None:
                return False
            if isinstance(value, Constant):
                continue
            try:
                samples, batch = self._evaluate_samples(value.node), self._evaluate_node(value.node, torch.cat)
            except RuntimeError, IndexError, ValueError:
                return False
            if samples[0].shape != (tuple(expected.shape) or (1,)):
                return False
            if batch.numel() and not compute_relative_error([batch], [torch.cat(samples)]) <= EXACT_TOLERANCE:
                return False
            self._samples[value.node] = samples
        return True

    def _evaluate_samples(self, node: Node) -> list[Tensor]:
        return [self._evaluate_node(node, itemgetter(index)) for index in range(2)]

    def _evaluate_node(self, node: Node, select: Callable[[list[Tensor]], Tensor]) -> Tensor:
        """Compute `node` from the recorded nodes, whose values are `select(samples)`."""
        if node in self._samples:
            return select(self._samples[node])
        target: Any = attrgetter(node.target)(self.root) if isinstance(node.target, str) else node.target
        if node.op == "get_attr":
            return target
        function = target.eval() if isinstance(target, nn.Module) else target
        return function(*map_arg(node.args, lambda x: self._evaluate_node(x, select)), **node.kwargs)
