"""A gate's results as text, JSON, JUnit XML and Markdown."""

import json
import re
from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

import defusedxml.ElementTree

from slimc.bench.gate import CaseOutcome, Check, LayerChange
from slimc.bench.run import CaseResult
from slimc.bench.shapes import format_shapes
from slimc.targets.spec import Machine

FORMAT = 1
_SUITE_NAME = "slimc bench"
_JSON_KEYS = frozenset({"format", "passed", "machine", "batch", "cases"})
_MARKDOWN_PATTERN = re.compile(
    r"### Latency gate: \d+ of \d+ failed\n\nMeasured .*\n\n(\|.*\|\n)+(\n#### .*\n\n(- slow(er)? layer .*\n)+)*"
)


def _replace_unprintable(text: str) -> str:
    """Replace control characters, which are invalid in XML and can inject terminal escape sequences."""
    return "".join(character if character.isprintable() else "?" for character in text)


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$@#!])", r"\\\1", _replace_unprintable(text))


def _format_verdict(outcome: CaseOutcome) -> str:
    return outcome.verdict or "measured"


def _format_latency(outcome: CaseOutcome) -> str:
    latency = outcome.latency
    extra_percentile = "" if outcome.percentile in (50, 90, 99) else f", p{outcome.percentile:g} {latency.ms:.3f}"
    return f"median {latency.median_ms:.3f} ms, p90 {latency.p90_ms:.3f}, p99 {latency.p99_ms:.3f}{extra_percentile}"


def _format_check(check: Check, result: CaseResult) -> str:
    def format_value(value: float) -> str:
        return f"{value:.3f} ms" if check.kind == "budget" else f"{value - 1:+.1%}"

    estimate = check.measured
    bounds = (
        f"{format_value(estimate.low)} to {format_value(estimate.high)}"
        if estimate.low and estimate.high
        else "too few rounds for bounds"
    )
    subject = f"p{result.outcome.percentile:g} {format_value(estimate.value)} ({bounds})"
    if check.kind == "regression":
        subject += f" against {result.reference} at {result.outcome.reference_ms:.3f} ms"
    return f"{subject}; limit {format_value(check.limit)}"


def _format_findings(result: CaseResult) -> list[str]:
    outcome = result.outcome
    lines = [f"inputs: {format_shapes(result.input_shapes)}"]
    lines += [f"{check.verdict}: {_format_check(check, result)}" for check in outcome.checks]
    if result.reference and outcome.reference_ms is None:
        lines.append(f"compared with {result.reference}")
    if outcome.verdict == "inconclusive":
        lines.append("timed out while the interval contained the limit; raise --max-seconds or reduce system load")
    return lines


def _format_layer(change: LayerChange) -> str:
    if change.reference_ms is None:
        return f"slow layer {change.name} ({change.op}): {change.ms:.3f} ms"
    before = f"{change.reference_ms:.3f}" if change.reference_ms else "absent"
    return f"slower layer {change.name} ({change.op}): {before} -> {change.ms:.3f} ms"


def as_text(result: CaseResult) -> str:
    outcome = result.outcome
    run_summary = f"{outcome.latency.runs} runs in {outcome.seconds:.1f} s"
    heading = f"{_format_verdict(outcome).upper()} {result.name}: {_format_latency(outcome)} ({run_summary})"
    return "\n  ".join(
        map(_replace_unprintable, [heading, *_format_findings(result), *map(_format_layer, outcome.layers)])
    )


def select_failures(results: list[CaseResult], strict: bool) -> list[CaseResult]:
    failing = ("fail", "inconclusive") if strict else ("fail",)
    return [result for result in results if result.outcome.verdict in failing]


def as_json(results: list[CaseResult], machine: Machine, strict: bool) -> str:
    cases: list[dict[str, Any]] = [
        {"name": result.name, "model": str(result.model), "reference": result.reference}
        | asdict(result.outcome)
        | {"verdict": _format_verdict(result.outcome), "input_shapes": result.input_shapes}
        for result in results
    ]
    leading_sizes = {shape[0] for result in results for shape in result.input_shapes.values() if shape}
    report = {
        "format": FORMAT,
        "passed": not select_failures(results, strict),
        "machine": machine.model_dump(),
        "batch": leading_sizes.pop() if len(leading_sizes) == 1 else None,
    }
    return json.dumps({**report, "cases": cases}, indent=1) + "\n"


def as_junit(results: list[CaseResult], machine: Machine, strict: bool) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=_SUITE_NAME, tests=str(len(results)), errors="0")
    properties = ElementTree.SubElement(suite, "properties")
    ElementTree.SubElement(properties, "property", name="machine", value=_replace_unprintable(str(machine)))
    for result in results:
        name, seconds = _replace_unprintable(result.name), f"{result.outcome.seconds:.3f}"
        case = ElementTree.SubElement(suite, "testcase", classname="latency", name=name, time=seconds)
        message = _replace_unprintable("; ".join(_format_findings(result)))
        if select_failures([result], strict):
            ElementTree.SubElement(case, "failure", message=message).text = as_text(result)
        elif result.outcome.verdict == "inconclusive":
            ElementTree.SubElement(case, "skipped", message=message)
        ElementTree.SubElement(case, "system-out").text = as_text(result)
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode() + "\n"


def as_markdown(results: list[CaseResult], machine: Machine, strict: bool) -> str:
    lines = [
        f"### Latency gate: {len(select_failures(results, strict))} of {len(results)} failed",
        "",
        f"Measured on {_escape_markdown(str(machine))}.",
        "",
        "| Case | Verdict | Latency | Runs | Checks |",
        "|---|---|---|---|---|",
    ]
    for result in results:
        outcome = result.outcome
        cells = [
            _escape_markdown(result.name),
            _format_verdict(outcome),
            _format_latency(outcome),
            str(outcome.latency.runs),
        ]
        lines.append(f"| {' | '.join(cells)} | {'<br>'.join(map(_escape_markdown, _format_findings(result)))} |")
    for result in results:
        if result.outcome.layers:
            lines += ["", f"#### {_escape_markdown(result.name)}", ""]
            lines += [f"- {_escape_markdown(_format_layer(change))}" for change in result.outcome.layers]
    return "\n".join(lines) + "\n"


def is_json_report(content: bytes) -> bool:
    report = json.loads(content)
    return isinstance(report, dict) and report.keys() == _JSON_KEYS


def is_junit_report(content: bytes) -> bool:
    """Return False also for a merged report that holds other test suites."""
    try:
        return [suite.get("name") for suite in defusedxml.ElementTree.fromstring(content)] == [_SUITE_NAME]
    except ElementTree.ParseError, LookupError:  # LookupError: unknown encoding
        return False


def is_markdown_report(content: bytes) -> bool:
    """Return False also for a report with text added to it."""
    return _MARKDOWN_PATTERN.fullmatch(content.decode().replace("\r\n", "\n")) is not None
