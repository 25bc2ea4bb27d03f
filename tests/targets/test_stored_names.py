"""Calibrated targets store cost-model path and term names. A renamed term would silently cost 0."""

from collections import defaultdict
from pathlib import Path

import pytest

from slimc.targets.cost_model import microbenchmarks
from slimc.targets.cost_model.features import extract_features, extract_kernels
from slimc.targets.latency.providers import EstimatedLatencyProvider
from slimc.targets.spec import resolve_target
from tests.helpers.qdq_models import build_classifier

FORMAT1_TARGET = Path(__file__).parent / "format1" / "calibrated.toml"
STORED_TERMS = """
calls cold_calls copied copies depthwise_macs depthwise_macs_by_64 far_weights groups macs macs_by_32 macs_by_64
output_blocks outputs packed ragged_macs ragged_rows ragged_values rescaled rows spans streamed_weights tap_blocks
taps values weights
"""


def test_features_keep_stored_path_and_term_names():
    target = resolve_target(FORMAT1_TARGET)
    terms_by_path = defaultdict(set)
    for model in microbenchmarks.generate_round(target, 0):
        for kernel in extract_kernels(model):
            path, features = extract_features(kernel, target.calibration.machine.instructions)
            terms_by_path[path].update(features)
    assert set().union(*terms_by_path.values()) == set(STORED_TERMS.split())
    assert set(terms_by_path) == set(target.calibration.coefficients)
    for path, coefficients in target.calibration.coefficients.items():
        assert set(coefficients) <= terms_by_path[path], path


def test_format1_calibrated_target_loads_and_estimates_latency():
    target = resolve_target(FORMAT1_TARGET)
    provider = EstimatedLatencyProvider(target)
    (latency,) = provider.get_latencies([build_classifier(target)], seconds=0)
    assert (latency.source, provider.machine["basis"]) == ("estimated", "calibration")
    assert latency.ms == pytest.approx(0.186, rel=0.1)  # the inserted transposes vary with onnxruntime's version
