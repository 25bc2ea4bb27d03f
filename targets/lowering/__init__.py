"""Lowering from the IR to ONNX."""
