"""`slimc plans`."""

import inspect
from dataclasses import MISSING, fields

import click

from slimc.cli import add_verbose_option


@click.command()
@click.argument("plan", required=False)
@add_verbose_option
def command(plan: str | None) -> int:
    """List the named plans and the passes, or check PLAN and print it as TOML to copy and edit."""
    from slimc.passes import PASSES
    from slimc.passes.plan_file import as_toml, list_plan_names, read_plan, resolve_passes

    if plan is not None:
        document = read_plan(plan)
        passes = [step.as_dict() for step in resolve_passes(document.passes)]
        click.echo(as_toml(passes, document.description), nl=False)
        return 0

    plan_rows = []
    for name in list_plan_names():
        document = read_plan(name)
        plan_rows.append(
            (name, f"{document.description} Runs {', '.join(entry['name'] for entry in document.passes)}.")
        )
    pass_rows = []
    for name, pass_class in sorted(PASSES.items()):
        options = [f.name if f.default in (MISSING, None) else f"{f.name}={f.default!r}" for f in fields(pass_class)]
        summary = (inspect.getdoc(pass_class) or "").partition("\n\n")[0]
        pass_rows.append((name, f"{summary} Options: {', '.join(options) or 'none'}."))
    formatter = click.HelpFormatter(width=120)
    for heading, rows in (("Plans", plan_rows), ("Passes", pass_rows)):
        with formatter.section(heading):
            formatter.write_dl(rows)
    click.echo(formatter.getvalue(), nl=False)
    return 0
