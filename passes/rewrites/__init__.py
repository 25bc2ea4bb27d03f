"""Graph rewrites that preserve the outputs. Most modify their argument in place, so callers pass a copy."""
