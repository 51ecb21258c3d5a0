"""Stages 1 and 2 of sharding, and `master_weights=True`, work through a subclass of `Update`.

Start with `update`. Its `stepping` works on the `shards` that `placement` gives to this rank, and
`gathering` hands out the new weights. The reducers of `stage1` and `stage2` send each rank only its
own rows of the gradients, by a `partition` of each bucket.
"""
