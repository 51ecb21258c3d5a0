"""Rondel's own launcher, which takes the place of mpirun in a job without MPI.

    Job -> front --+-------------> daemon -> rank_wrapper -> the user's command
                   +-> ssh, srun -> daemon -> rank_wrapper -> the user's command

The `front` stands on the launcher's host, and a `daemon` on each host that has ranks. `routes` says
how the front reaches each daemon. They speak the `protocol` over the daemon's standard input and
output, so the launcher listens on no port. A daemon ends its ranks when its input ends, whatever
the cause.

These modules may import only the standard library, and modules that do likewise.
"""
