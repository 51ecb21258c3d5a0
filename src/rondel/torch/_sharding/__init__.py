"""`shard=True` (ZeRO stage 1) and `master_weights=True` work through a subclass of `Update`.

Start with `update`. It runs the step on the `shards` that `placement` gives to this rank.
"""
