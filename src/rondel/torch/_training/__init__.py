"""Tools for the training loop: sampler, weighted loss, monitor, join and checkpoints."""
