"""Quantizer (QDQ) insertion, based on each operator's `Precision`.

Convolutions and matrix products run on integers. Another operator does so only if its inputs are already in 8 bits and
a consumer requires 8 bits. Operators after the last layer therefore stay in float, and outputs of different kinds, such
as boxes and scores, never share a scale.
"""

import math
from collections.abc import Collection

from torch import nn
from torch.fx import Node

from slimc.ir.graph import Graph
from slimc.ir.nodes import get_constant, get_first_input, get_module, get_operands, get_qualified_name, get_shape
from slimc.ir.ops import Precision, elementwise, get_op
from slimc.ir.ops.layers import is_depthwise
from slimc.ir.quantization import (
    INTEGER_LAYERS,
    FakeQuantize,
    get_last_fused_node,
    preserves_quant_params,
    update_input_scales,
)
from slimc.passes.rewrites.layers import get_bias, rebuild_layer

_MASK_THRESHOLD = -50.0


class _QuantizationPlan:
    def __init__(self, graph: Graph, float_layers: Collection[str]) -> None:
        self.compute_nodes: set[Node] = set()
        optional_nodes: set[Node] = set()
        for node in graph.nodes:
            op = get_op(node)
            if (
                op is not None
                and graph.implementations.get(op.name) != "float"
                and get_qualified_name(node) not in float_layers
            ):
                if op.precision is Precision.INTEGER:
                    self.compute_nodes.add(node)
                elif (
                    op.precision is Precision.INTEGER_IF_QUANTIZED and not _is_mask_addition(node)
                ) or graph.implementations.get(op.name) == "table":
                    optional_nodes.add(node)

        available: set[Node] = set()  # tensors available in 8 bits without an extra operator
        for node in graph.nodes[:-1]:
            if node in self.compute_nodes or (
                node in optional_nodes and _find_largest_operands(node) and _find_largest_operands(node) <= available
            ):
                available |= {node, get_last_fused_node(node)}
            elif node in optional_nodes:
                optional_nodes.remove(node)
            if (
                preserves_quant_params(node) and get_first_input(node) in available
            ) or self.compute_nodes & node.users.keys():
                available.add(node)

        self.int8_required: set[Node] = set()
        self.integer_nodes = set(self.compute_nodes)
        for node in reversed(graph.nodes[:-1]):
            if node in optional_nodes and get_last_fused_node(node) in self.int8_required:
                self.integer_nodes.add(node)
            if node in self.integer_nodes:
                self.int8_required.update(get_operands(node))
            elif (
                node in self.int8_required
                and preserves_quant_params(node)
                and (get_first_input(node) in available or self._should_hoist_quantizer(node))
            ):
                self.int8_required.add(get_first_input(node))
        # A Gemm or MatMul may have a float output. A convolution's output must be quantized.
        ends = ((node, get_last_fused_node(node)) for node in self.integer_nodes)
        self.quantized_outputs = {
            end for node, end in ends if isinstance(get_module(node), nn.Conv2d) or end in self.int8_required
        }

    def _should_hoist_quantizer(self, node: Node) -> bool:
        """Return whether to quantize before the data-movement `node`, which saves bytes if no precision is lost."""
        discards_values = node.target is elementwise.relu or math.prod(get_shape(node)) < math.prod(
            get_shape(get_first_input(node))
        )
        return not discards_values and all(
            user in self.integer_nodes or user in self.int8_required for user in node.users
        )


def _is_mask_addition(node: Node) -> bool:
    """Return whether `node` adds an attention mask, whose range would leave no resolution for the scores."""
    tensor = get_constant(node.args[1]) if node.target is elementwise.add else None
    return tensor is not None and float(tensor.detach().min()) <= _MASK_THRESHOLD


def _find_largest_operands(node: Node) -> set[Node]:
    """Return the largest non-constant operands. Smaller ones, such as a gate, are cheap to quantize."""
    computed = [x for x in get_operands(node) if get_constant(x) is None]
    largest = max((math.prod(get_shape(x)) for x in computed), default=0)
    return {x for x in computed if math.prod(get_shape(x)) == largest}


def find_quantized_values(graph: Graph, float_layers: Collection[str] = ()) -> set[Node]:
    """Return the nodes whose outputs are computed and then rounded to 8 bits."""
    plan = _QuantizationPlan(graph, float_layers)
    return plan.quantized_outputs | {
        node for node in plan.int8_required if not preserves_quant_params(node) and get_last_fused_node(node) is node
    }


def insert_quantizers(graph: Graph, weight_limit: int, float_layers: Collection[str] = ()) -> Graph:
    """Insert quantizers into a folded `graph` in place. Their parameters are placeholders until calibration."""
    plan = _QuantizationPlan(graph, float_layers)
    quantized_outputs = plan.quantized_outputs
    quantized_nodes: set[Node] = set()
    for node in graph.nodes[:-1]:
        if node in plan.compute_nodes and (module := get_module(node)) is not None:
            integer_layer = rebuild_layer(module, module.weight, get_bias(module), INTEGER_LAYERS[type(module)])
            integer_layer.weight_limit = (
                127 if is_depthwise(module) and module.weight.shape[0] == module.groups else weight_limit
            )
            graph.set_module(node, integer_layer)
        if node not in quantized_outputs and preserves_quant_params(node) and get_first_input(node) in quantized_nodes:
            quantized_nodes.add(node)
        elif node in quantized_outputs or node in plan.int8_required:
            if node not in quantized_outputs and get_last_fused_node(node) in quantized_outputs:
                continue
            users = [
                user
                for user in node.users
                if node in quantized_outputs
                or user in plan.integer_nodes
                or (user in plan.int8_required and preserves_quant_params(user) and get_first_input(user) is node)
            ]
            quantizer = graph.insert_node(node, FakeQuantize(), node, name=f"quantizers.{node.name}")
            for user in users:
                user.replace_input_with(node, quantizer)
            quantized_nodes.add(quantizer)
    update_input_scales(graph.recompile_and_infer_shapes())
    return graph
