"""slimc without the POSIX-only parts of the standard library, as on Windows."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import os, sys
import filelock, platformdirs  # these select their Windows code by sys.platform, which stays unchanged here
for module_name in ("fcntl", "resource", "pwd", "grp", "termios"):
    sys.modules[module_name] = None
for function_name in ("getuid", "geteuid", "sched_getaffinity", "sched_setaffinity"):
    vars(os).pop(function_name, None)

import slimc.cli.bench, slimc.cli.compile
from slimc.cache.store import Cache
from tests.targets.networks import compile_network

compile_network(passes=[{"name": "calibrate", "forms": {}}]).save(sys.argv[1])
cache = Cache.from_environment()
cache.put("0" * 32, [1])
assert cache.get("0" * 32) == [1]
"""


def test_compile_and_save_without_posix_modules_succeed(tmp_path):
    environment = os.environ | {"SLIMC_CACHE": str(tmp_path / "cache"), "SLIMC_CACHE_SIZE": "10MB"}
    environment["USERNAME"] = "user"  # as Windows does
    subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path / "out"], cwd=Path(__file__).parents[1], env=environment, check=True
    )
    assert (tmp_path / "out/model.int8.onnx").is_file()
