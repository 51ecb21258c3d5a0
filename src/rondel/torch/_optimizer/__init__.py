"""Turns the arguments of `DistributedOptimizer` into a wrapped optimizer.

options        checks each argument by itself
compatibility  declares which options go together
attachment     picks the strategy, the bucket comm and the update, and hooks them into `step()`
wrapper        has the methods that the optimizer gains
grad_scaler    makes torch's `GradScaler` wait for the reduced gradients
cores          advises a job that wastes its cores
"""
