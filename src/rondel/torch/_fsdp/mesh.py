"""Makes the device mesh on which FSDP shards. Its groups are Rondel's, whatever the default is."""

import itertools
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rondel._runtime import world
from rondel._runtime.process_sets import ranks_of
from rondel.torch._c10d.default_group import init_without_port
from rondel.torch._sharding import hosts
from rondel.torch._strategy.config import Config

_groups: "weakref.WeakKeyDictionary[world.World, dict[tuple[int, ...], Any]]"
_groups = weakref.WeakKeyDictionary()
_numbers = itertools.count()
_PREFIX = "rondel "
_LONGEST = timedelta(days=3650)


def require(config: Config) -> None:
    if len(ranks_of(config.process_set)) < world.size() and not dist.is_initialized():
        raise ValueError(
            "shard=3 needs torch.distributed, which the ranks of process_set= cannot start without "
            "the others. Call rondel.torch.init_process_group() on every rank first."
        )


def make(config: Config, device: torch.device) -> Any:
    """Return one row of ranks, or one for each host. All ranks of the set call this."""
    from torch.distributed.device_mesh import DeviceMesh

    init_without_port()
    rows = hosts.ranks_by_host(config.process_set)
    if not config.shard_within_hosts or len(rows) == 1:
        group = _group(sorted(ranks_of(config.process_set)))
        return DeviceMesh.from_group(group, device.type, mesh_dim_names=(_name("shard", group),))
    row = next(row for row in rows if world.rank() in row)
    column = [other[row.index(world.rank())] for other in rows]
    groups = [_group(column), _group(row)]
    names = _name("replicate", groups[0]), _name("shard", groups[1])
    return DeviceMesh.from_group(groups, device.type, rows, mesh_dim_names=names)


def is_own(mesh: Any) -> bool:
    return any(name.startswith(_PREFIX) for name in mesh.mesh_dim_names or ())


def _name(role: str, group: Any) -> str:
    """torch's caches take meshes of equal ranks and names for one, whatever their groups."""
    return f"{_PREFIX}{role} {vars(group).setdefault('_rondel_number', next(_numbers))}"


def _group(ranks: list[int]) -> Any:
    groups = _groups.setdefault(world.current(), {})
    if (group := groups.get(tuple(ranks))) is None or group.is_closed():
        seconds = min(world.current().settings.timeout or float("inf"), _LONGEST.total_seconds())
        group = groups[tuple(ranks)] = dist.new_group(
            ranks, timedelta(seconds=seconds), "rondel", use_local_synchronization=True
        )
    return group
