"""The collectives on torch's tensors, on top of `rondel._collectives`.

`tensors` is the adapter, and `streams` orders a call among torch's CUDA streams. `differentiable`
and `async_alltoall` add gradients, `fast_path` lets plain blocking calls skip Python, and
`compiler` keeps `torch.compile` out. `broadcast`, `allgather` and `sparse` move a model's tensors
for the optimizer. `process_group` starts `torch.distributed` beside Rondel.
"""
