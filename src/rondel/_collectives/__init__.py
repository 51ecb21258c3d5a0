"""Each collective once, for any array library. Every front end calls these."""

from rondel._collectives.ops import (
    allgather,
    allreduce,
    alltoall,
    barrier,
    broadcast,
    join,
    reducescatter,
    refuse_adasum,
    start_averaging_with,
    transfer,
)

__all__ = [
    "allgather",
    "allreduce",
    "alltoall",
    "barrier",
    "broadcast",
    "join",
    "reducescatter",
    "refuse_adasum",
    "start_averaging_with",
    "transfer",
]
