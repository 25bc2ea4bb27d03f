"""The IR: an `fx.GraphModule` in normal form, and the signature of its inputs and outputs.

Layers with weights are standard `torch.nn` modules under their original names. Every other operator is a function
registered in `slimc.ir.ops`, with tensors as positional arguments and plain values as keyword arguments. Each node
produces one tensor.
"""

import copy
import keyword
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from slimc.ir.detector import Detector
from slimc.ir.nodes import Observer, Shape, get_module, get_shape


@dataclass(frozen=True)
class Signature:
    """The inputs and outputs of the original model. The field names are stored in student.json."""

    input_names: tuple[str, ...]
    input_shapes: tuple[Shape, ...]  # at batch size 1
    output_names: tuple[str, ...]
    output_layout: Any  # the nesting of dicts and lists that `forward` returns, with an output's index at each leaf
    fixes_batch: bool = False  # the original model supports only one batch size
    detector: Detector | None = None
    metadata: tuple[tuple[str, str], ...] = ()  # key-value pairs that the model's own tooling reads from the ONNX file


@dataclass(frozen=True)
class Provenance:
    """The graphs that earlier passes hand to later ones. It is neither stored nor fingerprinted."""

    student: Graph | None = None  # of a quantized graph: the float graph that was calibrated
    unpruned: Graph | None = None  # the graph before any weights were zeroed
    fallbacks: tuple[Graph, ...] = ()  # float candidates within the accuracy limit, slowest first
    shallower_cuts: tuple[Callable[[], Graph], ...] = ()  # replacements for the last pruning step, deepest first

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Provenance, ()  # other ranks only train, so they receive none of it


@dataclass(eq=False)
class Graph:
    """A model in the IR. It is in eval mode outside the training loop.

    A pass edits a `copy()` and then calls `recompile_and_infer_shapes()`.
    """

    module: fx.GraphModule
    signature: Signature
    implementations: dict[str, str] = field(default_factory=dict)  # operator implementations of the int8 model
    history: tuple[dict[str, Any], ...] = ()  # the applied passes, with every option resolved
    provenance: Provenance = field(default=Provenance(), repr=False)
    _shared_calls: list[Node] = field(init=False, repr=False)  # never grows: new layers are not shared

    def __post_init__(self) -> None:
        calls = self.module.graph.find_nodes(op="call_module")
        counts = Counter(call.target for call in calls)
        self._shared_calls = [call for call in calls if counts[call.target] > 1]

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.module(*inputs)

    @property
    def nodes(self) -> list[Node]:
        return list(self.module.graph.nodes)

    @property
    def inputs(self) -> list[Node]:
        return self.module.graph.find_nodes(op="placeholder")

    @property
    def outputs(self) -> list[Node]:
        return list(self.module.graph.find_nodes(op="output")[0].args[0])

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.module.parameters())

    def find_module_nodes(self, *module_types: type) -> list[Node]:
        return [node for node in self.nodes if isinstance(get_module(node), module_types)]

    def find_function_nodes(self, *functions: Callable[..., Tensor]) -> list[Node]:
        return [node for node in self.nodes if node.target in functions]

    def copy(self) -> Graph:
        return Graph(
            copy.deepcopy(self.module), self.signature, dict(self.implementations), self.history, self.provenance
        )

    def with_provenance(self, **changes: Any) -> Graph:
        """Return a graph that shares this one's module, with the given `Provenance` fields replaced."""
        return replace(self, provenance=replace(self.provenance, **changes))

    def run_with_observer(self, inputs: Sequence[Tensor], observe: Callable[[Node, Any], Any]) -> tuple[Tensor, ...]:
        return Observer(self.module, observe).run(*inputs)

    def recompile_and_infer_shapes(self) -> Graph:
        """Remove dead nodes, regenerate `forward`, and record each node's shape and dtype."""
        for node in reversed(self.nodes):
            if not node.users and node.op not in ("placeholder", "output"):
                self.module.graph.erase_node(node)
        self.module = fx.GraphModule(self.module, self.module.graph).eval()  # copies only the referenced attributes

        def record_metadata(node: Node, value: Tensor) -> None:
            node.meta.update(shape=tuple(value.shape), dtype=value.dtype)
            node.meta.pop("batch_axes", None)

        with torch.no_grad():
            self.run_with_observer([torch.zeros(size) for size in self.signature.input_shapes], record_metadata)
        return self

    def mark_batch_axes(self) -> None:
        """Record in `meta["batch_axes"]` which axes of each node depend on the batch size."""

        def record_metadata(node: Node, value: Tensor) -> None:
            node.meta["batch_axes"] = tuple(
                batch_2_size != batch_1_size
                for batch_2_size, batch_1_size in zip(value.shape, get_shape(node), strict=True)
            )

        with torch.no_grad():
            self.run_with_observer([torch.zeros(2, *size[1:]) for size in self.signature.input_shapes], record_metadata)

    def insert_node(self, after: Node, target: Any, *arguments: Any, name: str | None = None, **kwargs: Any) -> Node:
        """Insert a node directly after `after`. `target` is a function or new module to call, or a tensor to read."""
        graph = self.module.graph
        with graph.inserting_after(self.inputs[-1] if after.op == "placeholder" else after):
            if isinstance(target, nn.Module):
                node = graph.call_module(self.register_attribute(name or after.name, target), arguments)
            elif isinstance(target, Tensor):
                node = graph.create_node("get_attr", self.register_attribute(name or after.name, target))
                node.meta["shape"] = tuple(target.shape)
            else:
                node = graph.create_node("call_function", target, arguments, kwargs, name)
        neighbor = next((x for x in arguments if isinstance(x, Node)), after)
        node.meta.update(scope=neighbor.meta.get("scope"), origin=neighbor.meta.get("origin", neighbor.name))
        return node

    def insert_on_output(
        self, after: Node, target: Any, *arguments: Any, name: str | None = None, **kwargs: Any
    ) -> Node:
        """Insert a node that takes `after` as its first input and replaces it in all other users."""
        node = self.insert_node(after, target, after, *arguments, name=name, **kwargs)
        after.replace_all_uses_with(node, delete_user_cb=lambda user: user is not node)
        node.meta.update(after.meta)
        return node

    def is_shared(self, node: Node) -> bool:
        """Return whether another node calls the same module as `node`."""
        return sum(call.target == node.target and not call._erased for call in self._shared_calls) > 1

    def set_module(self, node: Node, module: nn.Module) -> None:
        """Make `node` call `module`. Other calls of a shared module keep the previous one."""
        if self.is_shared(node):
            node.target = self.register_attribute(str(node.target), module)
        else:
            self.module.set_submodule(str(node.target), module)

    def register_attribute(self, name: str, value: nn.Module | Tensor) -> str:
        return register_attribute(self.module, name, value)


def register_attribute(root: nn.Module, name: str, value: nn.Module | Tensor) -> str:
    """Register `value` on `root` and return its path: `name`, adjusted to be unique and valid in generated source."""
    *parent_names, leaf = (_sanitize_name(part) for part in name.split("."))
    owner, path = root, []
    for parent_name in parent_names:
        while hasattr(owner, parent_name) and type(getattr(owner, parent_name)) is not nn.Module:
            parent_name += "_"
        if not hasattr(owner, parent_name):
            owner.add_module(parent_name, nn.Module())
        owner = getattr(owner, parent_name)
        path.append(parent_name)
    unique_name, count = leaf, 0
    while hasattr(owner, unique_name):
        count += 1
        unique_name = f"{leaf}_{count}"
    if isinstance(value, nn.Module | nn.Parameter):
        setattr(owner, unique_name, value)
    else:
        owner.register_buffer(unique_name, value)
    return ".".join([*path, unique_name])


def _sanitize_name(part: str) -> str:
    part = re.sub(r"[\"'\\\x00-\x1f]", "_", part) or "_"
    reserved = keyword.iskeyword(part) or part == "meta" or hasattr(fx.GraphModule, part)
    return f"{part}_" if reserved else part


def is_feature_map(node: Node) -> bool:
    return len(get_shape(node)) == 4
