"""All timing code. It runs in this process, or on a board that receives its source over ssh.

It must import only numpy, onnxruntime and the standard library, and must run on Python 3.9.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
import onnxruntime as ort

BOOTSTRAP = (
    "import os,sys;os.environ.update(ORT_DISABLE_TELEMETRY=str(1));"
    "exec(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())));serve_requests()"
)
HANDSHAKE = b"slimc-agent 1\n"
MAX_MESSAGE_BYTES = 2**31  # also protobuf's limit for a model
TURN_SECONDS = 0.008
MIN_TURNS = 3
WARMUP_RUNS = 2
ARM_PARTS = {
    "0xd03": "cortex-a53",
    "0xd05": "cortex-a55",
    "0xd08": "cortex-a72",
    "0xd0b": "cortex-a76",
    "0xd0c": "neoverse-n1",
    "0xd40": "neoverse-v1",
    "0xd49": "neoverse-n2",
    "0xd4f": "neoverse-v2",
}
ARCHITECTURES = {"x86_64": "x86-64", "amd64": "x86-64", "aarch64": "arm64"}
FALLBACK_TEMPORARY_DIRECTORIES = ("/dev/shm", "/var/tmp", "~/.cache", "~")
PROFILE_BYTES = 2**22

Result = TypeVar("Result")


class NoTemporaryStorageError(Exception):
    """No temporary directory is writable and has enough free space."""


def create_session_options(threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # errors are raised as exceptions
    # Worker threads that keep spinning after a run would take CPU time from the next session.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def create_session(
    model: bytes, options: ort.SessionOptions, disabled_optimizers: Sequence[str] = ()
) -> ort.InferenceSession:
    return ort.InferenceSession(
        model, options, providers=["CPUExecutionProvider"], disabled_optimizers=set(disabled_optimizers)
    )


def generate_inputs(
    session: ort.InferenceSession, shapes: dict[str, Sequence[int]] | None = None
) -> dict[str, np.ndarray]:
    """Return random inputs of the declared types. `shapes` defaults to the declared shapes, at batch 1."""
    rng = np.random.default_rng(0)
    inputs = {}
    for model_input in session.get_inputs():
        declared_shape = [size if isinstance(size, int) else 1 for size in model_input.shape]
        shape = shapes[model_input.name] if shapes else declared_shape
        name = model_input.type[len("tensor(") : -1]
        dtype = np.dtype("float32" if name == "float" else name)
        if dtype.kind == "f":
            inputs[model_input.name] = np.asarray(rng.random(shape), dtype)
        else:  # wide integers are usually indices, and only 0 is guaranteed to be in range
            inputs[model_input.name] = np.asarray(rng.integers(0, 128 if dtype.itemsize == 1 else 1, shape), dtype)
    return inputs


def _read_system_file(path: Path) -> str:
    """Return the text of `path`, or an empty string if this system does not provide it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _parse_fields(text: str) -> dict[str, str]:
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in text.splitlines())}


def _parse_cpu_list(text: str) -> set[int]:
    """Parse the kernel's list format, such as "0-3,8"."""
    bounds = [part.split("-") for part in text.split(",") if part]
    return {index for bound in bounds for index in range(int(bound[0]), int(bound[-1]) + 1)}


def _get_cpu_name(fields: dict[str, str]) -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    if "CPU part" in fields:
        return ARM_PARTS.get(fields["CPU part"], f"arm {fields.get('CPU implementer')}:{fields['CPU part']}")
    if "cpu family" in fields:  # virtual machines hide the product name, but not the generation
        return f"{fields.get('model name')} (family {fields['cpu family']}, model {fields.get('model')})"
    return platform.processor() or platform.machine()


def describe_cpus(affinity: Collection[int], root: Path = Path("/")) -> str:
    """Name the core type of the CPUs in `affinity`, or each type with its count. `root` contains proc/ and sys/."""
    cpuinfo = _read_system_file(root / "proc/cpuinfo")
    shared_fields = _parse_fields(cpuinfo)  # some kernels list the CPU's fields once, after the last processor
    efficiency_cores = _parse_cpu_list(_read_system_file(root / "sys/devices/cpu_atom/cpus"))  # hybrid Intel CPUs
    names = {}
    for fields in map(_parse_fields, cpuinfo.split("\n\n")):
        if fields.get("processor", "").isdigit():
            index = int(fields["processor"])
            names[index] = _get_cpu_name({**shared_fields, **fields}) + " E-core" * (index in efficiency_cores)
    # Containers can renumber the processors, and then `affinity` does not index `names`.
    counts = Counter([names[index] for index in affinity] if names.keys() >= set(affinity) else names.values())
    if len(counts) > 1:
        return " + ".join(f"{count}x {name}" for name, count in sorted(counts.items()))
    return next(iter(counts), None) or _get_cpu_name(shared_fields)


def count_usable_cores(affinity: Collection[int], root: Path = Path("/")) -> int:
    """Return the size of `affinity`, capped by the CPU quota of this process's cgroup and of its ancestors."""
    core_count = len(affinity)
    for line in _read_system_file(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        cgroup = Path(path.lstrip("/"))
        file_names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # v1 or v2
        for ancestor in (cgroup, *cgroup.parents):
            directory = root / "sys/fs/cgroup" / controllers / ancestor
            values = " ".join(_read_system_file(directory / name) for name in file_names).split()
            if len(values) == 2 and values[0].isdigit():  # "max" and -1 mean no quota
                core_count = min(core_count, max(1, int(values[0]) // int(values[1])))
    return core_count


def describe_machine(threads: int, saturation_model: bytes) -> dict[str, Any]:
    """Return the fields of `Machine`. `saturation_model` outputs true if 16-bit sums do not saturate."""
    core = np._core if hasattr(np, "_core") else np.core  # boards often have numpy 1
    features = core._multiarray_umath.__cpu_features__
    affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    architecture = ARCHITECTURES.get(platform.machine().lower(), platform.machine().lower())
    if sys.maxsize < 2**32:
        architecture += " (32-bit)"
    if architecture == "arm64":
        instructions = "dotprod" if features.get("ASIMDDP") else "neon"
    else:
        instructions = "avx512" if features.get("AVX512_SKX") else "avx2"
    return {
        "architecture": architecture,
        "cpu": describe_cpus(affinity),
        "cores": count_usable_cores(affinity),
        "instructions": instructions,
        "vnni": bool(
            features.get("AVX2") and create_session(saturation_model, create_session_options(1)).run(None, {})[0].all()
        ),
        "threads": threads,
        "onnxruntime": ort.__version__,
    }


@functools.cache
def _has_precise_thread_clock() -> bool:
    """Windows and some sandboxes count a thread's time in ticks of several milliseconds."""
    return len({time.thread_time_ns() for _ in range(500)}) > 20


def _create_timed_runner(
    model: bytes,
    threads: int,
    inputs: dict[str, np.ndarray] | None = None,
    shapes: dict[str, Sequence[int]] | None = None,
) -> Callable[[], tuple[float, float]]:
    """Return a warmed-up function that runs `model` once and returns (wall ms, CPU ms).

    CPU time excludes preemption by other processes. It equals wall time if `threads` > 1 or the thread clock is
    imprecise.
    """
    session = create_session(model, create_session_options(threads))
    inputs = inputs or generate_inputs(session, shapes)
    cpu_clock = time.thread_time_ns if threads == 1 and _has_precise_thread_clock() else time.perf_counter_ns

    def run() -> tuple[float, float]:
        cpu_start, start = cpu_clock(), time.perf_counter_ns()
        session.run(None, inputs)
        wall = time.perf_counter_ns() - start
        return wall / 1e6, min(wall, cpu_clock() - cpu_start) / 1e6

    for _ in range(WARMUP_RUNS):
        run()
    return run


def _run_turn(run: Callable[[], tuple[float, float]]) -> list[tuple[float, float]]:
    end = time.perf_counter() + TURN_SECONDS
    first = run()
    if first[1] > 2000 * TURN_SECONDS:  # cache state is negligible for a run this long
        return [first]
    runs = [run()]  # the first run is discarded: it warms the CPU caches
    while time.perf_counter() < end:
        runs.append(run())
    return runs


def benchmark_interleaved(
    models: Sequence[bytes],
    threads: int,
    seconds: float,
    inputs: dict[str, np.ndarray] | None = None,
    shapes: Sequence[dict[str, Sequence[int]]] | None = None,
) -> list[np.ndarray]:
    """Time new sessions in alternating turns. Return rows of (turn, wall ms, CPU ms) for each model.

    `shapes` has the input shapes of each model, and applies if `inputs` is None.
    """
    runners = [
        _create_timed_runner(model, threads, inputs, shapes[index] if shapes else None)
        for index, model in enumerate(models)
    ]
    rows: list[list[tuple[float, ...]]] = [[] for _ in models]
    order, turn, end = list(range(len(models))), 0, time.perf_counter() + seconds
    while turn < MIN_TURNS or time.perf_counter() < end:
        for index in order:
            rows[index] += [(turn, *run) for run in _run_turn(runners[index])]
        order.reverse()
        turn += 1
    return [np.array(runs) for runs in rows]


def run_in_temporary_directory(action: Callable[[Path], Result], required_bytes: int) -> Result:
    """Call `action` with a private temporary directory, on another file system if the default one is full.

    onnxruntime does not report why a write failed, so after any exception a write of `required_bytes` tests the cause.
    """
    parents = [os.path.expanduser(parent) for parent in FALLBACK_TEMPORARY_DIRECTORIES]  # noqa: PTH111  (never raises)
    with contextlib.suppress(OSError):  # raised if none of tempfile's candidates is writable
        parents.insert(0, tempfile.gettempdir())
    failures = []
    for parent in parents:
        try:
            directory = Path(tempfile.mkdtemp(prefix="slimc-", dir=parent))
        except OSError as error:
            failures.append(f"{parent}: {error.strerror}")
            continue
        try:
            return action(directory)
        except Exception:
            try:
                (directory / "probe").write_bytes(bytes(required_bytes))
            except OSError as error:
                failures.append(f"{parent}: {error.strerror}")
                continue
            raise
        finally:
            shutil.rmtree(directory, ignore_errors=True)
    raise NoTemporaryStorageError(
        f"Cannot write temporary files ({failures[0]}), and no fallback directory is usable. "
        "Free some space, or set TMPDIR to another directory."
    )


def trace_model(
    model: bytes,
    options: ort.SessionOptions,
    runs: int,
    directory: Path,
    disabled_optimizers: Sequence[str] = (),
    shapes: dict[str, Sequence[int]] | None = None,
) -> list[list[dict[str, Any]]]:
    """Profile into `directory`. Return one list of `runs` events for each node, in execution order."""
    options.enable_profiling = runs > 0
    options.profile_file_prefix = str(directory / "trace")
    session = create_session(model, options, disabled_optimizers)
    if not runs:
        return []
    inputs = generate_inputs(session, shapes)
    for _ in range(runs):
        session.run(None, inputs)
    # The profiler does not escape names in its JSON, so callers rename nodes with NodeNameMap.
    events = json.loads(Path(session.end_profiling()).read_bytes())
    nodes: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            event["name"] = event["name"][: -len("_kernel_time")]
            nodes.setdefault((event["name"], event["args"].get("node_index")), []).append(event)
    return list(nodes.values())


def profile_model(
    model: bytes, threads: int, runs: int, shapes: dict[str, Sequence[int]] | None = None
) -> list[tuple[str, str, float]]:
    """Return the name, operator and median time in ms of each executed node."""
    rows = []
    for events in run_in_temporary_directory(
        lambda directory: trace_model(
            model, create_session_options(threads), WARMUP_RUNS + runs, directory, shapes=shapes
        ),
        PROFILE_BYTES,
    ):
        microseconds = [event["dur"] for event in events[WARMUP_RUNS:] or events]
        rows.append((events[0]["name"], events[0]["args"]["op_name"], float(np.median(microseconds)) / 1000))
    return rows


def _get_peak_memory_mb() -> float:
    if sys.platform == "linux":  # getrusage would include the parent's peak
        return int(_parse_fields(Path("/proc/self/status").read_text())["VmHWM"].split()[0]) / 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure_cold_start(model: bytes, threads: int, inputs: dict[str, np.ndarray]) -> dict[str, Any]:
    """Load the model with default options and run it once."""
    idle_mb, start = _get_peak_memory_mb(), time.perf_counter()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = create_session(model, options)
    load_ms = 1000 * (time.perf_counter() - start)
    outputs = session.run(None, inputs)
    return {"outputs": outputs, "load_ms": load_ms, "peak_memory_mb": _get_peak_memory_mb(), "idle_memory_mb": idle_mb}


def measure_cold_start_in_subprocess(source: bytes, **arguments: Any) -> dict[str, Any]:
    """Call `measure_cold_start` in a new process, so that peak memory excludes previously loaded models."""
    command = [sys.executable, "-B", "-c", BOOTSTRAP]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        channel = Channel.to_process(child, source)
        channel.send({"call": "measure_cold_start", "arguments": arguments})
        reply = channel.receive()
    if "error" in reply:
        raise RuntimeError(reply["error"])
    return reply["result"]


def measure_sustained_latency(model: bytes, threads: int, seconds: float, windows: int) -> list[float]:
    """Run `model` continuously for `seconds`, and return the median ms of each of `windows` equal intervals."""
    run, medians = _create_timed_runner(model, threads), []
    for _ in range(windows):
        end = time.perf_counter() + seconds / windows
        times = [run()[1]]
        while time.perf_counter() < end:
            times.append(run()[1])
        medians.append(float(np.median(times)))
    return medians


class Channel:
    """A message stream. Each message is a line of JSON followed by its binary blobs.

    Blobs that the previous message contained are referenced by digest and not sent again.
    """

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader, self._writer = reader, writer
        self._sent_digests: set[str] = set()
        self._received_blobs: dict[str, bytes] = {}

    @classmethod
    def to_process(cls, process: subprocess.Popen[bytes], source: bytes) -> Channel:
        """Start the agent in a process that is running BOOTSTRAP."""
        assert process.stdin and process.stdout
        process.stdin.write(b"%d\n%s" % (len(source), source))
        process.stdin.flush()
        if not any(line.endswith(HANDSHAKE) for line in process.stdout):  # login scripts may print first
            raise EOFError("the agent did not start")
        return cls(process.stdout, process.stdin)

    def send(self, message: dict[str, Any]) -> None:
        blobs: dict[str, bytes] = {}

        def attach(value: bytes | np.ndarray) -> dict[str, str]:
            kind = "$bytes"
            if isinstance(value, np.ndarray):
                buffer = io.BytesIO()
                np.save(buffer, value, allow_pickle=False)
                kind, value = "$array", buffer.getvalue()
            digest = hashlib.sha256(value).hexdigest()
            blobs[digest] = value
            return {kind: digest}

        body = json.dumps(message, default=attach)
        sizes = {digest: None if digest in self._sent_digests else len(blob) for digest, blob in blobs.items()}
        self._writer.write(json.dumps({"body": body, "sizes": sizes}).encode() + b"\n")
        self._writer.writelines(blob for digest, blob in blobs.items() if digest not in self._sent_digests)
        self._writer.flush()
        self._sent_digests = set(blobs)

    def receive(self) -> dict[str, Any]:
        line = self._reader.readline(MAX_MESSAGE_BYTES)
        if not line.endswith(b"\n"):
            raise EOFError("the connection closed")
        header = json.loads(line)
        self._received_blobs = {
            digest: self._received_blobs[digest] if size is None else self._read_blob(size)
            for digest, size in header["sizes"].items()
        }
        return json.loads(header["body"], object_hook=self._decode_blob)

    def _read_blob(self, size: int) -> bytes:
        blob = self._reader.read(min(size, MAX_MESSAGE_BYTES))
        if len(blob) != size:
            raise EOFError("the connection closed")
        return blob

    def _decode_blob(self, entry: dict[str, Any]) -> Any:
        if "$array" in entry:
            return np.load(io.BytesIO(self._received_blobs[entry["$array"]]), allow_pickle=False)
        return self._received_blobs[entry["$bytes"]] if "$bytes" in entry else entry


HANDLERS: dict[str, Callable[..., Any]] = {
    call.__name__: call
    for call in (
        describe_machine,
        benchmark_interleaved,
        profile_model,
        measure_cold_start,
        measure_cold_start_in_subprocess,
        measure_sustained_latency,
    )
}


def handle_request(call: str, arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"result": HANDLERS[call](**arguments)}
    except NoTemporaryStorageError as error:
        return {"error": str(error), "is_storage_error": True}
    except Exception as error:  # onnxruntime's errors share no narrower base
        return {"error": str(error) or type(error).__name__}


def serve_requests() -> None:
    """Handle requests from standard input until it closes."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # redirect stdout, so that library output cannot corrupt a reply
    replies.write(HANDSHAKE)
    replies.flush()
    channel = Channel(sys.stdin.buffer, replies)
    try:
        while True:
            channel.send(handle_request(**channel.receive()))
    except (EOFError, BrokenPipeError):
        return
