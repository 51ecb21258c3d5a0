"""The places of a job's ranks, and the hosts and shares of cores that follow from them."""

import contextlib
import functools
import itertools
import math
import os
import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

_MOST_THREADS = 16


@dataclass(frozen=True)
class Place:
    """The place where one rank runs. Rondel finds hosts itself, as MPI's may be NUMA domains."""

    hostname: str
    kernel: str
    """Containers on one machine are different hosts, but compete for its cores."""
    cores: frozenset[int]
    quota: float
    """The rank's cgroup allows so many cores' worth of time."""
    node: int = -1
    """All of the rank's cores are on this memory node. It is -1 if they are on several."""
    threads: int | None = None
    """The rank has been given so many threads, if anyone has said."""

    @classmethod
    def here(cls) -> "Place":
        cores = frozenset(os.sched_getaffinity(0))
        given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        threads = int(given) if given.isascii() and given.isdecimal() and len(given) < 6 else None
        return cls(socket.gethostname(), kernel(), cores, _cpu_quota(), _node_of(cores), threads)


@functools.cache
def kernel() -> str:
    return _first_line("/proc/sys/kernel/random/boot_id") or socket.gethostname()


def host_numbers(places: Sequence[Place]) -> list[int]:
    """Return each rank's host, numbered in order of appearance."""
    numbers: dict[tuple[str, str], int] = {}
    return [numbers.setdefault((p.hostname, p.kernel), len(numbers)) for p in places]


def local_ranks(hosts: Sequence[int]) -> list[int]:
    """Return each rank's number among the ranks of its host."""
    counters = {host: itertools.count() for host in hosts}
    return [next(counters[host]) for host in hosts]


def has_own_core(places: Sequence[Place], rank: int) -> bool:
    """Return whether this rank can spin without keeping another from running."""
    own = places[rank]
    machine = [place for place in places if place.kernel == own.kernel]
    rivals = [place for place in machine if place.cores & own.cores]
    cores = frozenset().union(*(place.cores for place in rivals))
    return len(rivals) <= len(cores) and len(machine) <= own.quota


def share_of_cores(places: Sequence[Place], rank: int) -> int:
    """Return how many threads of this rank can run while those of all others do."""
    own = places[rank]
    machine = [place for place in places if place.kernel == own.kernel]
    rivals = sum(1 for place in machine if place.cores & own.cores)
    return max(1, int(min(len(own.cores) / rivals, own.quota / len(machine))))


def threads_of(places: Sequence[Place], rank: int) -> int:
    """Return the number of threads for a large operation. More would not find the memory faster."""
    return min(share_of_cores(places, rank), places[rank].threads or _MOST_THREADS, _MOST_THREADS)


def _node_of(cores: frozenset[int], nodes: Path = Path("/sys/devices/system/node")) -> int:
    with contextlib.suppress(OSError):
        for name in os.listdir(nodes):
            if (number := name.removeprefix("node")).isdecimal():
                mask = int(_first_line(f"{nodes}/{name}/cpumap").replace(",", "") or "0", 16)
                if all(mask >> core & 1 for core in cores):
                    return int(number)
    return -1


def _cpu_quota() -> float:
    own = _first_line("/proc/self/cgroup").removeprefix("0::")
    folders = [Path(own), *Path(own).parents] if own.startswith("/") else [Path("/")]
    limits = [_first_line(f"/sys/fs/cgroup{folder}/cpu.max").split() for folder in folders]
    limits.append([_first_line(f"/sys/fs/cgroup/cpu/cpu.cfs_{x}_us") for x in ("quota", "period")])
    return min(
        (int(limit[0]) / int(limit[1]) for limit in limits if limit and limit[0].isdecimal()),
        default=math.inf,
    )


def _first_line(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read().partition(b"\n")[0])
    except OSError:
        return ""


def advice_on_cores(places: Sequence[Place], rank: int, threads: int, available: int) -> str:
    """Say what to change if a rank has far too few cores, or too many threads for those it has.

    `available` is how many cores the launcher may use on that rank's host.
    """
    own = places[rank]
    machine = [place for place in places if place.kernel == own.kernel]
    in_use = frozenset().union(*(place.cores for place in machine))
    if 2 * len(in_use) <= min(available, own.quota) and len(own.cores) <= 2:
        return (
            f"the ranks on {own.hostname} are bound to {len(in_use)} of its {available} CPUs. Add "
            "--bind-to none to mpirun and set OMP_NUM_THREADS, or start the job with `rondel run`."
        )
    share = share_of_cores(places, rank)
    if threads >= 2 * share:
        return (
            f"each rank on {own.hostname} runs {threads} threads, but its share of the CPUs is "
            f"{share}. Set OMP_NUM_THREADS={share}, or start the job with `rondel run`."
        )
    return ""


def ranks_by_host(hosts: Sequence[int], ranks: Iterable[int]) -> dict[int, list[int]]:
    """Group these ranks by their hosts' numbers. The host of the first rank comes first."""
    by_host: dict[int, list[int]] = {}
    for rank in ranks:
        by_host.setdefault(hosts[rank], []).append(rank)
    return by_host
