"""How the time for capture, groups and lowering grows with the model: python -m benchmarks.scaling"""

import time

import click
from torchvision.models import get_model

from benchmarks.output import format_markdown_table
from slimc.frontend.capture import capture_model
from slimc.ir.groups import find_groups
from slimc.passes.int8.autotune import quantize_with_placeholder_scales
from slimc.targets.lowering.onnx_lowering import lower_to_onnx
from slimc.targets.spec import resolve_target

MODELS = ("resnet18", "resnet50", "resnet101", "resnet152", "densenet121", "densenet201")


def _measure_model(name: str) -> dict[str, str]:
    model, target = get_model(name), resolve_target("host")
    start, timestamps = time.monotonic(), [time.process_time()]
    graph = capture_model(model, [(1, 3, 224, 224)])
    timestamps.append(time.process_time())
    for stage in (find_groups, lambda graph: lower_to_onnx(graph, target)):
        stage(graph)
        timestamps.append(time.process_time())
    elapsed, total = time.monotonic() - start, timestamps[-1] - timestamps[0]
    lower_to_onnx(quantize_with_placeholder_scales(graph, target, {}), target)
    stages = zip(("Capture", "Groups", "Lowering"), timestamps, timestamps[1:], strict=False)
    return {
        "Model": name,
        "Nodes": str(len(graph.nodes)),
        **{stage: f"{after - before:.2f}" for stage, before, after in stages},
        "Total": f"{total:.2f}",
        "ms per node": f"{1000 * total / len(graph.nodes):.1f}",
        "Total, elapsed": f"{elapsed:.1f}",
        "int8 rewrites and lowering": f"{time.process_time() - timestamps[-1]:.2f}",
    }


@click.command()
@click.argument("names", nargs=-1)
def main(names: tuple[str, ...]) -> None:
    """Time the front end on torchvision models (default: four ResNets and two DenseNets), in CPU seconds."""
    _measure_model("squeezenet1_1")  # PyTorch imports its exporter on first use
    click.echo(format_markdown_table([_measure_model(name) for name in names or MODELS]))


if __name__ == "__main__":
    main()
