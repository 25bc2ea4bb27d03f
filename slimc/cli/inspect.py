"""`slimc inspect`."""

from typing import Any

import click

from slimc.cli import add_verbose_option
from slimc.cli.options import add_data_options, add_model_options, build_plan

_MAX_LISTED_LAYERS = 12


@click.command()
@add_model_options
@add_data_options
@add_verbose_option
def command(model: str, **options: Any) -> int:
    """Show MODEL's graph, its channel groups, what is locked and why, and where the time goes.

    With --data, also show how sensitive each group is to pruning.
    """
    plan = build_plan(**options)

    from slimc.cli.sensitivity import format_sensitivity_table
    from slimc.driver.model_setup import load_and_capture_model
    from slimc.ir.ops.layers import count_multiply_adds
    from slimc.ir.printer import format_graph
    from slimc.passes.int8.autotune import quantize_with_placeholder_scales
    from slimc.report.layers import list_layer_times
    from slimc.report.summary import create_table, format_table
    from slimc.targets.latency.providers import open_latency_provider
    from slimc.targets.lowering.onnx_lowering import lower_to_onnx
    from slimc.targets.spec import resolve_target

    with open_latency_provider(resolve_target(plan.target, plan.threads), plan.board) as latency_provider:
        captured = load_and_capture_model(model, plan)
        graph, target = captured.graph, latency_provider.target
        quantized = quantize_with_placeholder_scales(graph, target, {})
        files = [lower_to_onnx(g, target).SerializeToString() for g in (graph, quantized)]
        float_latency, int8_latency = latency_provider.get_latencies(files, 0.5)
        layers = list_layer_times(quantized, latency_provider.profile_layers(files[1]))
    sensitivity = None if plan.data is None else format_sensitivity_table(captured, plan)
    click.echo(format_graph(graph))
    click.echo(f"{captured.format_description()}, {count_multiply_adds(graph.nodes):,} multiply-adds")
    click.echo(
        f"Latency on {target.name} ({latency_provider.source}): "
        f"{float_latency.ms:.3g} ms in float, {int8_latency.ms:.3g} ms in int8\n"
    )
    table = create_table("Slowest in int8", "Kernel", f"ms ({latency_provider.source})", "Share")
    total_ms = sum(entry["ms"] for entry in layers) or 1
    for entry in sorted(layers, key=lambda entry: -entry["ms"])[:_MAX_LISTED_LAYERS]:
        table.add_row(entry["layer"], entry["op"], f"{entry['ms']:.3f}", f"{entry['ms'] / total_ms:.0%}")
    click.echo(format_table(table))
    if sensitivity is not None:
        click.echo(f"\n{sensitivity}")
    return 0
