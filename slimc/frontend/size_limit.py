"""The limit on a model's size, which follows from protobuf's limit of 2 GiB on the float32 ONNX file."""

from collections.abc import Iterable

from torch import Tensor, nn

from slimc.errors import InputError

MAX_WEIGHT_COUNT = 500_000_000  # 1.86 GiB in float32, which leaves room for the graph


def check_weight_count(weights: nn.Module | Iterable[Tensor]) -> None:
    """Raise `InputError` if `weights` hold more than `MAX_WEIGHT_COUNT` values. Tied tensors count once."""
    tensors = [*weights.parameters(), *weights.buffers()] if isinstance(weights, nn.Module) else weights
    dense_tensors = [x for x in tensors if not nn.parameter.is_lazy(x) and not x.is_sparse]
    weight_count = sum({(x.data_ptr() or id(x), x.shape): x.numel() for x in dense_tensors}.values())
    if weight_count > MAX_WEIGHT_COUNT:
        raise InputError(
            f"The model has {weight_count:,} weights ({weight_count / 2**28:.1f} GiB in float32), over the limit of "
            f"{MAX_WEIGHT_COUNT:,}: an ONNX file holds at most 2 GiB. Compile a smaller model, with this one as "
            "--teacher."
        )
