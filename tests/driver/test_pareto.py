"""The Pareto files, several latency budgets, and the candidates that replace a result which fails export."""

import copy
from dataclasses import dataclass, replace
from typing import ClassVar

import pytest

import slimc
from slimc.api import check_output_files
from slimc.driver.pareto import compute_retiming_factor
from slimc.passes import Pass
from slimc.passes.plan_file import resolve_passes
from slimc.targets.latency.providers import Latency
from tests.helpers.classifiers import TRAIN, VAL
from tests.helpers.compile import CALIBRATE, HALVE, compile_model, hash_files, read_report, run_onnx_model


@dataclass(frozen=True)
class CreateCheckpoints(Pass):
    """Prune by each of `ratios`, as a search would. The last is the result, and the others are its fallbacks."""

    name: ClassVar[str] = "create-checkpoints"
    ratios: tuple[float, ...] = ()

    def run(self, graph, context):
        checkpoints = []
        for ratio in self.ratios:
            prune, calibrate = resolve_passes([HALVE | {"ratio": ratio, "refit": ratio < 0.9}, CALIBRATE])
            checkpoints.append(context.apply(prune, graph))
            context.apply(calibrate, checkpoints[-1])
        *fallbacks, result = checkpoints
        return replace(result, provenance=replace(result.provenance, fallbacks=tuple(fallbacks)))


@dataclass(frozen=True)
class BreakSimulation(Pass):
    """Negate the PyTorch outputs of a model that has fewer than `max_parameters`, so that its file differs."""

    name: ClassVar[str] = "break-simulation"
    refuses: ClassVar[dict] = {}
    max_parameters: int = 0

    def run(self, graph, context):
        if graph.provenance.student.parameter_count >= self.max_parameters:
            return graph
        broken = graph.copy()
        *_, last_node = (node for node in broken.nodes if node.op == "call_module")
        broken.module.get_submodule(last_node.target).register_forward_hook(lambda module, inputs, output: -output)
        return broken


def compile_checkpoints(classifier, ratios, *later_passes, **options):
    """The latencies of the arm64 target are estimates on x86, and so do not depend on the machine's load."""
    passes = [CreateCheckpoints(ratios), CALIBRATE, *later_passes]
    return compile_model(classifier, (TRAIN, VAL), passes, target="arm64", max_drop=20, **options)


@pytest.fixture(scope="module")
def result(classifier):
    return compile_checkpoints(classifier, (0.25, 0.97, 0.5), latency_ms=(1000, 1e-6, 500))


def test_pareto_files_have_reported_drops_and_hashes(result, tmp_path):
    files, hashes = result.report["pareto"], hash_files(result.save(tmp_path))
    assert [file["file"] for file in files] == ["pareto/model-01.int8.onnx", "pareto/model-02.int8.onnx"]
    assert files[0]["ms"] < files[1]["ms"] and files[0]["drop"] > files[1]["drop"]
    for file in files:
        correct = run_onnx_model(tmp_path / file["file"], VAL[0])["output"].argmax(1) == VAL[1]
        assert file["drop"] == pytest.approx(100 - 100 * correct.double().mean().item())
        assert file["drop"] <= file["drop_bound"]
        assert read_report(tmp_path)["files"][file["file"]] == hashes[file["file"]]
        assert file["file"] in result.summary()
        assert f"<title>{file['file']}:" in (tmp_path / "report.html").read_text()


def test_budgets_get_most_accurate_file_within_each(result):
    assert [(entry["latency_ms"], entry["file"], entry["status"]) for entry in result.report["budgets"]] == [
        (1000, "model.int8.onnx", "unverified"),
        (1e-6, "pareto/model-01.int8.onnx", "missed"),
        (500, "pareto/model-02.int8.onnx", "unverified"),
    ]


def test_result_over_budget_is_replaced_by_candidate_within_it(classifier, result):
    budget_ms = 1.001 * result.report["latency"]["ms"]
    replaced = compile_checkpoints(classifier, (0.5, 0.25), latency_ms=budget_ms)
    assert replaced.report["parameters"] == result.report["parameters"]
    assert replaced.report["obstacles"] == []


def test_save_removes_stale_pareto_files_but_not_edited_ones(result, tmp_path):
    without_pareto = replace(result, report=copy.deepcopy(result.report), pareto_files={})
    without_pareto.save(result.save(tmp_path))
    assert not (tmp_path / "pareto").exists()
    edited = result.save(tmp_path) / "pareto/model-02.int8.onnx"
    edited.write_text("edited")
    for write in (result.save, lambda directory: check_output_files(directory, ())):
        with pytest.raises(slimc.InputError, match="has been edited"):
            write(tmp_path)
    without_pareto.save(tmp_path)
    assert list(edited.parent.iterdir()) == [edited]


def test_failed_export_delivers_best_other_candidate(classifier, result):
    broken = BreakSimulation(result.report["parameters"]["compiled"])
    delivered = compile_checkpoints(classifier, (0.25, 0.5, 0.75), broken)
    assert delivered.report["parameters"] == result.report["parameters"]
    assert "the best other candidate: The int8 file differs from its simulation" in delivered.summary()


def test_failed_export_without_candidates_delivers_unpruned_original(classifier):
    delivered = compile_model(classifier, (TRAIN, VAL), [HALVE, CALIBRATE, BreakSimulation(10**9)])
    assert (delivered.report["channels_removed"], delivered.report["accuracy"]["compiled"]) == (0, 100)
    assert "so the file is the unpruned original" in delivered.summary()


@pytest.mark.parametrize(
    ("ms", "runs", "expected"), [(9.6, 100, 4), (10.4, 100, 4), (7, 100, None), (13, 100, None), (7, 2, 10)]
)
def test_retiming_is_symmetric_about_budget(ms, runs, expected):
    latency = Latency(ms, ms, ms, ms, runs, 0.99 * ms, 1.01 * ms, "measured")
    assert compute_retiming_factor([latency], [10], 50, max_factor=20) == expected
