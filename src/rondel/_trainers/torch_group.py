"""Lets Accelerate find Rondel's ranks under any launcher, and make its collectives over Rondel."""

import os
from datetime import timedelta

import torch.distributed as dist

from rondel._collectives import ops
from rondel._interface.lifecycle import init
from rondel._runtime import world
from rondel.torch._c10d.default_group import init_process_group


def join(timeout: timedelta | None, *, replaces: bool) -> None:
    """Join the job, make torch's default group, and set the variables that torchrun would.

    With `replaces`, a default group of another back end gives way, unless further groups exist.
    """
    init()
    job = world.current()
    if job.size == 1:
        return
    if dist.is_initialized():
        init_process_group()  # This only compares the ranks.
        if replaces and dist.get_backend() != "rondel" and dist.get_pg_count() == 1:
            ops.barrier()  # The ranks may have met through that group's store.
            dist.destroy_process_group()
    init_process_group(timeout=timeout)
    place = {
        "RANK": job.rank,
        "WORLD_SIZE": job.size,
        "LOCAL_RANK": job.local_rank,
        "LOCAL_WORLD_SIZE": job.local_size,
    }
    os.environ.update({name: str(value) for name, value in place.items()})
    if job.local_size < job.size:  # Accelerate insists on an address, though the group exists.
        os.environ.setdefault("MASTER_ADDR", job.places[0].hostname)
