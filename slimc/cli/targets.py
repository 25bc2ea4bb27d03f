"""`slimc targets`: list the built-in targets, or print one to copy."""

import click

from slimc.cli import add_verbose_option


@click.command("targets")
@click.argument("target", required=False)
@add_verbose_option
def command(target: str | None) -> int:
    """List the built-in targets, or print TARGET (a name or a file) as TOML to copy and edit."""
    from slimc.targets.spec import list_builtin_names, resolve_target

    if target is not None:
        click.echo(resolve_target(target).to_toml(), nl=False)
        return 0

    from slimc.targets.latency.providers import open_latency_provider

    row_format = "{:<16}{:<14}{:<9}{:<13}{:<9}{:<14}{}"
    click.echo(
        row_format.format("NAME", "ARCHITECTURE", "THREADS", "ACTIVATIONS", "WEIGHTS", "LATENCY HERE", "DESCRIPTION")
    )
    for name in list_builtin_names():
        spec = resolve_target(name)
        with open_latency_provider(spec) as latency_provider:
            numbers = (spec.threads, spec.activation_type, f"+-{spec.weight_limit}")
            click.echo(row_format.format(name, spec.architecture, *numbers, latency_provider.source, spec.description))
    return 0
