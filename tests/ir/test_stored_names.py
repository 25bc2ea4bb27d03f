"""The names stored in student.json. Changing one makes existing output directories unloadable."""

import inspect
from dataclasses import fields

from slimc.ir.detector import Detector
from slimc.ir.graph import Signature
from slimc.ir.ops import OPS
from slimc.ir.quantization import INTEGER_LAYERS, FakeQuantize

KEYWORDS_BY_OPERATOR = {
    "abs": [],
    "adaptive_pool": ["size"],
    "add": [],
    "amax": ["axes"],
    "anchor_rows": ["grid", "anchors"],
    "avg_pool": ["kernel", "stride", "padding", "ceil", "count_padding"],
    "batched": [],
    "call": ["op", "arguments", "result"],
    "clamp": ["low", "high"],
    "concat": ["axis"],
    "cos": [],
    "distance_boxes": ["extent"],
    "div": [],
    "elu": ["alpha"],
    "erf": [],
    "exp": [],
    "expand": ["sizes"],
    "gelu": ["approximate"],
    "global_pool": [],
    "hardswish": [],
    "leaky_relu": ["alpha"],
    "log": [],
    "log_softmax": ["axis"],
    "matmul": [],
    "max_pool": ["kernel", "stride", "padding", "ceil"],
    "maximum": [],
    "mean": ["axes"],
    "minimum": [],
    "mish": [],
    "mul": [],
    "narrow": ["axis", "start", "stop", "step"],
    "neg": [],
    "offset_boxes": ["extent", "sizes", "divisors", "most_growth", "image"],
    "pad": ["pads", "mode", "value"],
    "permute": ["order"],
    "pixel_shuffle": ["factor"],
    "power": ["exponent"],
    "ramp": ["reach"],
    "reciprocal": [],
    "recur": ["kind"],
    "relu": [],
    "reshape": ["sizes"],
    "resize": ["size", "mode", "align_corners"],
    "resize_nearest": ["size"],
    "scale": ["factor"],
    "selu": [],
    "sigmoid": [],
    "silu": [],
    "sin": [],
    "softmax": ["axis"],
    "softplus": [],
    "space_to_depth": ["factor"],
    "sqrt": [],
    "sub": [],
    "take": ["axis", "indices"],
    "tanh": [],
    "total": ["axes"],
}
LAYER_NAMES = {
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv2d",
    "ConvTranspose2d",
    "FrozenBatchNorm1d",
    "FrozenBatchNorm2d",
    "FrozenBatchNorm3d",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "PReLU",
}


def list_keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


def test_operator_and_keyword_names_are_unchanged():
    assert {key.__name__: list_keywords(key) for key in OPS if not isinstance(key, type)} == KEYWORDS_BY_OPERATOR


def test_layer_names_are_unchanged():
    float_keys = OPS.keys() - {FakeQuantize, *INTEGER_LAYERS.values()}  # only float graphs are stored
    assert {key.__name__ for key in float_keys if isinstance(key, type)} == LAYER_NAMES


def test_signature_fields_are_unchanged():
    assert [field.name for field in fields(Signature)] == [
        "input_names",
        "input_shapes",
        "output_names",
        "output_layout",
        "fixes_batch",
        "detector",
        "metadata",
    ]


def test_detector_fields_are_unchanged():
    assert [field.name for field in fields(Detector)] == [
        "layout",
        "score_threshold",
        "iou_threshold",
        "candidates",
        "most_detections",
    ]
