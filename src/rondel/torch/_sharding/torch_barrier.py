"""Shows the watchdog a rank that waits in torch's barrier over Gloo or NCCL.

Scripts often save on rank 0 while the others wait in a barrier. A sharded `state_dict()` then waits
for them too, but in another library they would only look late. So they meet in Rondel first.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import numpy as np
import torch.distributed as dist

from rondel._arrays.numpy_adapter import ADAPTER
from rondel._collectives import handles, ops
from rondel._collectives.specs import Max
from rondel._runtime import world
from rondel.torch import _internals


@dataclass
class _Barriers:
    counts: Counter[str] = field(default_factory=Counter)
    """The number of barriers so far in each of torch's groups."""
    unawaited: list[int] = field(default_factory=list)


_by_world: "weakref.WeakKeyDictionary[world.World, _Barriers]" = weakref.WeakKeyDictionary()


def watch() -> None:
    """Watch the barriers of the whole job from now on. Every rank calls this at the same point."""
    if dist.is_available():
        _by_world.setdefault(world.current(), _Barriers())
        _install()


@functools.cache
def _install() -> None:
    _internals.replace_inner(dist.barrier, _meeting_first)


def _meeting_first(plain: Callable) -> Callable:
    @functools.wraps(plain)
    @_internals.not_traced
    def barrier(group: Any = None, async_op: bool = False, *args: Any, **kwargs: Any) -> Any:  # noqa: FBT001, FBT002
        active = world.active
        if active in _by_world and not world.is_broken() and _is_whole_and_foreign(group):
            _meet(group or dist.group.WORLD, kwargs.get("timeout"), waits=not async_op)
        return plain(group, async_op, *args, **kwargs)

    return barrier


def _is_whole_and_foreign(group: Any) -> bool:
    return (
        dist.is_initialized()
        and dist.get_world_size(group) == dist.get_world_size() == world.size()
        and dist.get_backend(group) != "rondel"
    )


def _meet(group: Any, timeout: timedelta | None, *, waits: bool) -> None:
    barriers = _by_world[world.current()]
    for handle in [handle for handle in barriers.unawaited if handles.poll(handle)]:
        barriers.unawaited.remove(handle)
        handles.synchronize(handle)
    barriers.counts[group.group_name] += 1
    number = barriers.counts[group.group_name]
    name = f"torch.distributed.barrier() number {number} of group {group.group_name}"
    handle = ops.allreduce(ADAPTER, np.zeros(1, np.uint8), name, Max, wait=False)
    if not waits:
        return barriers.unawaited.append(handle)
    for operation in handles.operations_of(handle):
        operation.block(timeout.total_seconds() if timeout else _internals.timeout_of(group))
    handles.synchronize(handle)
