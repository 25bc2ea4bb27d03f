"""The latency cost model: kernel extraction, features, microbenchmarks and fitting."""
