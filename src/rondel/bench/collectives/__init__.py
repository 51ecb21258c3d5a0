"""Benchmarks of single collectives, in the manner of nccl-tests.

`measure` times the calls that `contenders` binds to `operands`, and `table` prints the figures.
"""
