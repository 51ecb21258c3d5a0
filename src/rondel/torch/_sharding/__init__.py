"""`shard=True` (ZeRO-1) and `master_weights=True`: the step updates shards or float32 copies."""
