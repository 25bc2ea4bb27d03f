"""End-to-end compiles for machines other than the host."""

from dataclasses import dataclass, field
from typing import Any

import pytest
import torch

import slimc
from slimc.passes.base import Pass
from tests.targets.networks import compile_network


@dataclass(frozen=True)
class DisconnectDevice(Pass):
    server: Any
    weights: dict = field(default_factory=dict)

    def run(self, graph, context):
        self.weights.update(graph.copy().module.state_dict())
        self.server.stop()
        return graph


DisconnectDevice.name = "unplug"  # set after the class definition, so that the pass is not registered


def test_compile_with_board_reports_measured_latency(sshd, calibrated):
    report = compile_network(board=sshd.get_url(), time="6s").report
    assert (report["status"], report["latency"]["source"]) == ("met", "measured")
    assert report["latency"]["machine"]["board"] == "/".join(sshd.get_url().split("/")[:3])  # without the private path
    assert report["board"]["outputs_match"]
    assert (sshd.login_count, list(sshd.home.iterdir())) == (1, [])


def test_compile_after_disconnect_keeps_trained_weights(sshd, calibrated, tmp_path):
    passes = ["prune-channels", {"name": "distill", "steps": 5}, disconnect := DisconnectDevice(sshd), "calibrate"]
    result = compile_network(board=sshd.get_url(), prune=0.5, passes=passes)
    report = result.report
    assert (report["status"], report["latency"]["source"], report["board"]) == ("unverified", "estimated", None)
    assert "Lost the board" in report["board_lost"]
    assert report["training"][-1]["step"] == 5
    saved = slimc.load(result.save(tmp_path)).network.state_dict()
    torch.testing.assert_close(saved["head.weight"], disconnect.weights["head.weight"], rtol=0, atol=0)
    assert report["parameters"]["compiled"] < report["parameters"]["original"] / 2
    assert list(sshd.home.iterdir()) == []


def test_compile_without_board_reports_estimated_latency():
    result = compile_network(target="raspberry-pi-3", passes=["calibrate"], latency_ms=1000)
    latency = result.report["latency"]
    assert (result.report["status"], latency["source"], latency["runs"]) == ("unverified", "estimated", 0)
    assert latency["low_ms"] < latency["ms"] < latency["high_ms"]
    assert "estimated" in result.summary()


def test_compile_with_wrong_board_architecture_raises_input_error(sshd):
    with pytest.raises(slimc.InputError, match="target arm64 is arm64"):
        compile_network(target="arm64", board=sshd.get_url())
