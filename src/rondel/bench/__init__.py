"""The benchmarks behind `rondel bench`. Everything in this package is internal.

The same step can vary by half from one job to the next, so all benchmarks follow one method:

- The contenders run in one job (`job`), in turns, with a barrier before and after each (`timing`).
- Barriers and totals never pass through the engine that is being measured (`comm`).
- A turn lasts as long as its slowest rank. Warm-up turns are dropped; the figure is the median.
- Denormals are flushed, Rondel's peers get their best settings, and results are checked.

`collectives`, `training` and `gpu` hold the benchmarks that run as a job, and `standalone` holds
the others. The command line imports `cases` and `outcome`, so those two need neither torch nor MPI.
"""
