"""Conversion of an exported program to the IR: constant folding, then one rule for each ATen operator."""

import json
import logging
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import SymInt, Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from slimc.errors import InputError
from slimc.ir.graph import register_attribute
from slimc.ir.nodes import Shape
from slimc.ir.ops import movement, opaque

logger = logging.getLogger(__name__)

# Operator name -> index of the argument from which it reads only the shape and dtype.
_SHAPE_ONLY = {
    **{name: 0 for fill in ("zeros", "ones", "full", "empty") for name in (f"new_{fill}", f"{fill}_like")},
    **dict.fromkeys(("expand_as", "view_as", "reshape_as", "type_as"), 1),
}


class FunctionalizationRequiredError(Exception):
    """The program mutates an aliased tensor or contains a subgraph, so it must be functionalized first."""


@dataclass(eq=False)
class Constant:
    """A compile-time constant. A constant that is repeated for each sample is stored at batch size 1."""

    tensor: Tensor
    name: str
    trainable: bool
    sizes: Shape


@dataclass(frozen=True)
class Value:
    """A tensor computed at run time. In `sizes`, the batch-dependent axis is -1."""

    node: Node
    sizes: Shape


@dataclass(frozen=True)
class BatchMultiple:
    multiple: int


Operand = Value | Constant
type Rule = Callable[..., Any]  # takes the converter and the ATen arguments; returns None if unsupported


class Converter:
    def __init__(self, program: ExportedProgram, rules: Mapping[str, Rule], batch_size: int) -> None:
        self.graph, self.root = fx.Graph(), nn.Module()
        self._program, self._rules, self._batch_size = program, rules, batch_size
        self._values: dict[Node, Any] = {}
        self._parameters: dict[int, tuple[Tensor, Tensor]] = {}
        self._module_names: dict[Any, str] = {}
        self._attribute_names: dict[Constant, str] = {}
        self._aliases: dict[StorageWeakRef, list[Node]] = defaultdict(list)
        self.dynamic_batch = False
        self._read_inputs()
        for node in program.graph.nodes:
            self.current_node = node
            if node.op == "call_function":
                self._values[node] = self._convert_node(node)
            elif node.op == "get_attr":  # a subgraph, such as an autocast region; functionalization inlines it
                if any(user.target is torch.ops.higher_order.cond for user in node.users):
                    raise InputError("The model branches with torch.cond. Use torch.where, or compile each branch.")
                raise FunctionalizationRequiredError
            if isinstance(value := node.meta.get("val"), Tensor):
                self._aliases[StorageWeakRef(value.untyped_storage())].append(node)
        results = zip(program.graph_signature.output_specs, self.current_node.args[0], strict=True)
        outputs = [self._values[node] for spec, node in results if spec.kind is OutputKind.USER_OUTPUT and node]
        self.graph.output(tuple(self.get_node(self.expand_batch(output)) for output in outputs))

    def build_module(self) -> fx.GraphModule:
        return fx.GraphModule(self.root, self.graph)

    def _read_inputs(self) -> None:
        stored = {**self._program.state_dict, **self._program.constants}
        constants_by_id: dict[int, Constant] = {}
        nodes = self._program.graph.find_nodes(op="placeholder")
        for spec, node in zip(self._program.graph_signature.input_specs, nodes, strict=True):
            if spec.kind is InputKind.USER_INPUT:
                self.dynamic_batch = _is_symbolic(node.meta["val"].shape[0])
                self._values[node] = Value(self.graph.placeholder(node.name), self._get_sizes(node.meta["val"]))
            else:
                tensor = stored[str(spec.target)]
                constant = Constant(tensor.detach(), str(spec.target), spec.kind is InputKind.PARAMETER, tensor.shape)
                self._values[node] = constants_by_id.setdefault(id(tensor), constant)

    def _get_sizes(self, fake: Tensor) -> Shape:
        if not self.dynamic_batch:
            return (-1, *map(self._get_size_hint, fake.shape[1:])) if fake.dim() else ()
        return tuple(-1 if _is_symbolic(size) else int(size) for size in fake.shape)

    def _get_size_hint(self, size: Any) -> int:
        hint: Any = size.node.hint if isinstance(size, SymInt) else size
        return int(hint)

    @property
    def sizes(self) -> Shape:
        """The output sizes of `current_node`."""
        fake = self.current_node.meta["val"]
        return self._get_sizes(fake[0] if isinstance(fake, list | tuple) else fake)

    @property
    def scope(self) -> str:
        stack = list(self.current_node.meta.get("nn_module_stack", {}).values())
        return stack[-1][0] if stack else ""

    def _convert_node(self, node: Node) -> Any:
        fake = node.meta.get("val")
        for size in (s for t in _flatten_arguments(fake) for s in (t.shape if isinstance(t, Tensor) else [t])):
            if isinstance(size, SymInt | torch.SymFloat | torch.SymBool) and size.node.hint is None:
                raise InputError(
                    f"The size of a result depends on the input's values, at {self.scope or 'the model'} "
                    f"({node.target}). Compile the model up to that step, such as a detector without its NMS."
                )
        if isinstance(fake, SymInt):
            return BatchMultiple(self._get_size_hint(fake) // self._batch_size) if _is_symbolic(fake) else int(fake)
        if fake is None or isinstance(fake, torch.SymBool | bool):  # an assertion, or its condition
            return None
        resolved: Any = map_arg((node.args, node.kwargs), self._values.__getitem__)
        args, kwargs = resolved
        if node.target is operator.getitem:
            return args[0][args[1]] if node.users else None
        if not isinstance(node.target, torch._ops.OpOverload):
            raise InputError(
                f"The model computes {node.name} from its batch size, at {self.scope or 'its top level'}. "
                "Make each sample's result independent of the batch."
            )
        name = node.target.overloadpacket.__name__
        if (shape_only_index := _SHAPE_ONLY.get(name)) is not None and isinstance(args[shape_only_index], Value):
            fake_argument = map_arg(node.args, lambda argument: argument.meta["val"])[shape_only_index]
            args = (*args[:shape_only_index], self._create_dummy_constant(fake_argument), *args[shape_only_index + 1 :])
        if not any(isinstance(item, Value) for item in _flatten_arguments((args, kwargs))):
            return self._fold_constants(node, args, kwargs)
        if node.target._schema.is_mutable:
            self._check_no_live_aliases(node)
            name = name.removesuffix("_")
        return self._convert_operator(node, name, args, kwargs)

    def _convert_operator(self, node: Node, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        return self._apply_rule(node, name, args, kwargs) or self._emit_opaque_call(node, args, kwargs)

    def _create_dummy_constant(self, fake: Any) -> Constant:
        sizes = [
            self._get_size_hint(size) // self._batch_size if _is_symbolic(size) else int(size) for size in fake.shape
        ]
        return Constant(torch.empty(sizes, dtype=fake.dtype), "", False, self._get_sizes(fake))

    def _check_no_live_aliases(self, node: Node) -> None:
        aliases = self._aliases[StorageWeakRef(node.meta["val"].untyped_storage())]
        if any(user > node for alias in aliases for user in alias.users):
            raise FunctionalizationRequiredError

    def _apply_rule(self, node: Node, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        computed = [n.meta["val"] for n in node.all_input_nodes if isinstance(self._values[n], Value)]
        all_float = all(t.dtype == torch.float32 for t in [*computed, _flatten_arguments(node.meta["val"])[0]])
        if name not in self._rules or not all_float:
            return None
        schema = node.target._schema  # type: ignore[union-attr]
        remaining_arguments = (kwargs.get(a.name, a.default_value) for a in schema.arguments[len(args) :])
        return self._rules[name](self, *args, *remaining_arguments)

    def _fold_constants(self, node: Node, args: Any, kwargs: Any) -> Any:
        def unwrap_constant(item: Any) -> Any:
            if isinstance(item, BatchMultiple):
                return item.multiple
            return item.tensor if isinstance(item, Constant) else item

        parents = [item for item in _flatten_arguments((args, kwargs)) if isinstance(item, Constant)]
        trainable_names = [parent.name for parent in parents if parent.trainable]
        name = trainable_names[0] if trainable_names else f"{self.scope}.{node.name}".lstrip(".")

        def wrap_constant(tensor: Tensor, fake: Tensor) -> Constant:
            sizes = self._get_sizes(fake) if self.dynamic_batch else tuple(tensor.shape)
            return Constant(tensor, name, bool(trainable_names) and tensor.is_floating_point(), sizes)

        result = node.target(*map_aggregate(args, unwrap_constant), **map_aggregate(kwargs, unwrap_constant))  # type: ignore[operator]
        if isinstance(result, list | tuple):
            return [wrap_constant(*pair) for pair in zip(result, node.meta["val"], strict=True)]
        return wrap_constant(result, node.meta["val"]) if isinstance(result, Tensor) else result

    def _emit_opaque_call(
        self, node: Node, args: Any, kwargs: Any, per_sample: bool = False, scalars: Sequence[Operand] = ()
    ) -> Any:
        """Emit `opaque.call`. With `per_sample`, it runs once for each sample, and passes `scalars` with rank 0."""
        if node.target._schema.is_mutable:  # type: ignore[union-attr]
            raise FunctionalizationRequiredError
        logger.debug("No rule converts %s in scope %r; emitting an opaque call", node.target, self.scope)
        tensors: list[Node] = []

        def encode_argument(item: Any) -> Any:
            if isinstance(item, Value | Constant):
                tensors.append(self.get_node(operand := self.expand_batch(item)))
                if per_sample and isinstance(operand, Value):
                    return {"$sample": len(tensors) - 1, "scalar": item in scalars}
                return {"$tensor": len(tensors) - 1}
            if isinstance(item, BatchMultiple):
                return {"$batch": item.multiple}
            if isinstance(item, torch.dtype | torch.layout | torch.memory_format):
                return {"$torch": str(item).removeprefix("torch.")}
            return {"$device": 0} if isinstance(item, torch.device) else item

        arguments = json.dumps(map_aggregate((args, kwargs), encode_argument))
        if per_sample or "$batch" in arguments:
            tensors.append(self.graph.find_nodes(op="placeholder")[0])
        options: dict[str, Any] = {"op": str(node.target), "arguments": arguments}
        if isinstance(fake := node.meta["val"], Tensor):
            return self.emit_call(opaque.call, *tensors, **options)
        return [
            self.emit_call(opaque.call, *tensors, output_sizes=self._get_sizes(t), result=i, **options)
            for i, t in enumerate(fake)
        ]

    def emit_call(
        self, function: Callable[..., Tensor], *operands: Any, output_sizes: Shape | None = None, **options: Any
    ) -> Value:
        """Add an IR operator. `output_sizes` defaults to the output sizes of `current_node`."""
        name = self.current_node.name.rstrip("_0123456789") if function is opaque.call else function.__name__
        node = self.graph.create_node("call_function", function, tuple(map(self.get_node, operands)), options, name)
        node.meta["scope"] = self.scope
        return Value(node, self.sizes if output_sizes is None else output_sizes)

    def wrap_first_result(self, value: Value | None) -> list[Value] | None:
        """Return `[value]` for a multi-output operator, or None if another output (indices, statistics) is used."""
        if value is None or any(user.users and user.args[1] for user in self.current_node.users):
            return None
        return [value]

    def emit_reshape(self, x: Any, sizes: Shape) -> Any:
        if isinstance(x, Constant):
            return replace(x, tensor=x.tensor.reshape(sizes), sizes=sizes)
        return x if sizes == x.sizes else self.emit_call(movement.reshape, x, output_sizes=sizes, sizes=sizes)

    def emit_permute(self, x: Any, order: tuple[int, ...]) -> Any:
        sizes = tuple(x.sizes[axis] for axis in order)
        if isinstance(x, Constant):
            return replace(x, tensor=x.tensor.permute(order), sizes=sizes)
        return self.emit_call(movement.permute, x, output_sizes=sizes, order=order)

    def expand_batch(self, x: Operand) -> Operand:
        """Repeat a batch-dependent constant for each sample; return any other operand unchanged."""
        if isinstance(x, Value) or -1 not in x.sizes:
            return x
        first_input, axis = self.graph.find_nodes(op="placeholder")[0], x.sizes.index(-1)
        if axis == 0 and len(x.tensor) == 1:
            return self.emit_call(movement.batched, x, first_input, output_sizes=x.sizes)
        copies = self.emit_call(
            movement.batched, replace(x, tensor=x.tensor[None]), first_input, output_sizes=(-1, *x.tensor.shape)
        )
        return self.emit_reshape(
            self.emit_permute(copies, (*range(1, axis + 1), 0, *range(axis + 1, len(copies.sizes)))), x.sizes
        )

    def prepare_broadcast(self, x: Operand) -> Operand:
        """Expand a constant with several rows per sample (as in window attention), which cannot be broadcast."""
        has_rows = isinstance(x, Constant) and -1 in x.sizes and x.tensor.shape[x.sizes.index(-1)] > 1
        return self.expand_batch(x) if has_rows else x

    def create_constant(self, tensor: Tensor) -> Constant:
        return Constant(tensor, f"{self.scope}.{self.current_node.name}".lstrip("."), False, tuple(tensor.shape))

    def get_node(self, item: Any) -> Any:
        if isinstance(item, Constant):
            if item not in self._attribute_names:
                self._attribute_names[item] = register_attribute(
                    self.root, item.name, self._clone_tensor(item.tensor, item.trainable)
                )
            return self.graph.create_node("get_attr", self._attribute_names[item])
        return item.node if isinstance(item, Value) else item

    def _clone_tensor(self, tensor: Tensor, trainable: bool) -> Tensor:
        copy = tensor.clone(memory_format=torch.contiguous_format)
        return nn.Parameter(copy) if trainable else copy

    def emit_module_call(
        self, module: nn.Module, x: Value, output_sizes: Shape | None = None, **tensors: Constant | None
    ) -> Value:
        """Add a call to `module` with `tensors` as its state, preserving shared layers and tied weights."""
        provided = {key: item for key, item in tensors.items() if item is not None}
        identity = (repr(module), *provided.values()) if provided else self.current_node
        if identity not in self._module_names:
            for key, item in provided.items():
                if id(item.tensor) not in self._parameters:
                    is_parameter = isinstance(getattr(module, key), nn.Parameter)
                    self._parameters[id(item.tensor)] = item.tensor, self._clone_tensor(item.tensor, is_parameter)
                setattr(module, key, self._parameters[id(item.tensor)][1])
            name = self.scope or self.current_node.name
            if provided and f"{name}.weight" not in self._program.state_dict:
                name = next(iter(provided.values())).name.removesuffix(".weight").removesuffix("_weight")
            self._module_names[identity] = register_attribute(self.root, name, module)
        return Value(
            self.graph.call_module(self._module_names[identity], (x.node,)),
            self.sizes if output_sizes is None else output_sizes,
        )


def _is_symbolic(size: object) -> bool:
    return isinstance(size, SymInt) and not size.node.expr.is_number


def _flatten_arguments(value: Any) -> list[Any]:
    items: list[Any] = []
    map_aggregate(value, items.append)
    return items
