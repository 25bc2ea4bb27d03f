"""Baselines built from existing tools. They do not use slimc's compiler."""
