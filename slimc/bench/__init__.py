"""The latency gate behind `slimc bench`. Nothing here imports torch."""
