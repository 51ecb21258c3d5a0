"""Each module here lets one framework run a `Call`. The front ends import the one that they need.

`jax_internals` and `tensorflow_internals` hold all use of those frameworks' private names.
"""
