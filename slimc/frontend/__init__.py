"""Model loading, and capture into the IR with `torch.export`."""
