"""The training logic that needs no framework: buckets, the sampler and the drift check."""
