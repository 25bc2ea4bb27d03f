"""Detection of the CPUs that a measurement can use."""

import os
from pathlib import Path

import pytest

from slimc.targets.latency.providers import open_latency_provider
from slimc.targets.runtime import agent
from slimc.targets.spec import resolve_target
from tests.helpers.qdq_models import HOST, build_conv_stack

RK3399_CPUINFO = "".join(
    f"processor\t: {index}\nCPU implementer\t: 0x41\nCPU part\t: {part}\n\n"
    for index, part in enumerate(["0xd03"] * 4 + ["0xd08"] * 2)
)


def write_files(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


@pytest.fixture
def single_cpu_affinity():
    if not hasattr(os, "sched_setaffinity"):
        pytest.skip("this system has no CPU affinity")
    affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(affinity)})
    yield
    os.sched_setaffinity(0, affinity)


@pytest.mark.parametrize(
    ("affinity", "expected"),
    [
        (range(6), "4x cortex-a53 + 2x cortex-a72"),
        ({3, 4}, "1x cortex-a53 + 1x cortex-a72"),
        ({4, 5}, "cortex-a72"),
        ({0}, "cortex-a53"),
        ({40}, "4x cortex-a53 + 2x cortex-a72"),
    ],
)
def test_describe_cpus_names_every_core_type_in_affinity(affinity, expected, tmp_path):
    write_files(tmp_path, {"proc/cpuinfo": RK3399_CPUINFO})
    assert agent.describe_cpus(affinity, tmp_path) == expected


def test_describe_cpus_distinguishes_intel_efficiency_cores(tmp_path):
    cpuinfo = "".join(f"processor : {index}\ncpu family : 6\nmodel : 151\nmodel name : i5\n\n" for index in range(4))
    write_files(tmp_path, {"proc/cpuinfo": cpuinfo, "sys/devices/cpu_atom/cpus": "2-3\n"})
    name = "i5 (family 6, model 151)"
    assert [agent.describe_cpus(affinity, tmp_path) for affinity in ({0, 1}, {2, 3})] == [name, f"{name} E-core"]


@pytest.mark.parametrize(
    ("cgroup", "limits", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu:/docker/1", {"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_count_usable_cores_applies_cgroup_quota(cgroup, limits, expected, tmp_path):
    write_files(tmp_path, {"proc/self/cgroup": cgroup})
    write_files(tmp_path / "sys/fs/cgroup", limits)
    assert agent.count_usable_cores(range(8), tmp_path) == expected


def test_more_threads_than_affinity_is_never_measured(single_cpu_affinity, run_cli):
    Path("model.onnx").write_bytes(build_conv_stack("first"))
    for command in (("bench", "model.onnx"), ("calibrate", "-o", "desk.toml")):
        status, text = run_cli(*command, "--threads", 2)
        assert (status, "1 usable core for 2 threads" in text) == (2, True)
    sources = [open_latency_provider(resolve_target(HOST.architecture, threads)).source for threads in (1, 2)]
    assert sources == ["measured", "estimated"]
