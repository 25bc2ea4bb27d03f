"""An ssh connection to a board that runs the agent from memory."""

import contextlib
import logging
import os
import shlex
import subprocess
import threading
from collections import deque
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from slimc.errors import InputError
from slimc.targets.runtime import agent

logger = logging.getLogger(__name__)

AGENT_SOURCE = Path(agent.__file__).read_bytes()
# Without these timeouts, a disconnected board would block until the TCP timeout.
SSH_OPTIONS = ("ConnectTimeout=15", "ServerAliveInterval=5", "ServerAliveCountMax=4")
SSH_FAILED, COMMAND_NOT_FOUND = 255, 127
CLOSE_TIMEOUT_SECONDS = 3


class DeviceConnectionError(InputError):
    """The connection to a board was lost while in use."""


def build_ssh_command(url: str) -> list[str]:
    """Return the command that starts the agent at `url`, ssh://[user@]host[:port][/path/to/python]."""
    invalid_url_error = InputError(
        "--board must look like ssh://user@host[:port][/path/to/python], with no password in it."
    )
    try:
        parts = urlsplit(url)
        port = ["-p", str(parts.port)] if parts.port is not None else []
    except ValueError as error:
        raise invalid_url_error from error
    host, user = parts.hostname or "", unquote(parts.username or "")
    has_safe_characters = all(character.isalnum() or character in "._-:%@" for character in host + user)
    if parts.scheme != "ssh" or not host or parts.password or not has_safe_characters or "-" in (host[:1], user[:1]):
        raise invalid_url_error
    # urlsplit lowercases the host, but aliases in ssh's configuration are case-sensitive.
    host = parts.netloc[parts.netloc.lower().rindex(host.lower()) :][: len(host)]
    python = unquote(parts.path).rstrip("/") or "python3"
    if python.startswith("/~/"):  # ssh starts in the home directory
        python = "./" + python.removeprefix("/~/")
    options = [argument for option in SSH_OPTIONS for argument in ("-o", option)]
    login = ["-l", user] if user else []
    remote = shlex.join([python, "-B", "-c", agent.BOOTSTRAP])
    return [*shlex.split(os.environ.get("SLIMC_SSH") or "ssh"), "-T", *options, *port, *login, "--", host, remote]


class SshDevice:
    def __init__(self, url: str) -> None:
        self.url = url
        command = build_ssh_command(url)
        logger.debug("Starting the agent on %s", url)
        try:
            self._ssh = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        except OSError as error:
            raise InputError(f"--board needs {command[0]}: {error.strerror}. Install an OpenSSH client.") from error
        self._is_closed = False
        self._stderr_tail: deque[bytes] = deque(maxlen=2)
        self._stderr_reader = threading.Thread(target=self._drain_stderr, daemon=True)  # a full pipe would block ssh
        self._stderr_reader.start()
        try:
            self._channel = agent.Channel.to_process(self._ssh, AGENT_SOURCE)
        except (EOFError, OSError) as error:
            raise InputError(self._describe_startup_failure(self.close())) from error
        except KeyboardInterrupt:
            self.close()
            raise

    def handle_request(self, call: str, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            self._channel.send({"call": call, "arguments": arguments})
            return self._channel.receive()
        except (EOFError, OSError, ValueError) as error:
            reason = self.close() or "the agent exited, possibly out of memory"
            raise DeviceConnectionError(f"Lost the board {self.url}: {reason}. Check its power and network.") from error

    def close(self) -> str:
        """Close the connection and return the last lines of stderr. The agent exits when its stdin closes."""
        if self._is_closed:
            return "the connection is closed"
        self._is_closed = True
        for pipe in (self._ssh.stdin, self._ssh.stdout):
            with contextlib.suppress(OSError):
                assert pipe
                pipe.close()
        try:
            self._ssh.wait(CLOSE_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._ssh.kill()
            self._ssh.wait()
        self._stderr_reader.join(CLOSE_TIMEOUT_SECONDS)
        return " ".join(b" ".join(self._stderr_tail).decode(errors="replace").split()).rstrip(".")

    def _drain_stderr(self) -> None:
        assert self._ssh.stderr
        with self._ssh.stderr as stderr:
            for line in filter(bytes.strip, stderr):
                self._stderr_tail.append(line)

    def _describe_startup_failure(self, log: str) -> str:
        if self._ssh.returncode == SSH_FAILED:
            return f"Cannot connect to {self.url}: {log}. Check that plain `ssh` reaches it."
        # Debian and Raspberry Pi OS refuse `pip install` outside a virtual environment (PEP 668).
        setup_advice = (
            "run `python3 -m venv ~/slimc-venv && ~/slimc-venv/bin/pip install numpy onnxruntime` there, "
            f"then give --board ssh://{urlsplit(self.url).netloc}/~/slimc-venv/bin/python."
        )
        if self._ssh.returncode == COMMAND_NOT_FOUND:
            return f"No Python on {self.url}: {log}. Install python3 and python3-venv, {setup_advice}"
        return (
            f"Cannot start measuring on {self.url}: {log}. "
            f"It needs Python 3.9 or later with numpy and onnxruntime: {setup_advice}"
        )
