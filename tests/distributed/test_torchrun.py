"""Two CPU processes under torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.distributed.rank_program import OPTIONS, PASSES
from tests.helpers.classifiers import TRAIN, VAL
from tests.helpers.compile import compile_model


@pytest.fixture(scope="module")
def output_directory(project, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("ranks")
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    subprocess.run(
        [*torchrun, *rendezvous, "-m", "tests.distributed.rank_program", output_directory, project / "weights.pt"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"},
        check=True,
        timeout=600,
    )
    return output_directory


@pytest.fixture(scope="module")
def ranks(output_directory):
    return [json.loads((output_directory / f"{rank}.json").read_text()) for rank in (0, 1)]


def test_training_on_different_batches_gives_identical_weights(ranks):
    first, second = ranks
    assert len(first["batches"]) == len(second["batches"]) == 40 + 2 + 3
    assert not {*first["batches"]} & {*second["batches"]}
    assert len({*first["weights"]}) == 3
    assert first["weights"][::2] == second["weights"][::2]  # in between, rank 0 restores its best epoch


def test_compile_on_two_ranks_returns_on_both_and_saves_on_rank_0(ranks, output_directory):
    assert ranks[0]["file"] == ranks[1]["file"]
    assert [path.parent.name for path in output_directory.glob("*/report.json")] == ["out0"]


def test_cli_on_two_ranks_prints_and_writes_once(ranks, output_directory):
    (status, out, _), other = (rank["command"] for rank in ranks)
    assert (status, json.loads(out)["channels_removed"], other) == (0, 0.5, [0, "", ""])
    assert [path.name for path in (output_directory / "command").iterdir()] == ["0"]


def test_training_on_two_ranks_matches_single_process_accuracy(ranks, classifier):
    pruned, single_process = (
        compile_model(classifier, (TRAIN, VAL), passes, **OPTIONS) for passes in (PASSES[::4], PASSES)
    )
    assert pruned.report["accuracy"]["compiled"] < 90
    assert ranks[0]["accuracy"]["compiled"] == pytest.approx(single_process.report["accuracy"]["compiled"], abs=2)


def test_input_error_on_rank_0_propagates_to_all_ranks(ranks):
    for status, _, message in (rank["input_error"] for rank in ranks):
        assert status == 2 and "is not a writable directory" in message


def test_compile_with_different_data_per_rank_raises_input_error(ranks):
    assert all(rank["data_mismatch"].startswith("InputError: The processes have different") for rank in ranks)


def test_exception_during_training_stops_all_ranks(ranks):
    assert [rank["training_error"].split(":")[0] for rank in ranks] == ["ZeroDivisionError", "PeerError"]
