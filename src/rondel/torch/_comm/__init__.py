"""The collectives on torch's tensors, on top of `rondel._collectives`.

`tensors` is the adapter, and `streams` orders a call among torch's CUDA streams. `fast_path` lets
plain blocking calls skip Python and `torch.compile`, and `async_alltoall` overlaps with autograd.
`broadcast`, `allgather` and `sparse` move a model's tensors for the optimizer. `process_group`
starts `torch.distributed` beside Rondel.
"""
