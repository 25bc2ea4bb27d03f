"""Creation of a calibrated target from measurements of a machine."""

import hashlib

from slimc.targets.cost_model import fitting
from slimc.targets.latency.providers import MeasuredLatencyProvider
from slimc.targets.spec import IR_VERSIONS, Target, get_max_opset, resolve_target


def calibrate_target(name: str, base: str | None, threads: int | None, board: str | None, seconds: float) -> Target:
    """Return `base` with a cost model fitted on `board`, or on the host if `board` is None.

    `base` defaults to the generic target for the machine's architecture.
    """
    with MeasuredLatencyProvider(resolve_target(base or "host", threads), board) as provider:
        machine = provider.measured_on
        if base is None and machine.architecture in ("x86-64", "arm64"):
            generic_target = resolve_target(machine.architecture, threads)
            machine_overrides = {
                "threads": threads or min(generic_target.threads, machine.cores),
                "core": None,
            }
            if (max_opset := get_max_opset(machine.onnxruntime)) < max(IR_VERSIONS):
                machine_overrides["opset"] = min(generic_target.opset, max_opset)
            provider.target = generic_target.model_copy(update=machine_overrides)
        provider.require_match()
        calibration = fitting.fit_calibration(provider, seconds)
    overrides = {"name": name, "description": f"Calibrated on {calibration.machine}", "any_cpu": False}
    return provider.target.model_copy(update={**overrides, "calibration": calibration})


def _format_checksum_line(body: bytes) -> bytes:
    return f"# Written by slimc calibrate. Checksum: {hashlib.sha256(body).hexdigest()[:16]}".encode()


def serialize_with_checksum(target: Target) -> bytes:
    """Return `target` as TOML, after a comment that lets `has_valid_checksum` detect later edits."""
    body = target.to_toml().encode()
    return _format_checksum_line(body) + b"\n" + body


def has_valid_checksum(content: bytes) -> bool:
    first_line, _, body = content.replace(b"\r\n", b"\n").partition(b"\n")
    return first_line == _format_checksum_line(body)
