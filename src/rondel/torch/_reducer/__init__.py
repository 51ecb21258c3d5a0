"""Averages gradients in buckets while the backward pass runs, as DDP's reducer does.

One step goes through these files in this order:

    parameter_tracker  finds the parameters to reduce, which may change at any step
    layout             assigns their gradients to buckets (see also `assignment` and `bucket`)
    hooks              hears from autograd that a gradient is ready
    reducer            decides whether this backward pass reduces. Start reading here
    grad_sync          sends each bucket when it is full, and puts the results into `.grad`
    comm               carries one bucket. Compression replaces this part
    backward           finishes the pass for all optimizers that it has reached

`unbucketed`, `sum_rescale`, `broadcast_gradients` and `active_ranks` keep unusual loops right.
"""
