from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from slimc.targets.cost_model.onnx_builder import OnnxGraphBuilder, Value
from slimc.targets.runtime import agent
from slimc.targets.runtime.sessions import (
    convert_activations_to_uint8,
    open_evaluation_session,
    open_session,
    optimize_graph,
)
from slimc.targets.spec import resolve_target
from tests.helpers.qdq_models import HOST, IMAGE, build_classifier

ARM = resolve_target("arm64")


def count_fused_ops(model, target):
    return Counter(node.op_type for node in optimize_graph(model, target).graph.node)


@pytest.mark.parametrize("name", ["x86-64", "arm64"])
def test_optimize_graph_fuses_as_on_target(name):
    target = resolve_target(name)
    ops = count_fused_ops(build_classifier(target), target)
    assert (ops["QLinearConv"], ops["QLinearAdd"], ops["QGemm"], ops["Conv"]) == (3, 1, 1, 0)


def test_uint8_conversion_enables_fusion_on_x86():
    x86, model = resolve_target("x86-64"), build_classifier(ARM)
    assert count_fused_ops(model, x86)["QLinearConv"] < 3
    assert (
        count_fused_ops(convert_activations_to_uint8(onnx.load_from_string(model)).SerializeToString(), x86)[
            "QLinearConv"
        ]
        == 3
    )


def test_evaluation_session_preserves_raw_int8_operators():
    builder = OnnxGraphBuilder(ARM)
    x = builder.add_conv(builder.quantize(builder.add_input(1, 3, 32, 32)), 16, 3)
    x = builder.add_raw_op("Clip", x, builder.add_constant(np.array(-20, np.int8)))
    table = builder.add_constant(np.random.default_rng(0).integers(-128, 128, 256, np.int8))
    looked_up = Value(
        builder.add_node("Gather", [table, builder.add_node("Cast", [x.name], to=TensorProto.INT32)]), x.shape, True
    )
    offset = Value(builder.add_constant(np.array(-7, np.int8)), (), True)
    model = builder.build_model(builder.add_qdq_op("Add", looked_up, offset)).SerializeToString()

    options = agent.create_session_options(1)
    options.add_session_config_entry("session.qdqisint8allowed", "1")
    (expected,), (actual,) = (
        agent.create_session(model, options).run(None, IMAGE),
        open_evaluation_session(model, ARM).run(None, IMAGE),
    )
    assert actual.dtype == np.int8
    assert len(np.unique(expected)) > 50
    np.testing.assert_array_equal(actual, expected)


def test_evaluation_session_for_host_matches_default_session():
    model = build_classifier()
    np.testing.assert_array_equal(
        open_evaluation_session(model, HOST).run(None, IMAGE)[1], open_session(model).run(None, IMAGE)[1]
    )
