"""The compile pipeline: model and data setup, the passes, export and the output directory."""
