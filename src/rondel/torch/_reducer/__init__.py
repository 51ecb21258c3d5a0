"""Averages gradients in buckets while the backward pass runs, as DDP's reducer does.

Start with `reducer`. Autograd's `hooks` tell it when a gradient is ready, and it decides whether
the pass reduces. If so, a `grad_sync` sends each bucket of the `layout` through a `comm`, which
compression replaces. The other modules keep unusual loops right:

    gradient_record      the program writes into gradients, as `gradient_watch` and `grad_setter`
                         see: before their reduction (`local_guard`), or after it (`edits`)
    user_hooks           it has hooks of its own on parameters
    second_order         it differentiates the gradients
    unbucketed           a gradient is sparse, or comes late
    rescale              a sum is reduced twice
    broadcast_gradients  a rank skips a pass
    sharded_grad         a rank has only its own rows of a gradient
    joining              a rank runs out of data, perhaps within a step (`pass_weights`)
"""
