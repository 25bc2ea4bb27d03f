"""Comparison of printed graphs with golden files. SLIMC_UPDATE_GOLDEN=1 regenerates the files."""

import os

from slimc.ir.printer import format_graph


def assert_golden(path, graph):
    text = format_graph(graph)
    if os.environ.get("SLIMC_UPDATE_GOLDEN"):
        path.write_text(text)
    assert text == path.read_text()
