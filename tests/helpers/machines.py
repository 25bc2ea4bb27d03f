"""Emulated CPUs and an ssh server on loopback. `.ci/emulators` installs both."""

import contextlib
import getpass
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import pytest

from slimc.targets.latency.ssh_device import AGENT_SOURCE
from slimc.targets.runtime import agent

CACHE_HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
EMULATORS = Path(os.environ.get("SLIMC_EMULATORS") or CACHE_HOME / "slimc-emulators")


def _build_host_command(path: str) -> list[str]:
    if not (EMULATORS / "stamp").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run .ci/emulators first")
    return ["env", f"LD_LIBRARY_PATH={EMULATORS}/host/usr/lib/x86_64-linux-gnu", str(EMULATORS / "host" / path)]


def build_emulated_python_command(cpu: str) -> list[str]:
    if cpu == "Haswell":
        return [*_build_host_command("usr/bin/qemu-x86_64"), "-cpu", cpu, sys.executable]
    root, site = EMULATORS / "aarch64" / cpu, EMULATORS / "aarch64" / "site"
    qemu = [*_build_host_command("usr/bin/qemu-aarch64"), "-L", str(root), "-cpu", cpu, "-E", f"PYTHONPATH={site}"]
    return [*qemu, str(root / "usr/bin/python3.11")]


@contextlib.contextmanager
def start_emulated_agent(cpu: str) -> Iterator:
    """Yield a function that sends requests to an agent running on the emulated `cpu`."""
    command = [*build_emulated_python_command(cpu), "-c", agent.BOOTSTRAP]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        channel = agent.Channel.to_process(process, AGENT_SOURCE)

        def call(name: str, **arguments):
            channel.send({"call": name, "arguments": {"threads": 1, **arguments}})
            reply = channel.receive()
            assert "error" not in reply, reply["error"]
            return reply["result"]

        yield call


class SshServer:
    """A real sshd with its own keys, home and temporary directory. `client` is the value for SLIMC_SSH."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.home = directory, directory / "home"
        self.home.mkdir()
        for key in ("host-key", "user-key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / key], check=True)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        (directory / "known_hosts").write_text(f"[127.0.0.1]:{self.port} {(directory / 'host-key.pub').read_text()}")
        (directory / "ssh_config").write_text(
            f"IdentityFile {directory}/user-key\nIdentitiesOnly yes\nIdentityAgent none\nBatchMode yes\n"
            f"UserKnownHostsFile {directory}/known_hosts\nStrictHostKeyChecking yes\n"
            f"Host MyBoard\nHostName 127.0.0.1\nPort {self.port}\n"
        )
        (directory / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {directory}/host-key\nPidFile none\nStrictModes no\n"
            f"AuthorizedKeysFile {directory}/user-key.pub\nAuthenticationMethods publickey\n"
            f"SetEnv HOME={self.home} TMPDIR={self.home}\n"
        )
        self.client = shlex.join(["ssh", "-F", str(directory / "ssh_config")])
        self._log = directory / "sshd.log"
        self._log.touch()
        command = [
            *_build_host_command("usr/sbin/sshd"),
            "-D",
            "-f",
            str(directory / "sshd_config"),
            "-E",
            str(self._log),
        ]
        self._process = subprocess.Popen(command)
        while "Server listening" not in self._log.read_text():
            assert self._process.poll() is None, self._log.read_text()
            time.sleep(0.01)

    def get_url(self, python: str | Path = sys.executable) -> str:
        return f"ssh://{getpass.getuser()}@127.0.0.1:{self.port}{python}"

    def write_interpreter_script(self, command: list[str], preamble: str = "") -> Path:
        """Write a script that replaces the board's Python: it runs `preamble`, then executes `command`."""
        script = self.directory / "python"
        script.write_text(f'#!/bin/sh\n{preamble}\nexec {shlex.join(command)} "$@"\n')
        script.chmod(0o755)
        return script

    @property
    def login_count(self) -> int:
        return self._log.read_text().count("Accepted publickey")

    def stop(self) -> None:
        """Kill the server and its child processes, which hold connections open."""
        if self._process.poll() is not None:
            return
        servers = [self._process.pid]
        for parent in servers:
            found = subprocess.run(["pgrep", "-P", str(parent), "sshd"], capture_output=True, text=True)
            servers += map(int, found.stdout.split())
        for pid in servers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._process.wait()
