"""The seams through which a feature attaches to an optimizer.

base        `Strategy` decides when the ranks combine their work
listeners   a `StepListener` follows the gradients of a step
config      `Config` holds the options that every strategy reads
step_call   `StepCall` lets a hook change the arguments of `optimizer.step`
loss_scale  finds the scale of the optimizer's `GradScaler`
drift       warns if the ranks' replicas differ

The seam for how a bucket travels is `_reducer.comm`.
"""
