"""The back end of `torch.distributed`, in Python alone, so that the core links no libtorch.

`creation` answers torch's request for a group, and joins the job if need be. `group` adds torch's
calls to the `bare_group`, and makes them on the flat `buffers` of their tensors. A call's `work` is
waited for, or gives one of the `futures`. `default_group` is the way in from Rondel's side.
"""
