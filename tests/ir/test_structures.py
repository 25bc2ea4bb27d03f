"""Structures that are hard to prune. Each pruned graph must equal the masked graph, in PyTorch and in ONNX."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from slimc.frontend.capture import capture_model
from slimc.ir.channel_resize import prune_channels, widen_channels
from slimc.ir.groups import find_groups
from slimc.ir.nodes import get_module
from slimc.ir.ops import movement
from slimc.passes.pruning.allocation import compute_widths_for_ratio
from slimc.targets.lowering.onnx_lowering import lower_to_onnx
from tests.helpers.graph_checks import (
    X86,
    assert_outputs_close,
    check_pruning,
    get_locks,
    get_prunable_groups,
    round_trip_graph,
)
from tests.helpers.nets import (
    Attention,
    Net,
    capture_with_inputs,
    make_classifier_head,
    make_conv,
    make_residual,
    make_squeeze_excite,
    make_token_block,
    wrap_in_convs,
)


def make_concat_net():
    parts = {"a": make_conv(3, 8), "b": make_conv(3, 16), "c": make_conv(3, 24), "last": make_conv(48, 8)}
    return Net(lambda m, x: m.last(torch.cat([m.a(x), m.b(x), m.c(x)], 1)), **parts)


def make_c2f_net():
    def compute(m, x):
        a, b = m.first(x).chunk(2, 1)
        return m.last(torch.cat([a, b, b + m.inner(b)], 1))

    return Net(compute, first=make_conv(3, 32), inner=make_conv(16, 16), last=make_conv(48, 8))


def make_uneven_split_net():
    def compute(m, x):
        a, b = m.first(x).split([8, 24], 1)
        return m.a(a), m.b(b)

    return Net(compute, first=make_conv(3, 32), a=make_conv(8, 4), b=make_conv(24, 4))


def shuffle_channels(x):
    count, _, height, width = x.shape
    return x.view(count, 2, 8, height, width).transpose(1, 2).reshape(count, 16, height, width)


def make_flatten_net(flatten):
    return Net(
        lambda m, x: m.last(flatten(F.avg_pool2d(m.first(x), 2))), first=make_conv(3, 16), last=nn.Linear(576, 10)
    )


def make_two_path_net(left, right):
    parts = {
        "a": make_conv(3, 16),
        "b": make_conv(3, 16),
        "left": left,
        "right": right,
        "c": make_conv(16, 4),
        "d": make_conv(16, 4),
    }
    return Net(lambda m, x: (m.c(m.left(m.a(x))), m.d(m.right(m.b(x)))), **parts)


def make_shared_layer_net():
    shared = make_conv(16, 16)
    return make_two_path_net(shared, shared)


def make_tied_weights_net():
    left, right = make_conv(16, 16), make_conv(16, 16)
    right.weight = left.weight
    return make_two_path_net(left, right)


def make_layer_scale_net():
    def compute(m, x):
        return x + (m.down(F.gelu(m.up(m.norm(x.permute(0, 2, 3, 1))))) * m.gamma).permute(0, 3, 1, 2)

    parts = {"norm": nn.LayerNorm(16), "up": nn.Linear(16, 64), "down": nn.Linear(64, 16)}
    return wrap_in_convs(Net(compute, **parts, gamma=nn.Parameter(torch.rand(16))))


def make_transformer_net():
    mlp = make_residual(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32))
    return wrap_in_convs(make_token_block(make_residual(Attention(32, 4)), mlp), 32)


def make_multihead_attention_net():
    attention = Net(lambda m, x: m.block(x, x, x)[0], block=nn.MultiheadAttention(32, 4, batch_first=True))
    return wrap_in_convs(make_token_block(attention), 32)


def make_pad_shortcut_net():
    def compute(m, x):
        return m.out(m.inner(x).relu()) + F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 8, 8))

    return wrap_in_convs(Net(compute, inner=make_conv(16, 32, stride=2), out=make_conv(32, 32)), 16, 32)


# (model factory, prunable groups as (unit count, channels per unit))
EXACT_CASES = {
    "concat": (make_concat_net, [(8, 1), (16, 1), (24, 1)]),
    "chunk": (make_c2f_net, [(16, 1), (16, 1)]),
    "split": (make_uneven_split_net, [(8, 1), (24, 1)]),
    "grouped": (lambda: wrap_in_convs(make_conv(32, 32, groups=4), 32), [(8, 4), (8, 4)]),
    "many-groups": (lambda: wrap_in_convs(make_conv(32, 64, groups=8), 32, 64), [(8, 4)]),
    "depthwise": (
        lambda: wrap_in_convs(nn.Sequential(make_conv(48, 48, groups=48), nn.BatchNorm2d(48)), 48),
        [(48, 1)],
    ),
    "depthwise-multiplier": (lambda: wrap_in_convs(make_conv(16, 32, groups=16), 16, 32), [(16, 1)]),
    "shuffle": (lambda: wrap_in_convs(shuffle_channels), [(16, 1)]),
    "flatten": (lambda: make_flatten_net(nn.Flatten()), [(16, 1)]),
    "view-constant": (lambda: make_flatten_net(lambda x: x.view(-1, 576)), [(16, 1)]),
    "squeeze-excite": (lambda: wrap_in_convs(make_squeeze_excite(32), 32), [(32, 1), (8, 1)]),
    "shared-layer": (make_shared_layer_net, [(16, 1), (16, 1)]),
    "tied-weights": (make_tied_weights_net, [(16, 1), (16, 1)]),
    "prelu": (lambda: wrap_in_convs(nn.PReLU(16)), [(16, 1)]),
    "prelu-one-slope": (lambda: wrap_in_convs(nn.PReLU()), [(16, 1)]),
    "group-norm": (lambda: wrap_in_convs(nn.GroupNorm(4, 32), 32), [(8, 4)]),
    "layer-scale": (make_layer_scale_net, [(16, 1), (64, 1)]),
    "transposed": (lambda: wrap_in_convs(nn.ConvTranspose2d(8, 12, 2, 2), 8, 12), [(8, 1), (12, 1)]),
    "transposed-square": (lambda: wrap_in_convs(nn.ConvTranspose2d(8, 8, 2, 2), 8), [(8, 1), (8, 1)]),
    "transposed-grouped": (
        lambda: wrap_in_convs(nn.ConvTranspose2d(16, 24, 2, 2, groups=2), 16, 24),
        [(8, 2), (12, 2)],
    ),
    "pixel-shuffle": (lambda: wrap_in_convs(nn.PixelShuffle(2), 32, 8), [(8, 4)]),
    "attention": (make_transformer_net, [(32, 1), (4, 24), (48, 1)]),
    "stock-attention": (make_multihead_attention_net, [(32, 1), (4, 24), (32, 1)]),
    "pad-shortcut": (make_pad_shortcut_net, [(16, 1), (32, 1), (16, 1)]),
    "classifier": (lambda: nn.Sequential(make_conv(3, 32), make_classifier_head(32)), [(32, 1)]),
    "segmenter": (
        lambda: nn.Sequential(make_conv(3, 16), make_conv(16, 5), nn.Upsample(24, mode="bilinear")),
        [(16, 1)],
    ),
}


@pytest.mark.parametrize("name", EXACT_CASES)
def test_structure_has_expected_groups_and_prunes_exactly(name):
    build, groups = EXACT_CASES[name]
    graph, inputs = capture_with_inputs(build())
    assert list(get_prunable_groups(graph).values()) == groups
    assert {reason for _, reason in get_locks(graph).values()} == {"they are the model's output"}
    pruned = check_pruning(graph, inputs)
    assert_outputs_close(round_trip_graph(pruned)(*inputs), pruned(*inputs))


def slice_layer(module, outputs=slice(None), inputs=slice(None)):
    """Slice the parameters of `module` in place, as a reference for pruning."""
    transposed = isinstance(module, nn.ConvTranspose2d)
    rows, columns = (inputs, outputs) if transposed else (outputs, inputs)
    weight = module.weight.data[rows]
    module.weight.data = weight if weight.dim() == 1 else weight[:, columns]
    module.bias.data = module.bias.data[outputs]


def test_prune_concat_uses_offset_of_each_branch():
    graph, inputs = capture_with_inputs(model := make_concat_net())
    pruned = prune_channels(graph, {"a": [1, 6], "c": [0, 23]})
    slice_layer(model.a, [1, 6])
    slice_layer(model.c, [0, 23])
    slice_layer(model.last, inputs=[1, 6, *range(8, 24), 24, 47])
    assert_outputs_close(pruned(*inputs), [model(*inputs)])


def test_prune_chunk_updates_split_boundary():
    graph, inputs = capture_with_inputs(model := make_c2f_net())
    pruned = prune_channels(graph, {"first": [2, 9], "first:2": [0, 15]})
    slice_layer(model.first, [2, 9, 16, 31])
    slice_layer(model.inner, [0, 15], [0, 15])
    slice_layer(model.last, inputs=[2, 9, 16, 31, 32, 47])
    assert_outputs_close(pruned(*inputs), [model(*inputs)])
    uneven = prune_channels(graph, {"first": range(3)})
    assert [(n.kwargs["start"], n.kwargs["stop"]) for n in uneven.find_function_nodes(movement.narrow)] == [
        (0, 3),
        (3, None),
    ]


def test_prune_group_norm_preserves_group_membership():
    graph, inputs = capture_with_inputs(model := wrap_in_convs(nn.GroupNorm(4, 32), 32))
    pruned = prune_channels(graph, {"first": [1, 4, 7]})
    channels = [8 * group + position for group in range(4) for position in (1, 4, 7)]
    slice_layer(model.first, channels)
    slice_layer(model.middle, channels)
    slice_layer(model.last, inputs=channels)
    assert_outputs_close(pruned(*inputs), [model(*inputs)])


def test_prune_residual_also_slices_norm_and_layer_scale():
    graph, inputs = capture_with_inputs(model := make_layer_scale_net())
    pruned = prune_channels(graph, {"first": (channels := [0, 3, 4, 11, 15])})
    block = model.middle
    for module in (model.first, block.norm, block.down):
        slice_layer(module, channels)
    for module in (block.up, model.last):
        slice_layer(module, inputs=channels)
    block.gamma.data, block.norm.normalized_shape = block.gamma.data[channels], (5,)
    assert_outputs_close(pruned(*inputs), [model(*inputs)])


def test_prune_square_conv_transpose_distinguishes_input_and_output_axes():
    graph, inputs = capture_with_inputs(model := wrap_in_convs(nn.ConvTranspose2d(8, 8, 2, 2), 8))
    pruned = prune_channels(graph, {"first": [0, 1, 2], "middle": [4, 6, 7]})
    slice_layer(model.first, [0, 1, 2])
    slice_layer(model.middle, [4, 6, 7], [0, 1, 2])
    slice_layer(model.last, inputs=[4, 6, 7])
    assert_outputs_close(pruned(*inputs), [model(*inputs)])


def test_prune_attention_head_equals_zeroing_output_projection():
    graph, inputs = capture_with_inputs(model := wrap_in_convs(make_token_block(attention := Attention(32, 4)), 32))
    pruned = prune_channels(graph, {"middle.body.0.qkv": [0, 3]})
    attention.out.weight.data[:, 8:24] = 0
    assert_outputs_close(pruned(*inputs), [model(*inputs)])
    assert pruned.module.get_submodule("middle.body.0.qkv").out_features == 48


def test_prune_grouped_conv_keeps_equal_group_sizes():
    graph, _ = capture_with_inputs(
        nn.Sequential(make_conv(3, 32), make_conv(32, 32, groups=4), make_conv(32, 32, groups=32), make_conv(32, 8))
    )
    layers = [
        get_module(node) for node in prune_channels(graph, {"0": range(3), "1": range(5)}).find_module_nodes(nn.Conv2d)
    ]
    sizes = [(m.in_channels, m.out_channels, m.groups) for m in layers]
    assert sizes == [(3, 12, 1), (12, 20, 4), (20, 20, 20), (20, 8, 1)]


def test_tied_weights_stay_tied_after_pruning_training_and_serialization():
    graph, inputs = capture_with_inputs(make_tied_weights_net())
    pruned = check_pruning(graph, inputs).copy()
    before = pruned.module.left.weight.clone()
    sum(output.sum() for output in pruned(*inputs)).backward()
    torch.optim.SGD(pruned.module.parameters(), 1e-3).step()
    for module in (pruned.module, round_trip_graph(pruned).module):
        assert module.left.weight is module.right.weight
        assert module.left.weight.shape == (8, 8, 3, 3) and not torch.equal(module.left.weight, before)


def test_widen_tied_producer_and_reader_preserves_outputs():
    encoder, decoder = make_conv(8, 6), nn.ConvTranspose2d(6, 8, 3, padding=1)
    decoder.weight = encoder.weight
    graph, inputs = capture_with_inputs(
        wrap_in_convs(nn.Sequential(encoder, nn.Sigmoid(), decoder, nn.Sigmoid(), encoder), 8, 6)
    )
    wide = widen_channels(graph, dict.fromkeys(get_prunable_groups(graph), 2))
    assert wide.parameter_count > graph.parameter_count
    assert_outputs_close(wide(*inputs), graph(*inputs))


def test_prune_keeps_at_least_one_unit_per_group():
    model = nn.Sequential(make_conv(3, 32), nn.ReLU(), make_conv(32, 4), nn.ReLU(), make_conv(4, 8))
    graph, inputs = capture_with_inputs(model)
    graph.module.get_parameter("2.weight").data *= 1e-3
    widths = compute_widths_for_ratio(find_groups(graph).prunable_groups, 0.9, 16)
    assert min(widths.values()) >= 1 and sum(widths.values()) <= 4
    assert prune_channels(graph, {name: range(width) for name, width in widths.items()})(*inputs)[0].shape == (
        5,
        8,
        12,
        12,
    )
    with pytest.raises(ValueError, match="at least one"):
        prune_channels(graph, {"2": []})


def test_prune_reduces_onnx_size():
    graph, inputs = capture_with_inputs(nn.Sequential(make_conv(3, 64), make_conv(64, 64), make_conv(64, 8)))
    pruned = check_pruning(graph, inputs)
    assert [tuple(get_module(n).weight.shape[:2]) for n in pruned.find_module_nodes(nn.Conv2d)] == [
        (32, 3),
        (32, 32),
        (8, 32),
    ]
    assert lower_to_onnx(pruned, X86).ByteSize() < 0.35 * lower_to_onnx(graph, X86).ByteSize()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.softmax(1), "a softmax is taken over them"),
        (lambda x: x - x.amax(1, keepdim=True), "a maximum is taken over them"),
        (lambda x: torch.cat([x[:, ::2], x[:, 1::2]], 1), "sliced with a stride"),
    ],
)
def test_locked_group_reports_reason_and_other_groups_are_pruned(function, reason):
    graph, inputs = capture_with_inputs(nn.Sequential(make_conv(3, 3), wrap_in_convs(function)))
    layer_name, actual_reason = get_locks(graph)["1.first"]
    assert layer_name.startswith("1.middle.") and actual_reason == reason
    assert list(get_prunable_groups(graph)) == ["0"]
    check_pruning(graph, inputs)


class HeadsThroughDepthwise(nn.Module):
    """Attention heads reshaped to a feature map for a depthwise convolution, then to heads for two windows."""

    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Conv2d(3, 32, 8, 8), nn.Conv2d(32, 32, 3, padding=1, groups=32)
        self.out = nn.Linear(32, 5)

    def forward(self, x):
        heads = self.embed(x).reshape(-1, 4, 8, 16)
        attended = heads @ (heads.mT @ heads / 8).softmax(-1)
        placed = self.position(attended.reshape(-1, 32, 4, 4)).repeat_interleave(2, 0).reshape(-1, 2, 4, 8, 16)
        return self.out((placed.sum(1) * heads).reshape(-1, 32, 16).mT)


def test_find_groups_preserves_heads_through_depthwise_conv_and_repeated_batch():
    graph = capture_model(HeadsThroughDepthwise(), [(1, 3, 32, 32)])
    assert [(group.size, group.unit_channels) for group in find_groups(graph).prunable_groups] == [(4, 8)]
    check_pruning(graph, [torch.randn(5, 3, 32, 32)])
