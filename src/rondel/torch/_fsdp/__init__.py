"""Stage 3, in which the weights are sharded too. torch's FSDP2 gathers them and reduces gradients.

`spreading` gives the `blocks` of a model to FSDP, on a `mesh` of Rondel's back end, and the earlier
parameters become `forwarders`. `passes` hooks the model, so that each `unit` asks for `turns` at
its collectives. `strategy` and `update` attach to the optimizer, and `gradients` serves clipping
and `GradScaler`. `meta` gives values to a model that has none, at any stage.

torch takes a second to import FSDP, so the functions that need it import it.
"""
