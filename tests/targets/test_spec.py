import pytest

from slimc.errors import InputError
from slimc.targets.spec import list_builtin_names, resolve_target

MINIMAL = 'format = 1\nname = "mine"\narchitecture = "x86-64"\n'


@pytest.mark.parametrize(
    ("name", "activation_type", "weight_limit", "threads"),
    [("x86-64", "uint8", 64, 1), ("x86-64-vnni", "uint8", 127, 1), ("arm64", "int8", 64, 4)],
)
def test_builtin_target_has_expected_numerics(name, activation_type, weight_limit, threads):
    target = resolve_target(name)
    assert (target.activation_type, target.weight_limit, target.threads) == (activation_type, weight_limit, threads)
    assert (target.opset, target.ir_version) == (17, 8)


def test_host_target_does_not_require_vnni():
    host = resolve_target("host", threads=2)
    assert (host.weight_limit, host.threads) == (64, 2)


@pytest.mark.parametrize("name", list_builtin_names())
def test_printed_target_round_trips(name, run_cli, tmp_path):
    status, text = run_cli("targets", name)
    (tmp_path / "copy.toml").write_text(text)
    assert status == 0
    assert resolve_target("copy.toml") == resolve_target(name)
    assert resolve_target(name).name == name
    assert "opset" not in resolve_target("copy.toml").model_fields_set


def test_target_listing_shows_latency_source(run_cli):
    rows = {line.split()[0]: line for line in run_cli("targets")[1].splitlines()[1:]}
    assert list(rows) == list_builtin_names()
    assert "measured" in rows["host"]
    assert " estimated " in rows["raspberry-pi-3"]


def test_target_with_older_runtime_lowers_opset(tmp_path):
    (path := tmp_path / "old.toml").write_text("\ufeff" + MINIMAL + 'onnxruntime = "1.8.1"\n[forms]\nsoftmax = "float"')
    target = resolve_target(path)
    assert (target.opset, target.ir_version, target.forms) == (14, 7, {"softmax": "float"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "weight_limit = 127", "without VNNI"),
        (MINIMAL + "vnni = true\nweight_limit = 128", "weight_limit"),
        (MINIMAL + 'activation_type = "int8"', "no fast kernels"),
        (MINIMAL + 'onnxruntime = "1.10"\nopset = 17', "cannot load opset 17"),
        (MINIMAL + 'onnxruntime = "1.4"', "1.6 or later"),
        (MINIMAL + 'onnxruntime = "1.x"', "onnxruntime"),
        (MINIMAL + "treads = 2", "treads"),
        (MINIMAL.replace("format = 1", "format = 2"), "format"),
        ("name = ", "not valid"),
    ],
)
def test_invalid_target_file_error_names_cause(text, message, tmp_path):
    (path := tmp_path / "bad.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        resolve_target(path)


@pytest.mark.parametrize(
    ("name", "threads", "message"),
    [("pi", None, "raspberry-pi-5"), ("missing.toml", None, "Cannot read"), ("host", 0, "--threads")],
)
def test_resolve_target_with_invalid_name_or_threads_raises_input_error(name, threads, message):
    with pytest.raises(InputError, match=message):
        resolve_target(name, threads)
