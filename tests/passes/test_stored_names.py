"""Names that plan.toml stores. Renaming or removing one breaks the plans that users have saved."""

from dataclasses import fields

from slimc.passes import PASSES
from slimc.passes.int8.autotune import IMPLEMENTATION_CHOICES
from slimc.passes.quantization.equalization import _RESTORED_PREFIX

DISTILL_OPTIONS = {
    "steps",
    "rate",
    "most_rate",
    "optimizer",
    "batch_size",
    "temperature",
    "soft_weight",
    "feature_weight",
    "frozen",
    "epochs",
    "patience",
    "first_soft_weight",
    "temperatures",
    "features",
    "class_outputs",
    "losses",
    "always_keep",
    "pace",
}
OPTIONS_BY_PASS = {
    "assistant": {"cache"},
    "calibrate": {"samples", "forms", "float_layers", "equalize"},
    "distill": DISTILL_OPTIONS,
    "fine-tune": DISTILL_OPTIONS | {"original_rate"},
    "lower-resolution": {"size"},
    "prune-channels": {
        "ratio",
        "widths",
        "importance",
        "min_near_zero",
        "refit",
        "default_ratio",
        "threshold",
        "keep",
        "regions",
        "protect",
        "allocation",
        "residual",
    },
    "prune-gradually": {"cut", "recovery", "cuts", "span"},
    "prune-in-rounds": {"cut", "recovery", "first", "step"},
    "prune-weights": {"ratio", "count", "scope", "protect"},
    "qat": DISTILL_OPTIONS,
    "remove-blocks": {"blocks", "count"},
    "remove-gates": {"gates"},
    "rescue": {"most_float_layers"},
    "restate-norms": set(),
    "search": {"levers", "refit"},
    "shrink": set(),
    "sparsity-train": DISTILL_OPTIONS | {"strength", "delay", "rescale"},
    "step-back": {"recovery"},
    "use-relu": {"activations"},
}
IMPLEMENTATIONS = {
    "stem": {"columns", "space-to-depth", "zero-channel", "plain"},
    "widths": {"padded", "plain"},
    "linear": {"conv", "gemm"},
    "conv_transpose": {"shuffle", "float"},
    "upsample": {"gather", "resize"},
    "interpolate": {"bands", "resize"},
    **{name: {"integer", "float"} for name in ("matmul", "softmax")},
    **{name: {"integer", "float", "table"} for name in ("silu", "hardswish", "gelu")},
    **{name: {"float", "table"} for name in ("mish", "elu", "tanh")},
}


def test_builtin_passes_keep_stored_pass_and_option_names():
    builtin = {name: pass_class for name, pass_class in PASSES.items() if pass_class.__module__.startswith("slimc.")}
    actual = {name: {field.name for field in fields(pass_class)} for name, pass_class in builtin.items()}
    assert actual == OPTIONS_BY_PASS


def test_forms_option_keeps_stored_keys_and_values():
    assert {name: set(choice.implementations) for name, choice in IMPLEMENTATION_CHOICES.items()} == IMPLEMENTATIONS


def test_float_layers_option_keeps_stored_prefix_of_restore_operators():
    assert _RESTORED_PREFIX == "restored"
