"""Benchmarks of slimc against existing tools. They take minutes to hours and are not part of the test suite."""

import slimc  # noqa: F401  Turns onnxruntime's telemetry off before any module here imports it.
