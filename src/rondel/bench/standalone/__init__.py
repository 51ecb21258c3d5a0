"""Benchmarks that start without a launcher, and the `plots` that they draw.

`sweep` and `recovery` launch jobs of their own, and `simulation` needs no job.
"""
