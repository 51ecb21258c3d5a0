"""An optimizer's state, as checkpoints, elastic commits and broadcasts see it.

Two seams are here. An `Update` decides which rank holds which state, and a `Stateful` feature adds
state of its own. `reshard` moves shards between any numbers of ranks.
"""
