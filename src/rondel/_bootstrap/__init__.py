"""The ranks of a job meet through this package. No other folder of the library touches mpi4py.

`protocol` defines `Bootstrap`, which is all that Rondel knows of how ranks meet, and the bootstrap
of a lone process. `mpi` has the bootstrap over mpi4py, and `tcp` the one over Rondel's own mesh.
`choice` picks the way that fits the launcher, whose environment variables `launchers` reads.
`control_channel` and `topology` work over any bootstrap.

Without MPI, the `meeting` takes place in a `store`: `torch_store`, or `own_store`, which `srun`
locates for Slurm's tasks. The ranks agree there on a secret, and on one of their `interfaces`.

A new way for tensors to travel between hosts belongs in csrc/transport. The launcher's wrapper
imports this package before every rank starts, so this file imports nothing.
"""
