"""An optimizer's state, as checkpoints, elastic commits and broadcasts see it.

update       the seam for how the update is made, and so for which rank holds which state
stateful     the seam for a feature's own state, such as a compressor's residuals
extra_state  stores that state in the state dict
reshard      turns the shards of any number of ranks into those that this rank needs
state_dicts  numbers the parameters, and moves master weights in and out of their state
transfer     sends a state dict without copying its tensors
"""
