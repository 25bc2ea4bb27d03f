"""Target specifications, lowering to ONNX, and latency measurement and estimation."""
