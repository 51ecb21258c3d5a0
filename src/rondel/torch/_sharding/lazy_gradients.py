"""Makes the gradients of stage 1 whole at the moment when the program reads one.

A program may read on one rank only, and even after the step. So that rank summons the others, whose
background threads join its allgather. A summons spreads along a binary tree of the ranks.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from rondel._errors import RondelError
from rondel._runtime import world
from rondel._runtime.process_sets import group_rank, ranks_of
from rondel.torch import _internals
from rondel.torch._reducer import grad_setter
from rondel.torch._sharding.partial_gradients import Knowledge, PartialGradients
from rondel.torch._strategy.config import Config

_DROPPED = -1
"""With this in place of a reduction's number, a rank tells itself that its optimizer is gone."""
_all: "weakref.WeakSet[LazyGradients]" = weakref.WeakSet()


class LazyGradients:
    """Follows one optimizer's reductions. It outlives the optimizer until no rank needs it."""

    def __init__(self, config: Config) -> None:
        self.world, self._config = world.current(), config
        assert self.world.watchdog is not None
        self._summons = self.world.watchdog.summons
        self._name = f"gradients-{config.process_set.process_set_id}-{config.number}"
        ranks, own = ranks_of(config.process_set), group_rank(config.process_set)
        places = (own - 1) // 2, 2 * own + 1, 2 * own + 2
        self._neighbours = [ranks[place] for place in places if 0 <= place < len(ranks)]
        self._lock = threading.RLock()
        self._number = 0
        self._partial: PartialGradients | None = None
        self._is_in_step = False
        """True once all ranks have reached the step that follows the reduction."""
        self._early: list[tuple[int, ...]] = []
        """The summons for a reduction that this rank has not finished yet."""
        self.is_exposed = True
        """True if the program may hold a gradient, which it could read without being seen."""
        self.was_read = False
        self.on_first_read: Callable[[], None] | None = None
        self._summons.offer(self._name, self)
        _all.add(self)
        _watch_forks()

    @property
    def is_partial(self) -> bool:
        """True if this rank's program has not seen the gradients, which may thus be partial."""
        return self._partial is not None and not self.is_exposed

    @property
    def held(self) -> Collection[int]:
        """The ids of the parameters whose gradients are from the last reduction."""
        return () if (partial := self._partial) is None else partial.held

    def begin(self, number: int, partial: PartialGradients | None) -> None:
        """Take the result of a reduction, which is whole if `partial` is None."""
        with self._lock:
            self._number, self._partial, self._is_in_step = number, partial, False
            early, self._early, self.on_first_read = self._early, [], None
        for numbers in early:
            self._summons.send([self.world.rank], self._name, *numbers)

    def forget(self) -> None:
        """Free the rows of the last reduction, since every rank has begun the next."""
        with self._lock:
            self._partial = None

    def make_whole(self) -> None:
        if self.held:
            self._learn(Knowledge.WHOLE)

    def enter_step(self) -> None:
        with self._lock:
            self._is_in_step = True
            if self._partial is not None:
                self._partial.apply_factors()

    def norm(self, parameters: Sequence[Tensor]) -> Tensor | None:
        """Return the 2-norm of the gradients, or None if it has to come from whole ones.

        A rank that has read them, and changed nothing, gets the same bits as those that have not.
        Within the step it is too late, since the other ranks can no longer wait for the factor.
        """
        partial = self._partial
        if (
            partial is None
            or self._is_in_step
            or not partial.held.keys() >= set(map(id, parameters))
        ):
            return None
        self._learn(Knowledge.WHOLE if self.is_exposed else Knowledge.NORMS)
        with self._lock:
            if self.is_exposed and not partial.have_their_norms(parameters):
                return None
            return partial.norm(parameters)

    def scale(self, parameters: Sequence[Tensor], factor: Tensor) -> None:
        with self._lock:
            assert self._partial is not None
            self._partial.scale(parameters, factor)

    def close(self) -> None:
        try:
            if self.world is world.active and not world.is_broken():
                self.finish()
        except RondelError:
            pass  # The job has failed, which the next call will show.
        finally:
            self._summons.withdraw(self._name)
            grad_setter.unfollow(self)
            with self._lock:
                if self._partial is not None:
                    self._partial.abandon()
                self.forget()

    def close_in_background(self) -> None:
        """The garbage collector calls this, which must not wait for other ranks."""
        if self.world is world.active:
            self._summons.send([self.world.rank], self._name, _DROPPED, 0, 0)

    # `grad_setter` calls the following methods.

    def before_read(self) -> None:
        self.make_whole()
        self.is_exposed = self.was_read = True
        if (callback := self.on_first_read) is not None:
            self.on_first_read = None
            callback()

    def before_clear(self, parameter: Tensor) -> None:
        with self._lock:
            if self._partial is not None:
                self._partial.release(parameter)

    # `Summons` calls the following methods.

    def answer(self, *numbers: int) -> None:
        number, knowledge, is_in_step = numbers
        if number == _DROPPED:
            return self.close()
        with self._lock:
            if number > self._number:
                self._early.append(numbers)
            elif number == self._number:
                if is_in_step:
                    self.enter_step()
                self._learn(Knowledge(knowledge))

    def finish(self) -> None:
        if self._config.process_set.process_set_id is not None:
            self._learn(Knowledge.WHOLE)

    def _learn(self, knowledge: Knowledge) -> None:
        with self._lock:
            if (partial := self._partial) is None or partial.knowledge >= knowledge:
                return
            if self.world is not world.active:
                raise RondelError(
                    f"the gradients of sharded {self._config.title} cannot be gathered in a forked "
                    "process, or after the job has failed"
                )
            numbers = self._number, int(knowledge), int(self._is_in_step)
            self._summons.send(self._neighbours, self._name, *numbers)
            # The program may be reading under a trace, a transform or inference mode.
            with _internals.unobserved(), torch.inference_mode(mode=False), torch.no_grad():
                partial.learn(knowledge)


@functools.cache
def _watch_forks() -> None:
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


def _before_fork() -> None:
    """The child could not gather the gradients that it inherits."""
    for lazy in list(_all):
        if lazy.world is world.active and not world.is_broken():
            with contextlib.suppress(RondelError):  # The next call will show that failure.
                lazy.make_whole()


def _after_fork() -> None:
    """A thread that the child lacks may have held a lock."""
    for lazy in _all:
        lazy._lock = threading.RLock()
