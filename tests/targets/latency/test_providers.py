import json

import numpy as np
import onnx
import pytest

from slimc.errors import InputError
from slimc.targets.latency.providers import ModelExecutionError, open_latency_provider, summarize_runs
from slimc.targets.spec import resolve_target
from tests.helpers.qdq_models import HOST, build_classifier, build_conv_stack

PI = resolve_target("raspberry-pi-3")


def replace_calibration_cpu(target):
    """Return `target` with its calibration attributed to a different CPU."""
    machine = target.calibration.machine.model_copy(update={"cpu": "another"})
    return target.model_copy(update={"calibration": target.calibration.model_copy(update={"machine": machine})})


def test_host_latency_is_measured():
    with open_latency_provider(HOST) as provider:
        first, second = provider.get_latencies(
            [build_classifier(), build_classifier(integer=False)], 0.05, percentile=90
        )
        assert provider.validate_on_device(build_classifier(), {}) is None
    assert (provider.source, first.source, json.loads(json.dumps(provider.machine))["threads"]) == (
        "measured",
        "measured",
        1,
    )
    assert 0 < first.median_ms <= first.ms == first.p90_ms <= first.p99_ms
    assert first.low_ms <= first.ms <= first.high_ms
    assert min(first.runs, second.runs) >= 3


def test_summarize_runs_counts_preemption_only_in_tail():
    runs = np.array([(turn, 5.0 if turn % 3 else 2.0, 2.0) for turn in range(30)])
    latency = summarize_runs(runs, 50)
    assert (latency.ms, latency.p90_ms, latency.runs) == (2.0, 5.0, 30)


@pytest.mark.parametrize("integer", [True, False])
def test_profile_uses_model_node_names(integer):
    names = {layer.name for layer in open_latency_provider(HOST).profile_layers(build_classifier(integer=integer))}
    assert {"stem", "block.dense", "head"} <= names


def test_profile_preserves_special_characters_in_names():
    names = ('say "hi"\\', "層\n_token_3")
    assert [
        layer.name
        for layer in open_latency_provider(HOST).profile_layers(build_conv_stack(*names))
        if "Conv" in layer.op
    ] == list(names)


def test_other_machine_latency_is_estimated_with_range():
    model, provider = build_classifier(PI), open_latency_provider(PI)
    (latency,), (tail,) = provider.get_latencies([model], 1), provider.get_latencies([model], 1, percentile=99)
    assert (provider.source, latency.source, latency.runs) == ("estimated", "estimated", 0)
    assert latency.low_ms < latency.ms < latency.high_ms < tail.high_ms
    assert latency.ms == pytest.approx(sum(layer.ms for layer in provider.profile_layers(model)))
    assert provider.machine["cpu"] == "cortex-a53 at 1.4 GHz"
    assert open_latency_provider(resolve_target("raspberry-pi-5")).get_latencies([model], 1)[0].ms < latency.ms / 2


def test_calibration_from_other_machine_gives_estimate(calibrated):
    model = build_classifier()
    provider = open_latency_provider(replace_calibration_cpu(calibrated))
    assert (open_latency_provider(calibrated).source, provider.source) == ("measured", "estimated")
    assert provider.machine["basis"] == "calibration"
    assert provider.get_latencies([model], 1)[0].ms == open_latency_provider(
        calibrated
    ).get_cost_model().predict_model_ms(onnx.load_from_string(model))
    with pytest.raises(InputError, match="calibrated with --threads 1"):
        open_latency_provider(resolve_target(replace_calibration_cpu(calibrated), threads=2))


def test_provider_with_unsatisfiable_request_raises_input_error():
    with pytest.raises(InputError, match="Lower --threads"):
        open_latency_provider(resolve_target("host", threads=256))
    with pytest.raises(InputError, match=r"no \[core\] table"):
        open_latency_provider(resolve_target(PI, threads=256).model_copy(update={"core": None}))
    with pytest.raises(ModelExecutionError):
        open_latency_provider(HOST).get_latencies([b"not a model"], 0.01)
