"""Fixtures shared by the target and bench tests."""

import pytest

from slimc.cli import main
from tests.helpers.machines import SshServer


@pytest.fixture
def sshd(tmp_path_factory, monkeypatch):
    server = SshServer(tmp_path_factory.mktemp("sshd"))
    monkeypatch.setenv("SLIMC_SSH", server.client)
    yield server
    server.stop()


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """A function that runs `slimc` in an empty directory and returns its exit status and combined output."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        return exit.value.code, "".join(capsys.readouterr())

    return run_command
