"""The weights that one optimizer trains on every rank, and the check that they stay equal.

A step may be traced again on some ranks only, with a new tape or optimizer each time. So a replica
outlives the trace, and counts its steps as they run.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rondel import _core
from rondel._collectives import objects
from rondel._collectives.labels import Label
from rondel._collectives.specs import Max
from rondel._core import Kind
from rondel._errors import MismatchError
from rondel._functional.call import Call
from rondel._functional.collectives import Collectives
from rondel._functional.framework import Framework
from rondel._interface import collectives
from rondel._runtime import world
from rondel._runtime.process_sets import ProcessSet, global_process_set, ranks_of
from rondel._training import drift, host_pool

_PERIOD = drift.PERIOD + 1
"""The period is prime, since models of one form that take turns share a count."""

REMEDY = (
    "Every rank must make the same calls: look for one that only some make. Gradients wait until "
    "every rank has reached its update, so give all ranks the same number of batches."
)

after_join: list[Callable[[ProcessSet], object]] = []


class _Registry:
    """The replicas that the ranks of one process set hold."""

    def __init__(self) -> None:
        self.replicas: dict[tuple[tuple[str, ...], int], Replica] = {}
        self.made = 0
        self.begun = 0
        """How many replicas have taken a step. Unlike `made`, this is the same on all ranks."""


_registries: "weakref.WeakKeyDictionary[world.World, dict[tuple[int, ...], _Registry]]" = (
    weakref.WeakKeyDictionary()
)


class Replica:
    def __init__(self, registry: _Registry) -> None:
        registry.made += 1
        self._registry, self.number = registry, registry.made
        """The number is for the timeline. Ranks do not compare it."""
        self.serial = 0
        """The replica's place among those that have taken a step, from 1."""
        self.steps = 0
        self.pool: host_pool.Claim | None = None
        self.collectives: Collectives | None = None
        self._tolerance = drift.Tolerance()
        self._owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def begin_step(self) -> bool:
        """Count a step, and return whether the weights are compared before it."""
        if not self.serial:
            self.serial = self._registry.begun = self._registry.begun + 1
        self.steps += 1
        host_pool.count_step()
        return drift.is_due(self.steps - 1, _PERIOD)

    def compare(self, call: Call, names: Sequence[str], sums: list[int], remedy: str) -> None:
        label = Label(
            "checksums of the weights", role="checksums", optimizer=self.number, remedy=REMEDY
        )
        steps, self.steps = self.steps, 0  # After an error, the next step is checked again.
        if (found := difference(call.but(name=label), names, sums)) is None:
            self._tolerance.note_equal()
        elif not self._tolerance.excuses(text := f"{found}, at step {steps}. {remedy}"):
            raise MismatchError(text)
        self.steps = steps

    def follow(self, through: Collectives, owners: Sequence[Any]) -> None:
        """Name variables, and objects with `all_variables`, that `join` brings up to date."""
        self.collectives = through
        self._owners.update({id(owner): owner for owner in owners})

    def share_passes(self) -> bool:
        """Average what the owners have accumulated, and return whether any of them accumulates."""
        owners = [one for one in list(self._owners.values()) if getattr(one, "passes", 1) > 1]
        for owner in owners:
            owner.share_accumulators()
        return bool(owners)

    def variables(self) -> list[Any]:
        owners = list(self._owners.values())
        lists = [o.all_variables() if hasattr(o, "all_variables") else [o] for o in owners]
        return [variable for variables in lists for variable in variables]


def _registry_of(process_set: ProcessSet) -> _Registry:
    by_ranks = _registries.setdefault(world.current(), {})
    return by_ranks.setdefault(tuple(ranks_of(process_set)), _Registry())


def replica_of(process_set: ProcessSet, entries: tuple[str, ...], anchor: object) -> Replica:
    """Find the replica with these weights. It lasts as long as `anchor`, or with None for good."""
    registry, key = _registry_of(process_set), (entries, id(anchor))
    if key not in registry.replicas:
        registry.replicas[key] = Replica(registry)
        if anchor is not None:
            weakref.finalize(anchor, registry.replicas.pop, key, None)
    return registry.replicas[key]


def difference(call: Call, names: Sequence[str], sums: list[int]) -> str | None:
    """Say which is the first weight whose checksum differs, and on which ranks."""
    own = drift.with_complements(np.array(sums, np.int64), np.stack)
    if not (differing := drift.differ(call.but(kind=Kind.ALLREDUCE, op=Max).run([own])[0])):
        return None
    index, ranks = differing[0], ranks_of(call.process_set)
    # Each rank fills its own place, so that ranks which have joined take part too.
    everyone = np.zeros(len(ranks), np.int64)
    everyone[ranks.index(world.rank())] = own[0, index] + 1
    (everyone,) = call.plain(Kind.ALLREDUCE, op=Max).run([everyone])
    by_rank = {rank: one for rank, one in zip(ranks, everyone, strict=True) if one > 0}
    first = min(by_rank)
    odd = [rank for rank, one in by_rank.items() if one != by_rank[first]]
    return f"{names[index]} differs between rank {first} and {_core.rank_list(odd)}"


def require_equal(
    framework: Framework, call: Call, titles: Sequence[str], values: Sequence[Any], advice: str
) -> None:
    def judge(sums: list[int]) -> None:
        if found := difference(call, titles, sums):
            raise MismatchError(f"{found}, {advice}.")

    if values:
        framework.checksums(values, lambda: True, judge)


def join(*, process_set: ProcessSet = global_process_set) -> int:
    """Wait until every rank has called `join`, and return the last rank that did.

    Meanwhile the other ranks' averages leave this rank out. Afterwards it gets their trained
    variables, and after `fit` the whole state. With a tape, broadcast the rest yourself.
    """
    last_rank = collectives.join(process_set=process_set)
    for function in after_join:
        function(process_set)
    _catch_up(process_set, last_rank)
    return last_rank


def _catch_up(process_set: ProcessSet, last_rank: int) -> None:
    registry = _registry_of(process_set)
    own = {one.serial: one for one in list(registry.replicas.values()) if one.serial}
    counts = registry.begun, {serial: replica.steps for serial, replica in own.items()}
    begun, steps = zip(
        *objects.allgather_object(counts, "steps at join()", process_set), strict=True
    )
    if idle := [r for r, n in zip(ranks_of(process_set), begun, strict=True) if n < max(begun)]:
        raise MismatchError(
            f"{_core.rank_list(idle)} joined before any step, and so cannot be sent the weights "
            "that the others have trained. Give every rank at least one batch."
        )
    for serial in sorted(set(own).intersection(*steps)):
        replica, taken = own[serial], {its[serial] for its in steps}
        replica.steps = max(taken)
        # Ranks that accumulate may have made other passes, though they have made the same steps.
        if (replica.share_passes() or len(taken) > 1) and replica.collectives is not None:
            replica.collectives.broadcast_variables(replica.variables(), last_rank, process_set)
