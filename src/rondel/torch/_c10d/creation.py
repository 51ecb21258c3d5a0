"""Each of torch's groups is a private process set. The default group also starts Rondel."""

from typing import Any

import torch.distributed as dist

from rondel import _core
from rondel._bootstrap import launchers
from rondel._errors import RondelError
from rondel._interface import lifecycle
from rondel._runtime import world
from rondel._runtime.process_sets import PrivateSet
from rondel.torch import _internals
from rondel.torch._c10d.group import RondelGroup

_started: world.World | None = None
"""A default group has started this world, so the next one may replace it."""


def create(options: Any) -> RondelGroup:
    """torch calls this function on the group's members alone."""
    ranks, name = list(options.global_ranks_in_group), options.group_id
    seconds = options.timeout.total_seconds() or float("inf")
    if not ranks:
        _join(
            launchers.FormingGroup(options.group_rank, options.group_size, options.store, seconds)
        )
        _require_same_place(options.group_rank, options.group_size)
    else:
        _join_beside_another_back_end(ranks)
        _require_same_place(dist.get_rank(), dist.get_world_size())
    title = f"torch's group {name[:8]}" if ranks else "torch's default group"
    titles = [title, *[f"{title} for GPUs"] * _internals.has_cuda()]
    sets = [PrivateSet(ranks or list(range(options.group_size)), one, seconds) for one in titles]
    return RondelGroup(sets, options.store, seconds)


def _join(group: launchers.FormingGroup) -> None:
    global _started
    if (old := world.active) is not None:
        if old is not _started or (old.rank, old.size) == group[:2]:
            return
        lifecycle.shutdown()
    launchers.forming = group
    try:
        lifecycle.init()
    finally:
        launchers.forming = None
    _started = world.active


def _join_beside_another_back_end(ranks: list[int]) -> None:
    if not world.is_initialized() and len(ranks) < dist.get_world_size():
        raise RondelError(
            f"a group of only {_core.rank_list(sorted(ranks))} cannot start Rondel. Call "
            "rondel.init() on every rank first, or make Rondel the default group's back end."
        )
    lifecycle.init()


def _require_same_place(rank: int, size: int) -> None:
    if (rank, size) != (world.rank(), world.size()):
        raise RondelError(
            f"this process is torch's rank {rank} of {size}, but Rondel's rank {world.rank()} of "
            f"{world.size()}. Give torch the launcher's rank and size, as "
            "rondel.torch.init_process_group() does."
        )
