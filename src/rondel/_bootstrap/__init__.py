"""The ranks of a job meet through this package. No other folder of the library touches mpi4py.

`protocol` defines `Bootstrap`, which is all that Rondel knows of how ranks meet, and the bootstrap
of a lone process. `mpi` has the bootstrap over mpi4py. `choice` picks the bootstrap that fits the
launcher, so a new bootstrap is added there. `launchers` reads the launchers' environment variables.
`control_channel` and `topology` work over any bootstrap.

A new way for tensors to travel between hosts belongs in csrc/transport. The launcher's wrapper
imports this package before every rank starts, so this file imports nothing.
"""
