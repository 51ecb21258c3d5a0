"""Averages gradients in buckets while the backward pass runs, as DDP's reducer does.

Start with `reducer`. Autograd's `hooks` tell it when a gradient is ready, and it decides whether
the pass reduces. If so, a `grad_sync` sends each bucket of the `layout` through a `comm`, which
compression replaces. `unbucketed`, `rescale` and `broadcast_gradients` keep unusual loops right.
"""
