"""onnxruntime sessions, batch inference and the timing agent."""
