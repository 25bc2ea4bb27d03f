"""A test case for every ATen operator that has a rule. Each takes a feature map of shape (N, 8, 6, 6)."""

from functools import partial

import torch

aten = torch.ops.aten


def make_constant(*sizes):
    """Return a deterministic tensor of distinct values."""
    return (torch.arange(torch.Size(sizes).numel()) * 2.4).sin().reshape(sizes)


def make_cases(names, *arguments, preprocess=lambda x: x, result_index=None, **options):
    """Return a case per name. `preprocess(x)` is the first argument; callable `arguments` are applied to `x`."""

    def call(name, x):
        result = getattr(aten, name)(preprocess(x), *(a(x) if callable(a) else a for a in arguments), **options)
        return result if result_index is None else result[result_index]

    return [(name, partial(call, name)) for name in names.split()]


def make_positive(x):
    return x.abs() + 0.5


def flip_width(x):
    return x.flip(3)


def flatten_spatial(x):
    return x.flatten(2)


def to_tokens(x):
    return x.flatten(2).mT


def to_vectors(x):
    return x[:, :, 0, 0]


def split_heads(x):
    return x.unflatten(1, (4, 2)).flatten(3).mT


def slice_columns(x):
    return x[..., :2].exp()


def make_recurrent_cases(name, gates, depth, directions):
    widths = [width for width in (8, 5 * directions)[:depth] for _ in range(directions)]
    sizes = [size for width in widths for size in ([gates * 5, width], [gates * 5, 5], [gates * 5], [gates * 5])]
    tensors = [make_constant(*size).roll(shift) / 3 for shift, size in enumerate(sizes)]

    def make_initial_state(x):
        state = x.new_zeros(depth * directions, x.shape[0], 5)
        return [state, state] if name == "lstm" else state

    return make_cases(
        name,
        make_initial_state,
        tensors,
        True,
        depth,
        0.0,
        False,
        directions == 2,
        True,
        preprocess=lambda x: x[..., 0].mT,
        result_index=0,
    )


FILTERS, BIAS = make_constant(8, 8, 3, 3) / 4, make_constant(8)
NORM = BIAS + 2, BIAS, BIAS / 2, BIAS.flip(0) + 1.5
FILTERS_1D, MATRIX, MASK = make_constant(8, 8, 3) / 4, make_constant(8, 8), make_constant(36, 36)

ELEMENTWISE = [
    *make_cases("abs cos erf exp neg selu sin tanh relu relu6 sigmoid silu mish hardswish hardsigmoid softplus square"),
    *make_cases("gelu leaky_relu elu contiguous clone alias detach _to_copy lift_fresh_copy"),
    *make_cases("log reciprocal sqrt rsqrt", preprocess=make_positive),
    *make_cases("gelu", approximate="tanh"),
    *make_cases("dropout feature_dropout alpha_dropout feature_alpha_dropout", 0.5, False),
    *make_cases("to", torch.float32),
    *make_cases("pow", 3),
    *make_cases("clamp clip hardtanh", -0.5, 1.0),
    *make_cases("clamp", 0.25, 1.0),
    *make_cases("clamp_min clamp_max add sub rsub mul div", 0.3),
    *make_cases("mul div", -2),
    *make_cases("add sub rsub mul maximum minimum max type_as", flip_width),
    *make_cases("div true_divide", make_positive),
    *make_cases("add sub rsub mul div", BIAS.view(8, 1, 1) + 2),
    *make_cases("addcmul", flip_width, BIAS.view(8, 1, 1)),
    *make_cases("glu", 1),
]
MOVEMENT = [
    *make_cases("view reshape _unsafe_view", [-1, 2, 4, 36]),
    *make_cases("view_as reshape_as", flatten_spatial),
    *make_cases("flatten unsqueeze", 2),
    *make_cases("unflatten", 1, [4, 2]),
    *make_cases("squeeze", 3, preprocess=lambda x: x[..., :1]),
    *make_cases("permute", [0, 2, -1, 1]),
    *make_cases("transpose swapaxes swapdims movedim moveaxis", 1, 3),
    *make_cases("mT"),
    *make_cases("t", preprocess=lambda x: to_vectors(x).t()),
    *make_cases("slice", 1, 2, -1),
    *make_cases("slice", 2, 1, None, 2),
    *make_cases("select", 2, -1),
    *make_cases("narrow", 1, -4, 4),
    *make_cases("split chunk tensor_split", 3, 1, result_index=1),
    *make_cases("split_with_sizes", [3, 5], 1, result_index=1),
    *make_cases("unbind", 3, result_index=2),
    *make_cases("cat concat concatenate stack", 1, preprocess=lambda x: [x, flip_width(x)]),
    *make_cases("cat", 1, preprocess=lambda x: [BIAS.expand(x.shape[0], 1, 8), to_tokens(x)]),
    *make_cases("copy", flip_width),
    *make_cases("slice_scatter", slice_columns, 3, 1, 3),
    *make_cases("select_scatter", lambda x: x[:, :, 0], 2, 3),
    *make_cases("pad constant_pad_nd", [1, 2, 0, 1, 2, 0]),
    *make_cases("pad", [1, -2, -1, 1], "constant", 0.5),
    *(case for mode in ("reflect", "replicate", "circular") for case in make_cases("pad", [1, 2, 2, 0], mode)),
    *make_cases("roll", [3, -1], [1, 2]),
    *make_cases("flip", [1, 2]),
    *make_cases("channel_shuffle pixel_shuffle pixel_unshuffle", 2),
    *make_cases("index_select", 1, torch.tensor([5, 0, 5, 2, 3])),
    *make_cases("index", [None, None, torch.tensor([[0, -1], [2, 1]])]),
    *make_cases("repeat tile", [1, 2, 1, 2]),
    *make_cases("repeat_interleave", 2, 1),
    *make_cases("unfold", 2, 3, 2),
    *make_cases("im2col", [2, 3], [2, 1], [1, 0], [2, 1]),
    *make_cases("expand", [-1, -1, -1, 4], preprocess=lambda x: x[..., :1]),
    *make_cases("broadcast_to", lambda x: x.shape, preprocess=lambda x: x[..., :1]),
    *make_cases("expand_as", flip_width, preprocess=lambda x: x[..., :1]),
    *make_cases("mul", lambda x: BIAS.view(8, 1, 1).expand_as(x)),
]
REDUCTIONS = [
    *make_cases("mean sum amax var std", [2, 3]),
    *make_cases("mean sum", [1], True),
    *make_cases("max", 3, result_index=0),
    *make_cases("var", [1], correction=0, keepdim=True),
    *(case for result in (0, 1) for case in make_cases("var_mean", [2], result_index=result)),
    *make_cases("linalg_vector_norm norm", 2, [1], True),
    *make_cases("rms_norm", [8], BIAS, preprocess=to_tokens),
    *make_cases("softmax log_softmax", -1),
    *make_cases("_softmax", 2, False),
    *make_cases("matmul", flip_width),
    *make_cases("matmul", MATRIX, preprocess=to_tokens),
    *make_cases("mm", MATRIX, preprocess=to_vectors),
    *make_cases("bmm", flatten_spatial, preprocess=to_tokens),
    *make_cases("einsum", lambda x: [x, flip_width(x)], preprocess=lambda _: "bchw,bcxy->bhwxy"),
    *make_cases(
        "einsum", lambda x: [split_heads(x), split_heads(flip_width(x))], preprocess=lambda _: "...nd, ...md -> ...mn"
    ),
    *make_cases("einsum", lambda x: [x, MATRIX], preprocess=lambda _: "bchw,oc->bohw"),
    *make_cases("scaled_dot_product_attention", split_heads, split_heads, preprocess=split_heads),
    *make_cases("scaled_dot_product_attention", split_heads, split_heads, MASK, preprocess=split_heads, scale=0.3),
    *make_cases("scaled_dot_product_attention", split_heads, split_heads, is_causal=True, preprocess=split_heads),
]
LAYERS = [
    *make_cases("conv2d conv_transpose2d", FILTERS, BIAS, [2, 2], [1, 1]),
    *make_cases("conv2d", make_constant(8, 8, 2, 4), None, [1, 1], "same", [2, 1]),
    *make_cases("conv1d conv_transpose1d", FILTERS_1D, BIAS, [2], [1], preprocess=flatten_spatial),
    *make_cases("convolution", FILTERS, None, [2, 2], [1, 1], [1, 1], True, [1, 1], 1),
    *make_cases("linear", MATRIX, BIAS, preprocess=to_tokens),
    *make_cases("addmm", to_vectors, MATRIX, preprocess=lambda _: BIAS),
    *(
        case
        for preprocess in (to_vectors, flip_width, lambda x: x[..., None])
        for case in make_cases("batch_norm", *NORM, False, 0.1, 1e-3, False, preprocess=preprocess)
    ),
    *make_cases("_native_batch_norm_legit_no_training", *NORM, 0.1, 1e-3, result_index=0),
    *make_cases("layer_norm", [8, 6, 6]),
    *make_cases("native_layer_norm", [8], *NORM[:2], 1e-5, preprocess=to_tokens, result_index=0),
    *make_cases("group_norm", 2, *NORM[:2]),
    *make_cases("instance_norm", None, None, None, None, True, 0.1, 1e-5, False),
    *make_cases("prelu", BIAS),
    *make_recurrent_cases("lstm", 4, depth=2, directions=2),
    *make_recurrent_cases("gru", 3, depth=1, directions=1),
    *make_cases("max_pool2d avg_pool2d", [3, 2], [2, 2], [1, 0]),
    *make_cases("max_pool2d avg_pool2d", [3, 3], [2, 2], [1, 1], ceil_mode=True),
    *make_cases("avg_pool2d", [3, 3], [1, 1], [1, 1], False, False),
    *make_cases("max_pool2d_with_indices", [2, 2], result_index=0),
    *make_cases("max_pool1d avg_pool1d adaptive_avg_pool1d", [5], preprocess=flatten_spatial),
    *(case for size in (1, 3, 4) for case in make_cases("adaptive_avg_pool2d _adaptive_avg_pool2d", [size, size])),
    *make_cases("adaptive_max_pool2d", [2, 1], result_index=0),
    *make_cases("upsample_nearest2d _upsample_nearest_exact2d", [12, 14], None),
    *make_cases("upsample_nearest2d", None, [1.7, 2.0]),
    *(
        case
        for aligned in (False, True)
        for case in make_cases("upsample_bilinear2d upsample_bicubic2d", [9, 4], aligned)
    ),
]
CASES_BY_CATEGORY = {"elementwise": ELEMENTWISE, "movement": MOVEMENT, "reductions": REDUCTIONS, "layers": LAYERS}
