"""Latency providers and the ssh connection to a board."""
