"""Says once if a job under plain mpirun wastes its cores."""

import functools
import os

import torch

from rondel._bootstrap import topology
from rondel._reporting import notices
from rondel._runtime import world as _world


@functools.cache
def advise() -> None:
    world = _world.current()
    if world.rank != 0 or "_RONDEL_ADDED" in os.environ:  # `rondel run` binds the ranks.
        return
    threads = 1 if "OMP_NUM_THREADS" in os.environ else torch.get_num_threads()
    by_mpirun = "OMPI_COMM_WORLD_SIZE" in os.environ
    available = len(os.sched_getaffinity(os.getppid())) if by_mpirun else 0
    if advice := topology.advice_on_cores(world.places, world.rank, threads, available):
        notices.show(f"Rondel: {advice}")
