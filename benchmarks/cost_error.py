"""The cost model's error on whole models that it was not fitted to.

python -m benchmarks.cost_error                          # small networks of random widths, as pruning leaves them
python -m benchmarks.cost_error --target desk.toml zoo/*.int8.onnx
"""

from collections.abc import Iterator
from pathlib import Path
from random import Random

import click
import numpy as np
import onnx

from slimc.targets.cost_model.onnx_builder import OnnxGraphBuilder, Value
from slimc.targets.latency.providers import open_latency_provider
from slimc.targets.spec import Target, resolve_target

SMALL_NETWORK_COUNT = 40
REPEAT_COUNT = 3  # the minimum is used, since background load only adds time


def add_residual_block(builder: OnnxGraphBuilder, x: Value, inner: int, width: int, stride: int) -> Value:
    y = builder.add_conv(builder.add_conv(x, inner, 3, stride), width, 3)
    return builder.add_qdq_op("Add", y, x if x.shape == y.shape else builder.add_conv(x, width, 1, stride))


def add_inverted_block(builder: OnnxGraphBuilder, x: Value, inner: int, width: int, stride: int) -> Value:
    y = builder.add_conv(builder.add_conv(builder.add_conv(x, inner), inner, 3, stride, groups=inner), width)
    return builder.add_qdq_op("Add", x, y) if x.shape == y.shape else y


def generate_small_networks(target: Target) -> Iterator[tuple[str, onnx.ModelProto]]:
    random = Random(0)
    for index in range(SMALL_NETWORK_COUNT):
        block, side = random.choice((add_residual_block, add_inverted_block)), random.choice(range(64, 161, 16))
        step = random.choice((16, 16, 16, 8, 1))
        builder = OnnxGraphBuilder(target)
        x = builder.add_conv(builder.quantize(builder.add_input(1, random.choice((3, 4)), side, side)), 32, 3, stride=2)
        for max_width in (48, 96, 160, 256):
            width = random.randrange(16, max_width + 1, step)
            for stride in (2, 1, 1)[: random.randint(1, 3)]:
                x = block(builder, x, random.randrange(16, min(2 * max_width, 256) + 1, step), width, stride)
        x = builder.add_qdq_op("GlobalAveragePool", x, shape=(*x.shape[:2], 1, 1))
        logits = builder.dequantize(builder.add_linear(builder.add_raw_op("Flatten", x, shape=x.shape[:2]), 10))
        yield f"{index} {block.__name__}, {side} px, widths by {step}", builder.build_model(logits)


@click.command()
@click.argument("files", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--target", default="host", help="A file from `slimc calibrate`. Default: the quick fit for this host.")
@click.option("--board")
def main(files: tuple[Path, ...], target: str, board: str | None) -> None:
    errors = []
    with open_latency_provider(resolve_target(target), board) as provider:
        if provider.source != "measured":
            raise click.ClickException(f"--target {target} cannot be measured on this machine; pass --board")
        costs = provider.get_cost_model()
        named = ((file.name, onnx.load(file)) for file in files) if files else generate_small_networks(provider.target)
        models = {name: model.SerializeToString() for name, model in named}
        repeats = [
            [provider.get_latencies([model], 0.15)[0].ms for model in models.values()] for _ in range(REPEAT_COUNT)
        ]
    for (name, model), measured in zip(models.items(), np.min(repeats, axis=0), strict=True):
        predicted = costs.predict_model_ms(onnx.load_from_string(model))
        errors.append(predicted / measured - 1)
        print(f"{name:48} measured {measured:8.3f} ms  predicted {predicted:8.3f} ms  {errors[-1]:+.1%}")
    median, p90 = np.percentile(np.abs(errors), [50, 90])
    print(provider.machine)
    print(
        f"{len(errors)} models: median error {median:.1%}, p90 {p90:.1%}, from {min(errors):+.1%} to {max(errors):+.1%}"
    )


if __name__ == "__main__":
    main()
