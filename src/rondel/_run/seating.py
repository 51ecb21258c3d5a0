"""These pure functions make ranks of the processes that a cluster has started, wherever it has."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rondel._bootstrap import launchers, topology
from rondel.launch import arguments, network, rank_wrapper

_SETTING = re.compile(r"(RONDEL|HOROVOD|NCCL)_\w+")
_OF_ONE_RANK = re.compile(
    r"(HOROVOD_(LOCAL_|CROSS_)?(RANK|SIZE)|HOROVOD_HOSTNAME)"
    r"|(LOCAL_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE|RONDEL_SECRET"
)


class Site(NamedTuple):
    """Where the cluster has put one process, and what it has given it."""

    hostname: str
    kernel: str
    address: str
    gpus: Sequence[str] = ()


class Venue(NamedTuple):
    """Where the ranks meet, on rank 0's host."""

    master_port: int
    store_port: int
    addresses: Sequence[str]


class Seating:
    """The ranks of a host are consecutive. Hosts are the same as those that `init()` finds."""

    def __init__(self, sites: Sequence[Site]) -> None:
        hosts: dict[tuple[str, str], list[int]] = {}
        for index, site in enumerate(sites):
            hosts.setdefault((site.hostname, site.kernel), []).append(index)
        self.order = list(itertools.chain(*hosts.values()))
        """This list has each rank's index among the sites."""
        self._sites = [sites[index] for index in self.order]
        self._hosts = [number for number, own in enumerate(hosts.values()) for _ in own]
        self._counts = [len(own) for own in hosts.values()]
        self._local_ranks = topology.local_ranks(self._hosts)

    def name(self, rank: int) -> str:
        return f"rank {rank} on {self._sites[rank].hostname}"

    def peers(self) -> list[str]:
        """Return an address of each host but rank 0's."""
        return [self._sites[rank].address for rank in itertools.accumulate(self._counts[:-1])]

    def variables(self, rank: int, venue: Venue) -> dict[str, str]:
        """Return what `rondel run` would tell this rank of its place in the job."""
        local_rank, local_size = self._local_ranks[rank], self._counts[self._hosts[rank]]
        place = rank, len(self._sites), local_rank, local_size
        master = f"{venue.addresses[0]},{venue.master_port}"
        found = rank_wrapper.horovod_variables(*place, self._counts)
        found |= rank_wrapper.torch_variables(place, self._counts, master)
        found["HOROVOD_HOSTNAME"] = self._sites[rank].hostname
        found[launchers.OWN_STORE] = " ".join([str(venue.store_port), *venue.addresses])
        if gpus := _in_turn(self._sites[rank - local_rank :][:local_size]):
            if own := self._sites[rank].gpus:  # Ranks that share GPUs are out of turn.
                shift = (gpus.index(own[0]) - local_rank) % len(gpus)
                gpus = gpus[shift:] + gpus[:shift]
            found["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        return found


def _in_turn(sites: Sequence[Site]) -> list[str]:
    """NCCL needs each rank to see its neighbours' GPUs. All ranks' first GPUs come first."""
    rounds = itertools.zip_longest(*(site.gpus for site in sites))
    return list(dict.fromkeys(gpu for gpu in itertools.chain(*rounds) if gpu is not None))


def gpus_at(addresses: Sequence[str], visible: str) -> list[str]:
    """Spark numbers an executor's GPUs from 0, even if it sees only some of its host's."""
    own = visible.split(",") if visible else []
    if all(address.isdecimal() and int(address) < len(own) for address in addresses):
        return [own[int(address)] for address in addresses]
    return list(addresses)


def passed_on(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the caller's settings, which all ranks get. The rest describes the caller's host."""
    names = filter(_SETTING.fullmatch, environment)
    return {name: environment[name] for name in names if not _OF_ONE_RANK.fullmatch(name)}


def chosen(variables: Mapping[str, object] | None, role: str) -> dict[str, str]:
    """Return the user's variables as text, unless one would move a rank from its seat."""
    if not isinstance(variables, Mapping | None):
        raise TypeError(f"{role} must be a dict, not {type(variables).__name__}")
    for name in filter(_OF_ONE_RANK.fullmatch, variables or ()):
        raise ValueError(f"{role} cannot set {name}, since Rondel sets it for the ranks")
    return {name: str(value) for name, value in (variables or {}).items()}


def interfaces(nics: Iterable[str] | str | None) -> list[str]:
    names = arguments.split_names([nics] if isinstance(nics, str) else nics or ())
    network.check(names)
    return sorted(names) if isinstance(nics, set | frozenset) else names


def elastic_refusal(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{what} asks for an elastic job, which Rondel runs only under its own launcher: use "
        "`rondel run --min-np N --host-discovery-script SCRIPT`, or rondel.run(min_num_proc=N). "
        "On Ray or Spark, fix the number of ranks, and resume from a checkpoint after a failure."
    )
