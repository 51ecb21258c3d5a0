"""With `shard_within_hosts=True`, the ranks of each host hold one whole set of shards."""

import weakref

from rondel import _core
from rondel._bootstrap import topology
from rondel._runtime import world
from rondel._runtime.process_sets import PrivateSet, ProcessSet, registered
from rondel.torch._strategy.config import Config

_sets: "weakref.WeakKeyDictionary[world.World, dict[tuple[int, ...], PrivateSet]]"
_sets = weakref.WeakKeyDictionary()


def ranks_by_host(process_set: ProcessSet) -> list[list[int]]:
    """Return the set's ranks on each of its hosts. The host of its first rank comes first."""
    by_host = topology.ranks_by_host(world.current().hosts, registered(process_set).ranks)
    return list(by_host.values())


def require(config: Config) -> None:
    if not config.shard:
        raise ValueError("shard_within_hosts=True needs a stage too: pass shard=1, 2 or 3")
    by_host = sorted(ranks_by_host(config.process_set), key=len)
    if len(by_host[0]) != len(by_host[-1]):
        raise ValueError(
            "shard_within_hosts=True needs equally many ranks on every host, but one has "
            f"{_core.rank_list(by_host[0])}, and another {_core.rank_list(by_host[-1])}"
        )


def sharing_set(config: Config) -> ProcessSet:
    """Return the ranks among which this rank's shards are shared out. All of them call this."""
    by_host = ranks_by_host(config.process_set)
    if not config.shard_within_hosts or len(by_host) == 1:
        return config.process_set
    ranks = next(ranks for ranks in by_host if world.rank() in ranks)
    sets = _sets.setdefault(world.current(), {})
    if tuple(ranks) not in sets:
        title = f"the shards of {_core.rank_list(ranks)}"
        sets[tuple(ranks)] = PrivateSet(ranks, title, world.current().settings.timeout)
    return sets[tuple(ranks)]


def uses_network(process_set: ProcessSet) -> bool:
    return len(ranks_by_host(process_set)) > 1 or not world.current().groups.shares_memory
