from dataclasses import replace

import onnx
import pytest

from slimc.targets.cost_model import fitting, microbenchmarks
from slimc.targets.cost_model.features import Kernel, extract_features, extract_kernels
from slimc.targets.latency.providers import open_latency_provider
from slimc.targets.spec import resolve_target
from tests.helpers.qdq_models import HOST, build_classifier

ARM = resolve_target("arm64")


def extract_kernels_by_name(model):
    return {kernel.name: kernel for kernel in extract_kernels(onnx.load_from_string(model))}


@pytest.mark.parametrize(("target", "integer"), [(HOST, True), (ARM, True), (HOST, False)])
def test_extract_kernels_preserves_layer_names_and_sizes(target, integer):
    kernels = extract_kernels_by_name(build_classifier(target, 48, integer))
    sizes = {n: (k.kind, k.in_channels, k.out_channels, k.groups, k.pixels, k.window) for n, k in kernels.items()}
    assert sizes["stem"] == ("conv", 3, 48, 1, 256, 9)
    assert sizes["block.depthwise"] == ("conv", 48, 48, 48, 64, 9)
    assert not integer or sizes["block.add"] == ("add", 48, 48, 1, 64, 1)  # a float Conv absorbs its Add
    assert sizes["pool"] == ("global-pool", 48, 48, 1, 64, 1)
    assert sizes["head"] == ("linear", 48, 10, 1, 1, 1)
    assert {kernels[name].integer for name in ("stem", "pool", "head")} == {integer}


def test_extract_kernels_handles_symbolic_dimensions_and_unnamed_nodes():
    model = onnx.load_from_string(build_classifier())
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    for node in model.graph.node:
        node.name = ""
    assert [kernel.pixels for kernel in extract_kernels(model) if kernel.kind == "conv"] == [256, 64, 64]


@pytest.mark.parametrize("width", [24, 33, 128])
def test_cost_model_with_replaced_widths_matches_resized_model(width):
    cost_model = open_latency_provider(resolve_target("raspberry-pi-5")).get_cost_model()
    expected = extract_kernels_by_name(build_classifier(ARM, width))
    for name, kernel in extract_kernels_by_name(build_classifier(ARM, 64)).items():
        sizes = {field: width for field in ("in_channels", "out_channels", "groups") if getattr(kernel, field) == 64}
        assert cost_model.predict_kernel_ms(replace(kernel, **sizes)) == pytest.approx(
            cost_model.predict_kernel_ms(expected[name]), rel=0.05
        ), name


@pytest.mark.parametrize(
    ("instructions", "inputs", "outputs", "groups", "window", "path"),
    [
        ("avx512", 64, 32, 1, 9, "direct"),
        ("avx512", 64, 31, 1, 9, "gemm"),
        ("avx512", 3, 32, 1, 9, "gemm"),
        ("avx512", 64, 20, 1, 1, "direct"),
        ("avx2", 64, 20, 1, 1, "gemm"),
        ("avx2", 64, 64, 4, 9, "gemm"),
        ("avx2", 48, 48, 48, 9, "depthwise"),
        ("avx2", 40, 40, 40, 9, "ragged-depthwise"),
        ("neon", 40, 40, 40, 9, "depthwise"),
        ("dotprod", 64, 64, 1, 9, "direct"),
        ("dotprod", 64, 64, 1, 1, "gemm"),
        ("dotprod", 32, 64, 1, 9, "gemm"),
    ],
)
def test_extract_features_selects_onnxruntime_conv_path(instructions, inputs, outputs, groups, window, path):
    assert extract_features(Kernel("", "conv", inputs, outputs, groups, 196, window), instructions)[0] == f"int8-{path}"


def test_cost_model_predicts_higher_latency_for_unaligned_widths():
    cost_model = open_latency_provider(resolve_target("raspberry-pi-5")).get_cost_model()
    ms = {width: cost_model.predict_kernel_ms(Kernel("", "conv", 64, width, 1, 784, 9)) for width in (48, 63, 64, 65)}
    assert ms[48] < ms[64] < ms[63] < ms[65]


def test_fit_path_with_outliers_recovers_coefficients():
    features = [{"macs": 1e5 * (1 + index), "outputs": 1e3 * (index * 7 % 11), "calls": 1} for index in range(40)]
    times = [2e-7 * terms["macs"] + 3e-5 * terms["outputs"] + 0.01 for terms in features]
    times[5], times[20] = 4 * times[5], 9 * times[20]
    coefficients = fitting.fit_path(list(zip(features, times, strict=True)))
    assert coefficients == pytest.approx({"macs": 2e-7, "outputs": 3e-5, "calls": 0.01}, rel=0.1)


def test_calibration_and_estimates_cover_the_same_paths(calibrated):
    estimated = open_latency_provider(resolve_target("raspberry-pi-5")).get_cost_model().coefficients
    assert set(calibrated.calibration.coefficients) == set(estimated)


@pytest.mark.parametrize("opset", [13, 21])
def test_microbenchmarks_are_valid_for_any_opset(opset):
    models = list(microbenchmarks.generate_round(ARM.model_copy(update={"opset": opset}), 0))
    for model in models:
        onnx.checker.check_model(model, full_check=True)
    assert {model.opset_import[0].version for model in models} == {opset}


def test_calibration_cache_is_reused_and_refitted_when_corrupt(calibrated, cache):
    (path,) = (cache / "cost-models").iterdir()
    path.write_text(calibrated.calibration.model_copy(update={"coefficients": {"x": {"calls": 7.0}}}).model_dump_json())
    assert open_latency_provider(HOST).get_cost_model().coefficients == {"x": {"calls": 7.0}}
    path.write_text("{")
    assert "int8-direct" in open_latency_provider(HOST).get_cost_model().coefficients
    assert "int8-direct" in path.read_text()
