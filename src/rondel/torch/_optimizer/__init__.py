"""Turns the arguments of `DistributedOptimizer` into a wrapped optimizer.

`options` checks each argument, and `compatibility` checks their pairs. `attachment` then picks the
features and hooks them into `step()`, and `wrapper` adds the optimizer's new methods.
"""
