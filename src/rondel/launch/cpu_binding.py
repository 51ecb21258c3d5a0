"""This module divides a host's cores among its ranks, and chooses their number of threads."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

Core = Sequence[int]
"""A core is given by the CPU numbers of its hardware threads."""


class CpuBinding(NamedTuple):
    cpus: frozenset[int] | None
    """The rank is bound to these CPUs. `None` leaves the rank unbound."""
    threads: int
    is_oversubscribed: bool


def choose(
    cores: Sequence[Core], quota: float, local_rank: int, local_size: int, threads: int | None
) -> CpuBinding:
    """Return one rank's binding, given the cgroup's `quota` and any `threads` that the user chose.

    Every rank of a host gets the same number of threads, since a step is as slow as its slowest
    rank. A rank is not bound if that would leave it fewer CPUs than threads, or if a quota shows
    that the machine's cores are not the job's to divide.
    """
    usable = min(len(cores), quota)
    threads = threads or max(1, int(usable / local_size))
    first, end = (len(cores) * i // local_size for i in (local_rank, local_rank + 1))
    cpus = frozenset(cpu for core in cores[first:end] for cpu in core)
    least = len(cores) // local_size * min(map(len, cores))
    binds = local_size > 1 and quota >= len(cores) and least >= threads
    is_oversubscribed = local_size > min(sum(map(len, cores)), quota)
    return CpuBinding(cpus if binds else None, threads, is_oversubscribed)


def cores_of(cpus: Iterable[int]) -> list[Core]:
    """Return the cores that these CPUs belong to, socket by socket."""
    found: dict[tuple[int, str], list[int]] = {}
    for cpu in sorted(cpus):
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        try:
            socket = int((topology / "physical_package_id").read_text())
            siblings = (topology / "thread_siblings_list").read_text()
        except OSError:  # Some containers hide the topology.
            socket, siblings = 0, str(cpu)
        found.setdefault((socket, siblings), []).append(cpu)
    return [found[key] for key in sorted(found, key=lambda key: key[0])]
