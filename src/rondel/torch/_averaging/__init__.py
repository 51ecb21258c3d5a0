"""Ways of training in which each rank steps on its own gradients, and weights are exchanged."""
