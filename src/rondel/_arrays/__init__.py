"""Adapters let the collectives work on the arrays of any library.

`adapter` has the protocol, and finds the adapter for an array. NumPy's and CuPy's adapters are
here, and also serve other libraries through DLPack. `views` serves the front ends whose arrays are
immutable. torch's adapter is in `rondel.torch._comm.tensors`.
"""
