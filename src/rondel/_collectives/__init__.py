"""Each collective is written once here, for the arrays of any library. Every front end calls these.

`ops` has the calls on one array, `grouped` those on several, and `objects` those on Python objects.
A call gets its checked options from `specs`, and reaches its arrays through an adapter of
`rondel._arrays`. `handles` tracks the calls in flight, and `labels` names Rondel's own calls.
"""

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
