"""Averages gradients in buckets while the backward pass runs, as DDP's reducer does."""
