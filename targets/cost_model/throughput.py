"""A cost model derived from a core's peak throughput, for targets without a calibration."""

from slimc.targets.cost_model.features import CostModel
from slimc.targets.spec import Core

SPREAD = (0.6, 1.7)  # docs/targets.md compares these estimates with published timings
CALL_CYCLES = 2500
# Accounts for cache misses and thread synchronization. The only constant fitted to the published timings.
WHOLE_MODEL_FACTOR = 1.6
# Fraction of the peak rate that an optimized inner loop sustains, and speedup per additional thread.
PEAK_EFFICIENCY, THREAD_EFFICIENCY = 0.7, 0.7

# Cycles per unit of each term on a core with two 128-bit SIMD units. These are estimates, not measurements.
_GEMM = {"outputs": 1.2, "packed": 0.15, "rows": 10, "ragged_rows": 15, "copied": 0.1, "copies": 15, "groups": 500}
_THREADED: dict[str, dict[str, float]] = {
    "int8-direct": {"outputs": 0.8, "tap_blocks": 8},
    "int8-gemm": _GEMM,
    "int8-linear": _GEMM,
    "int8-matmul": {"outputs": 1.5, "spans": 2000},
    "int8-depthwise": {"depthwise_macs": 0.2, "outputs": 0.8, "taps": 2},
    "int8-ragged-depthwise": {"depthwise_macs": 0.4, "ragged_macs": 2, "outputs": 1.5, "taps": 4},
    "float-gemm": {**_GEMM, "packed": 0.6, "copied": 1},
    "float-linear": {"outputs": 0.5},
    "float-matmul": {"outputs": 0.5, "spans": 1000},
    "float-depthwise": {"depthwise_macs": 1.2, "outputs": 1},
    "int8-add": {"values": 0.9, "spans": 30},
    "int8-mul": {"values": 1.2, "spans": 30},
    "int8-sigmoid": {"values": 1},
    "int8-softmax": {"values": 6, "spans": 50},
    "int8-max-pool": {"values": 0.1, "ragged_values": 1.5},
    "int8-average-pool": {"values": 1.5},
    "int8-interpolate": {"values": 8},
    "int8-dequantize": {"values": 0.6},
    "float-quantize": {"values": 1},
    "float-add": {"values": 0.7, "spans": 30},
    "float-mul": {"values": 0.7, "spans": 30},
    "float-clip": {"values": 0.5},
    "float-sigmoid": {"values": 3},
    "float-hard-sigmoid": {"values": 1},
    "float-gelu": {"values": 6},
    "float-softmax": {"values": 5, "spans": 60},
    "float-norm": {"values": 5, "spans": 60},
    "float-max-pool": {"values": 0.8},
    "float-average-pool": {"values": 0.8},
    "float-interpolate": {"values": 8},
    "float-reduce": {"values": 1},
    "float-other": {"values": 2},
}
_SERIAL: dict[str, dict[str, float]] = {
    "int8-global-pool": {"values": 0.15},
    "int8-concat": {"values": 0.1, "rescaled": 1, "spans": 20},
    "int8-copy": {"values": 0.1, "spans": 20},
    "int8-clip": {"values": 0.1},
    "int8-cast": {"values": 0.4},
    "int8-gather": {"values": 0.1, "spans": 8},
    "int8-resize": {"values": 1.5},
    "int8-transpose": {"values": 0.4, "ragged_values": 1},
    "float-fold": {"values": 2},
    "float-skip-norm": {"values": 15},
    "int8-shuffle": {"values": 4},
    "int8-view": {"calls": 0},
    "float-global-pool": {"values": 0.4},
    "float-concat": {"values": 0.5, "spans": 20},
    "float-copy": {"values": 0.5, "spans": 20},
    "float-gather": {"values": 0.5, "spans": 8},
    "float-resize": {"values": 1.5},
    "float-transpose": {"values": 1.2},
    "float-shuffle": {"values": 4},
    "float-view": {"calls": 0},
}


def estimate_cost_model(core: Core, threads: int) -> CostModel:
    cycle_ms = 1e-6 / core.clock_ghz
    vector_ms = cycle_ms * (8 / core.float_macs_per_cycle) ** 0.75  # scales sublinearly with SIMD width
    speedup = 1 + THREAD_EFFICIENCY * (threads - 1)
    coefficients = {}
    for table, workers in ((_THREADED, speedup), (_SERIAL, 1.0)):
        for path, cycles in table.items():
            costs_ms = {term: count * vector_ms / workers for term, count in cycles.items()}
            if path.endswith(("direct", "gemm", "linear", "matmul")):
                peak = core.int8_macs_per_cycle if path.startswith("int8") else core.float_macs_per_cycle
                costs_ms["macs"] = cycle_ms / (peak * PEAK_EFFICIENCY * workers)
                costs_ms["weights"] = 1e-6 / core.memory_gb_per_s
            costs_ms.setdefault("calls", CALL_CYCLES * cycle_ms)
            coefficients[path] = {term: cost_ms * WHOLE_MODEL_FACTOR for term, cost_ms in costs_ms.items()}
    return CostModel(core.instructions, coefficients, SPREAD)
