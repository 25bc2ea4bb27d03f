from tests.helpers.fixtures import run_cli, sshd  # noqa: F401
