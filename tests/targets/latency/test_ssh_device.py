import json
import sys

import pytest

from slimc.errors import InputError
from slimc.targets.latency.providers import DeviceConnectionError, ModelExecutionError, open_latency_provider
from slimc.targets.latency.ssh_device import build_ssh_command
from slimc.targets.spec import resolve_target
from tests.helpers.machines import build_emulated_python_command
from tests.helpers.qdq_models import HOST, IMAGE, build_classifier


def test_device_uses_one_connection_and_leaves_no_files(sshd):
    small, large = build_classifier(width=16), build_classifier()
    banner_script = sshd.write_interpreter_script([sys.executable], preamble="printf 'Welcome!\\nno newline'")
    with open_latency_provider(HOST, sshd.get_url(banner_script)) as provider:
        for batch in ([small, large], [large, large], [small]):
            assert [latency.source for latency in provider.get_latencies(batch, 0.02)] == ["measured"] * len(batch)
        with pytest.raises(ModelExecutionError, match="ssh://"):
            provider.get_latencies([b"not a model"], 0.01)
        assert "block.dense" in {layer.name for layer in provider.profile_layers(large)}
        validation = json.loads(json.dumps(provider.validate_on_device(large, IMAGE, seconds=0.1)))
    assert (validation["outputs_match"], validation["output_error"], len(validation["sustained_ms"])) == (True, 0, 9)
    assert validation["peak_memory_mb"] > validation["idle_memory_mb"] > 0 < validation["load_ms"]
    assert provider.machine["board"] == sshd.get_url(banner_script)
    assert sshd.login_count == 1
    assert list(sshd.home.iterdir()) == []


def test_device_with_ssh_config_alias_connects(sshd):
    with open_latency_provider(HOST, f"ssh://MyBoard{sys.executable}"):
        assert sshd.login_count == 1


def test_fallback_after_disconnect_uses_device_cost_model(sshd, calibrated):
    with open_latency_provider(HOST, sshd.get_url()) as provider:
        cost_model = provider.get_cost_model()
        sshd.stop()
        for _ in range(2):
            with pytest.raises(DeviceConnectionError, match="Lost the board"):
                provider.get_latencies([build_classifier()], 0.01)
        fallback = provider.create_fallback()
    assert fallback.get_latencies([build_classifier()], 0.01)[0].source == "estimated"
    assert fallback.get_cost_model() == cost_model
    assert list(sshd.home.iterdir()) == []


def test_fallback_without_cost_model_uses_throughput(sshd):
    with open_latency_provider(HOST, sshd.get_url()) as provider:
        assert provider.create_fallback().machine["basis"] == "throughput"


def test_device_with_unknown_host_key_is_rejected(sshd):
    (sshd.directory / "known_hosts").write_text("")
    with pytest.raises(InputError, match="Host key verification failed"):
        open_latency_provider(HOST, sshd.get_url())


def test_device_startup_failure_names_cause(sshd):
    with pytest.raises(InputError, match="No Python on"):
        open_latency_provider(HOST, sshd.get_url("/no such; echo/python"))
    with pytest.raises(
        InputError, match=r"No module named 'numpy'.*-m venv.*venv/bin/pip install.*/~/slimc-venv/bin/python"
    ):
        open_latency_provider(HOST, sshd.get_url(sshd.write_interpreter_script([sys.executable, "-I", "-S"])))
    with pytest.raises(InputError, match="is x86-64, but target arm64 is arm64"):
        open_latency_provider(resolve_target("arm64"), sshd.get_url())
    sshd.stop()
    with pytest.raises(InputError, match=r"Cannot connect.*refused"):
        open_latency_provider(HOST, sshd.get_url())


def test_arm_device_measures_arm_target(sshd):
    target = resolve_target("arm64", threads=1)
    with open_latency_provider(
        target, sshd.get_url(sshd.write_interpreter_script(build_emulated_python_command("cortex-a76")))
    ) as provider:
        assert provider.get_latencies([build_classifier(target)], 0)[0].source == "measured"
    assert [provider.machine[key] for key in ("architecture", "cpu", "instructions")] == [
        "arm64",
        "cortex-a76",
        "dotprod",
    ]


def test_device_with_other_core_type_is_rejected(sshd):
    url = sshd.get_url(sshd.write_interpreter_script(build_emulated_python_command("cortex-a53")))
    with pytest.raises(InputError, match="has cortex-a53 cores, but target raspberry-pi-5 has cortex-a76"):
        open_latency_provider(resolve_target("raspberry-pi-5", threads=1), url)


def test_calibrate_on_device_writes_target_file(sshd, run_cli):
    assert run_cli("calibrate", "--board", sshd.get_url(), "--seconds", 0, "-o", "lab/rack.toml")[0] == 0
    target = resolve_target("lab/rack.toml")
    assert (target.name, target.weight_limit, target.calibration.machine.threads) == ("rack", 64, 1)
    assert "int8-direct" in target.calibration.coefficients


@pytest.mark.parametrize(
    "url", ["pi@board", "http://board", "ssh://", "ssh://-V", "ssh://a b", "ssh://board:port", "ssh://pi:secret@board"]
)
def test_ssh_command_with_malformed_url_raises_input_error(url):
    with pytest.raises(InputError, match="must look like") as error:
        build_ssh_command(url)
    assert "secret" not in str(error.value)


def test_ssh_command_converts_url_to_arguments():
    *_, port, _, user, separator, host, remote = build_ssh_command("ssh://pi@[::1]:2222/~/my venv/bin/python")
    assert (port, user, separator, host) == ("2222", "pi", "--", "::1")
    assert remote.startswith("'./my venv/bin/python' -B -c ")
