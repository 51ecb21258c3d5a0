"""A model's and an optimizer's state, as checkpoints, elastic commits and broadcasts see it.

Two seams are here. An `Update` decides which rank holds which state, and a `Stateful` feature adds
state of its own. `weights` and `own_state` fill this rank's `boxes` from the `pieces` that any
number of ranks have saved, at any stage.
"""
