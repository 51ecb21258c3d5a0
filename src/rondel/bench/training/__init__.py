"""Benchmarks of training: `step`, `memory`, `overhead`, `commit` and `digits`.

`workloads` says what is trained, and `trainers` says how: with Rondel, with DDP, or alone.
"""
