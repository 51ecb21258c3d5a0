"""A rank's share of its host's cores."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

Core = Sequence[int]
"""The CPU numbers of one core's hardware threads."""


class Share(NamedTuple):
    cpus: frozenset[int] | None
    """To bind the rank to, if it is to be bound."""
    threads: int
    crowded: bool


def share(
    cores: Sequence[Core], quota: float, local_rank: int, local_size: int, threads: int | None
) -> Share:
    """`quota` is the cgroup's, and `threads` is the user's own choice.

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
    crowded = local_size > min(sum(map(len, cores)), quota)
    return Share(cpus if binds else None, threads, crowded)


def of(cpus: Iterable[int]) -> list[Core]:
    """The cores that these CPUs belong to, socket by socket."""
    found: dict[tuple[int, str], list[int]] = {}
    for cpu in sorted(cpus):
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        try:
            socket = int((topology / "physical_package_id").read_text())
            siblings = (topology / "thread_siblings_list").read_text()
        except OSError:  # some containers hide it
            socket, siblings = 0, str(cpu)
        found.setdefault((socket, siblings), []).append(cpu)
    return [found[key] for key in sorted(found, key=lambda key: key[0])]
