"""Keeps FSDP's collectives paired when the ranks run different modules, or other numbers of passes.

Before each collective, the ranks say in one small allreduce what each wants to do next. Usually
that is the same. If not, the largest request wins, and the other ranks serve it and ask again: they
send their shards to a gather, and zeros to a reduction. A rank that reaches a `Stop` serves
until every rank is at one, and those at the earliest stop then leave.

    rank 0   gather 1   gather 2   forward ends   gather 2   reduce 2   gather 1   reduce 1   ...
    rank 1   gather 1   (serves)   forward ends   (serves)   (serves)   gather 1   reduce 1   ...
"""

import enum
import itertools
import weakref
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from rondel import _collectives
from rondel._arrays.numpy_adapter import ADAPTER
from rondel._collectives.labels import Label
from rondel._collectives.specs import Max
from rondel._errors import MismatchError, RondelError
from rondel._runtime import world
from rondel._runtime.process_sets import ProcessSet, ranks_of
from rondel.torch import _engine, _internals

_SPAN = 1 << 40
_NEXT = Label(
    "the next unit of a model with shard=3",
    role="weights",
    remedy="With shard=3, each pass needs the weights of all ranks. Run it on every rank, also "
    "to evaluate or to generate.",
)
_USED = Label("the used parameters of a model with shard=3", role="gradients")
_LOADED_APART = (
    "only some ranks have loaded weights into a model with shard=3, and each has kept only its "
    "part. Load them on every rank, or call broadcast_parameters with one of those as the root."
)


class Stop(enum.IntEnum):
    """The points at which the program may do anything next. An earlier one is larger."""

    FORWARD = -1
    BACKWARD = -2
    METHOD = -3
    STEP = -4


class Party(Protocol):
    """Has gradients that the ranks reduce together. A `Unit` also has weights to gather."""

    def has_gradients(self) -> Sequence[bool]: ...
    def reduce_now(self, used: Sequence[bool]) -> None: ...
    def end_pass(self) -> None: ...


class Turns:
    """All sharded models of the same ranks share one, since a pass may run through several."""

    def __init__(self, process_set: ProcessSet) -> None:
        self.process_set = process_set
        self.depth = 0
        """The number of units whose forward pass is running."""
        self.loaded: list[list[Tensor]] = []
        """The whole weights that this rank has loaded since its last turn, until a broadcast."""
        self._parties: weakref.WeakValueDictionary[int, Party] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._pass: _engine.EndOfBackward | None = None

    def enrol(self, party: Party) -> int:
        """Return the party's number. Every rank enrols the same parties, in the same order."""
        self._parties[number := next(self._numbers)] = party
        return number

    def wait_to_gather(self, number: int) -> None:
        # Requests win in the order in which a pass usually makes them, so no unit is sent twice.
        order = number if _internals.is_in_backward() else 2 * _SPAN - number
        self._wait(2 * order + 1, gathers=number)

    def wait_to_reduce(self, number: int) -> Sequence[bool]:
        """Return which of the party's parameters any rank has a gradient for."""
        own = self._parties[number].has_gradients()
        pattern = hash(tuple(own)) >> 2  # Unlike that of a text, this hash is the same everywhere.
        return own if self._wait(2 * number, pattern=pattern) else self._used(own)

    def stop(self, stop: Stop) -> None:
        self._wait(stop)

    def note_backward(self) -> None:
        """Stop at the end of the running pass, after the callbacks that FSDP has yet to queue."""
        if self._pass is None or not self._pass.is_pending():
            self._pass = _engine.EndOfBackward(self._queue_again)

    def _queue_again(self) -> None:
        self._pass = _engine.EndOfBackward(lambda: self.finish(Stop.BACKWARD))

    def finish(self, stop: Stop) -> None:
        """Reduce what this rank still holds, and serve the others until they have done so too."""
        if stop is Stop.STEP and _internals.is_in_backward():
            raise RuntimeError(
                "with shard=3, gradients are final only when backward() has returned, so a hook "
                "cannot step or clip with a distributed optimizer. Do that after backward()."
            )
        for _, party in sorted(self._parties.items(), reverse=True):
            party.end_pass()
        self._wait(stop)

    def _wait(self, request: int, *, gathers: int | None = None, pattern: int = 0) -> bool:
        """Return at this rank's turn. The result says whether all ranks have asked alike."""
        while True:
            loads = sum(map(len, self.loaded))
            own = np.array([request, pattern, loads], np.int64)
            most, negated = self._largest(np.stack([own, -own]), _NEXT).tolist()
            winner, are_equal = most[0], [a == -b for a, b in zip(most, negated, strict=True)]
            if not are_equal[2]:
                raise MismatchError(_LOADED_APART)
            while self.loaded:
                self.loaded.pop().clear()
            if winner == request:
                return all(are_equal)
            if winner < 0:
                continue
            order, is_gather = divmod(winner, 2)
            number = order if order < _SPAN else 2 * _SPAN - order
            if is_gather and number == gathers:
                return False
            if (party := self._parties.get(number)) is None:
                raise RondelError(
                    "another rank runs a model with shard=3 that this one has dropped"
                )
            if is_gather:
                party.gather_for_others()  # type: ignore[attr-defined]
            else:
                party.reduce_now(self._used(party.has_gradients()))

    def _used(self, own: Sequence[bool]) -> list[bool]:
        return self._largest(np.array(own, np.uint8), _USED).astype(bool).tolist()

    def _largest(self, values: np.ndarray, name: str) -> np.ndarray:
        return _collectives.allreduce(
            ADAPTER,
            values,
            name,
            Max,
            process_set=self.process_set,
            algorithm="auto",
            in_place=True,
        )


_by_world: "weakref.WeakKeyDictionary[world.World, dict[tuple[int, ...], Turns]]"
_by_world = weakref.WeakKeyDictionary()


def turns_of(process_set: ProcessSet) -> Turns:
    known, ranks = _by_world.setdefault(world.current(), {}), tuple(ranks_of(process_set))
    if ranks not in known or known[ranks].process_set.process_set_id is None:
        known[ranks] = Turns(process_set)
    return known[ranks]
