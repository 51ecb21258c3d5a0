"""How the ranks of a job meet. No other folder of the library touches mpi4py.

protocol         `Bootstrap`, all that Rondel knows of how ranks meet, and that of a lone process
choice           picks the bootstrap that fits the launcher; a new one is added there
mpi              the bootstrap over mpi4py
launchers        what the launchers' environment variables say
control_channel, topology   work over any bootstrap

A new way for tensors to travel between hosts belongs in csrc/transport. The launcher's wrapper
imports this package before every rank starts, so this file imports nothing.
"""
