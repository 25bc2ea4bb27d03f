import json
from pathlib import Path

import onnx
import pytest
from onnx import TensorProto, helper

from slimc.bench.shapes import ShapedModel
from slimc.errors import InputError


def build_model(*shapes, element_type=TensorProto.FLOAT, element_count=None):
    """Build a model that copies each input, or flattens it to `element_count` values and so fails at any other size."""
    inputs = [helper.make_tensor_value_info(f"x{index}", element_type, shape) for index, shape in enumerate(shapes)]
    outputs = [helper.make_tensor_value_info(f"{value.name}/out", element_type, None) for value in inputs]
    constants = [helper.make_tensor("shape", TensorProto.INT64, [1], [element_count])] if element_count else []
    op, operands = ("Reshape", ["shape"]) if element_count else ("Identity", [])
    nodes = [helper.make_node(op, [x.name, *operands], [y.name]) for x, y in zip(inputs, outputs, strict=True)]
    graph = helper.make_graph(nodes, "copy", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        (["N", 3, 8, 8], (1, 3, 8, 8)),
        ([None, 4], (1, 4)),
        ([-1, 4], (1, 4)),
        ([20, "batch_size", 4], (20, 1, 4)),
        ([], ()),
    ],
)
def test_resolve_with_symbolic_batch_defaults_to_1(declared, expected):
    assert ShapedModel.resolve(build_model(declared), (), "m").shapes == {"x0": expected}


@pytest.mark.parametrize(
    "declared", [["N", 3, "H", "W"], [1, 3, 8, -1], [1, None], ["seq", 1, 80], ["s0", "batch", 80], ["s0"], None]
)
def test_resolve_with_other_symbolic_size_raises_input_error(declared):
    with pytest.raises(InputError, match=r"Input 'x1'.*--input-shape"):
        ShapedModel.resolve(build_model([1, 4], declared), (), "m")


@pytest.mark.parametrize("requested", [[(1, 4, 8, 8)], [(3, 8, 8)], [(1, 3, 8, 8)] * 2])
def test_resolve_with_incompatible_request_raises_input_error(requested):
    with pytest.raises(InputError, match="--input-shape"):
        ShapedModel.resolve(build_model(["N", 3, "H", "W"]), requested, "m")


def test_has_same_shapes_equates_only_uint8_frames_with_nchw():
    frames, nhwc, nchw = (
        ShapedModel.resolve(build_model(shape, element_type=element_type), (), "m")
        for shape, element_type in [
            ([1, 8, 6, 3], TensorProto.UINT8),
            ([1, 8, 6, 3], TensorProto.FLOAT),
            ([1, 3, 8, 6], TensorProto.FLOAT),
        ]
    )
    assert (frames.has_same_shapes(nchw), nhwc.has_same_shapes(nchw)) == (True, False)


def test_bench_times_and_profiles_at_requested_shape(run_cli):
    Path("m.onnx").write_bytes(build_model(["N", 3, "H", "W"], element_count=3 * 8 * 6))
    Path("suite.toml").write_text('format = 1\n[[case]]\nmodel = "m.onnx"\ninput_shapes = [[1, 3, 8, 6]]\n')
    assert run_cli("bench", "m.onnx", "--latency-ms", 1e5)[0] == 2
    assert run_cli("bench", "m.onnx", "--input-shape", "1,3,0,6")[0] == 2
    options = ("--max-seconds", 0, "--json", "out.json", "--save-baseline", "base")
    for arguments in (("m.onnx", "--input-shape", "1x3x8x6", "--against", "m.onnx"), ("suite.toml",)):
        status, text = run_cli("bench", *arguments, *options)
        assert (status, "inputs: x0 1x3x8x6" in text) == (0, True)
        assert json.loads(Path("out.json").read_text())["cases"][0]["input_shapes"] == {"x0": [1, 3, 8, 6]}


def test_bench_with_different_reference_shape_exits_2(run_cli):
    Path("small.onnx").write_bytes(build_model([1, 3, 8, 8]))
    Path("large.onnx").write_bytes(build_model([1, 3, 16, 16]))
    assert run_cli("bench", "large.onnx", "--max-seconds", 0, "--save-baseline", "base")[0] == 0
    results = [
        run_cli("bench", "small.onnx", *flags) for flags in (("--against", "large.onnx"), ("--baseline", "base"))
    ]
    next(Path("base").glob("*.onnx")).unlink()
    results.append(run_cli("bench", "small.onnx", "--baseline", "base"))
    for status, text in results:
        assert (status, "1x3x8x8" in text, "1x3x16x16" in text) == (2, True, True)


def test_stored_baseline_without_shapes_applies_only_to_declared_shapes(run_cli):
    onnx.save(onnx.load_from_string(build_model(["N", 4])), "m.onnx")
    run_cli("bench", "m.onnx", "--max-seconds", 0, "--save-baseline", "base")
    index = json.loads(Path("base/baseline.json").read_text())
    del index["cases"]["m.onnx"]["input_shapes"]
    Path("base/baseline.json").write_text(json.dumps(index))
    next(Path("base").glob("*.onnx")).unlink()
    arguments = ("bench", "m.onnx", "--baseline", "base", "--max-seconds", 0)
    assert "stored timings" in run_cli(*arguments)[1]
    assert "records no input shapes" in run_cli(*arguments, "--input-shape", "8,4")[1]
