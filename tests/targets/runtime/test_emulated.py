"""Models on the onnxruntime builds of other CPUs. Emulation verifies fusion and outputs, not latency."""

import numpy as np
import pytest

from slimc.targets.cost_model.onnx_builder import ACTIVATION_SCALE
from slimc.targets.runtime.sessions import build_saturation_test_model, open_evaluation_session
from slimc.targets.spec import resolve_target
from tests.helpers.machines import start_emulated_agent
from tests.helpers.qdq_models import IMAGE, build_classifier
from tests.targets.networks import compile_network


def check_compiled_file(call, target):
    model = compile_network(target=target, passes=["calibrate"]).int8_onnx
    session = open_evaluation_session(model, target)
    inputs = {session.get_inputs()[0].name: IMAGE["input0"][..., :16, :16] / 2}
    (expected,), (actual,) = (
        session.run(None, inputs),
        call("measure_cold_start", model=model, inputs=inputs)["outputs"],
    )
    np.testing.assert_allclose(actual, expected, atol=0.01 * np.ptp(expected))
    ops = [op for _, op, _ in call("profile_model", model=model, runs=1)]
    assert [op for op in ops if "Conv" in op or "Gemm" in op] == ["QLinearConv"] * 4 + ["QGemm"]


def measure_error_in_quant_steps(call, target):
    """Return the maximum error on a model whose weights and activations span their ranges, to trigger overflow."""
    model = build_classifier(target)
    features = call("measure_cold_start", model=model, inputs=IMAGE)["outputs"][1]
    return np.abs(features - open_evaluation_session(model, target).run(None, IMAGE)[1]).max() / ACTIVATION_SCALE


@pytest.mark.parametrize("name", ["raspberry-pi-3", "raspberry-pi-4", "raspberry-pi-5"])
def test_arm_model_uses_integer_kernels_and_matches_host_evaluation(name):
    target = resolve_target(name)
    with start_emulated_agent(target.core.name) as call:
        machine = call("describe_machine", saturation_model=build_saturation_test_model())
        check_compiled_file(call, target)
        assert measure_error_in_quant_steps(call, target) <= 1
    assert (machine["cpu"], machine["instructions"]) == (target.core.name, target.core.instructions)


def test_x86_without_vnni_computes_only_portable_model_correctly():
    with start_emulated_agent("Haswell") as call:
        machine = call("describe_machine", saturation_model=build_saturation_test_model())
        check_compiled_file(call, resolve_target("x86-64"))
        assert measure_error_in_quant_steps(call, resolve_target("x86-64")) <= 1
        assert measure_error_in_quant_steps(call, resolve_target("x86-64-vnni")) > 5
    assert (machine["instructions"], machine["vnni"]) == ("avx2", False)
