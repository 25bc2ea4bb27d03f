"""Channel, block and weight pruning."""
