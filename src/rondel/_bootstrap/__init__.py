"""How the ranks of a job meet. No other folder of the library touches mpi4py.

protocol         `Bootstrap`, which is all that the rest of Rondel knows about how ranks meet
choice           picks the bootstrap that fits the launcher; a new one is added there
single, mpi      the bootstraps: one for a process on its own, and one over mpi4py
launchers, pmix  what the launchers' environment variables say
control_channel, shared_memory, topology   work over any bootstrap

A new way for tensors to travel between hosts belongs in csrc/transport. The launcher's wrapper
imports this package before every rank starts, so this file imports nothing.
"""
