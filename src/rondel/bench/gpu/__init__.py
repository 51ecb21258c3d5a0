"""Benchmarks for a GPU: `targets` measures `kernel` and more, and `judging` gives the verdicts."""
