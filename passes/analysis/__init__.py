"""Graph analyses shared by passes: gradient probes, and residual-branch and gate matching."""
