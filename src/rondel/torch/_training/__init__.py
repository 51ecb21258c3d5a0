"""Tools for a training loop: checkpoints, `join`, the sampler, `weighted_loss` and the monitor."""
