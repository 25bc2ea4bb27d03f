"""Approximate graph transforms, and BatchNorm re-estimation."""
