"""`shard=True` (ZeRO stage 1) and `master_weights=True` work through a subclass of `Update`.

update       hooks the work on shards into the optimizer's step. Start reading here
shards       runs the step on this rank's shards, and gathers the new weights
state        turns the shards' state into a plain state dict, and back
placement    decides which rank owns which rows
eligibility  decides whether an optimizer can work on shards
"""
