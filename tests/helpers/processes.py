"""Child processes that start quickly, from a fork server that has slimc imported."""

import multiprocessing
import os
import resource
import signal
import sys

_FORK = multiprocessing.get_context("forkserver")
_FORK.set_forkserver_preload(["slimc.api", "torch._dynamo", "torch.export._trace", "tests.helpers.compile"])


def _run_with_environment(environment, function, *arguments):
    os.environ.clear()
    os.environ.update(environment)
    function(*arguments)


def start_process(function, *arguments):
    process = _FORK.Process(target=_run_with_environment, args=(dict(os.environ), function, *arguments))
    process.start()
    return process


def wait_for_exit_code(process):
    process.join(300)
    process.kill()
    return process.exitcode


def kill_at_audit_event(count, event, matches=lambda *_: True):
    """SIGKILL this process just before the `count`th matching audit event."""
    remaining = [count]

    def handle_audit_event(name, arguments):
        if name == event and matches(*arguments):
            remaining[0] -= 1
            if not remaining[0]:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(handle_audit_event)


def limit_file_size(max_bytes):
    """Simulate a full disk by limiting files to `max_bytes`. None removes the limit."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes or hard_limit, hard_limit))
