"""Checks that third-party architectures are pruned, lowered and quantized correctly without hints."""
