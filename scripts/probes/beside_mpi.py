"""Runs the `rondel` command on Open MPI's ranks, with Rondel connected as if there were no MPI.

Rondel then uses shared memory within a host and its own TCP between hosts, and MPI can take turns
with it in the same job. Usage: beside_mpi.py WORD..., with MASTER_ADDR and MASTER_PORT set.
"""

import os
import sys

import rondel.torch as hvd
from rondel._bootstrap import launchers, mpi
from rondel.cli import main

if __name__ == "__main__":
    hidden = {name: os.environ.pop(name) for name in launchers.VARIABLES if name in os.environ}
    os.environ["RANK"] = os.environ["OMPI_COMM_WORLD_RANK"]
    os.environ["WORLD_SIZE"] = hidden["OMPI_COMM_WORLD_SIZE"]
    hvd.init()
    assert not hvd.mpi_enabled()
    os.environ.update(hidden)
    mpi.start()
    sys.exit(main())
