"""What the benchmark commands print and write."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click


def configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S", level=logging.ERROR)
    logging.getLogger("benchmarks").setLevel(logging.INFO)


def format_markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Columns come in order of first appearance, and a row may lack some."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = [columns, ["---"] * len(columns), *([row.get(column, "") for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def write_results(stem: Path, sections: Sequence[str], results: Mapping[str, Any]) -> None:
    """Print the sections, and write them to `stem`.md and the results to `stem`.json."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    text = "\n\n".join([*sections, ", ".join(f"{key}: {value}" for key, value in results["machine"].items())])
    Path(f"{stem}.md").write_text(text + "\n")
    Path(f"{stem}.json").write_text(json.dumps(results, indent=2) + "\n")
    click.echo(f"{text}\n\nWritten to {stem}.md and {stem}.json")
