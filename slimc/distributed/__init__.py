"""Data-parallel training under torchrun: the process group, and pickling of graphs between ranks."""
