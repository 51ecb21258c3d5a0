"""`overlap_forward=True`: the next forward pass starts while gradients are in flight.

deferred_step    the strategy, which puts each bucket's update off until its weights are used
priority_sync    sends first the gradients of the layers that the forward pass needs first
parameter_guard  notices when the program uses a parameter whose update is pending
"""
