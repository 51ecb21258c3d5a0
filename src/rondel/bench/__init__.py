"""The benchmarks behind `rondel bench`. Everything in this package is internal.

All of them follow one method, since the same step can vary by half from one job to the next:

- The contenders run in one job, in turns, with a barrier before and after each turn. A round gives
  each contender one turn.
- A turn lasts as long as its slowest rank. Warm-up rounds are dropped; the figure is the median.
- Denormals are flushed, the alternatives get their best settings, and results are checked.

The command line needs `sweep` and `outcome`, so those two import neither torch nor MPI.
"""
