"""`overlap_forward=True`: the next forward pass starts while gradients are in flight."""
