"""Hooks the work on pieces and master weights into an optimizer's step, and out again."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from rondel._runtime.process_sets import ProcessSet
from rondel.torch import _internals
from rondel.torch._sharding.shards import Shards
from rondel.torch._sharding.state import ShardState
from rondel.torch._strategy import closures


class Sharding(ShardState):
    def __init__(
        self,
        optimizer: Optimizer,
        plain: type,
        title: str,
        names: Mapping[int, str],
        process_set: ProcessSet | None,
        has_masters: bool,
    ) -> None:
        shards = Shards(optimizer, plain, title, names, process_set, has_masters)
        super().__init__(optimizer, shards, plain)
        self.is_closed = False
        self._late_load = ""
        # The program's own hooks see whole gradients before the step, and whole weights after it.
        begin, end = map(torch.compiler.disable, (self._begin_step, self._end_step))
        self.last_before = optimizer.register_step_pre_hook(begin)
        self._first_after = _internals.run_first(optimizer.register_step_post_hook(end))
        if has_masters:  # float16 gradients must stay scaled until they are float32
            _internals.take_scaled_gradients(optimizer, True)

    def remove(self, optimizer: Optimizer) -> None:
        """The optimizer is left with the state of its pieces, so load a whole one next."""
        self.last_before.remove()
        self._first_after.remove()
        _internals.take_scaled_gradients(optimizer, self.shards.skips_by_itself)

    def _begin_step(self, optimizer: Any, args: tuple, kwargs: dict) -> closures.Arguments:
        if self.is_closed:
            raise RuntimeError(
                f"sharded {self.shards.title} was closed, and has only this rank's part of its "
                "state. To go on alone, take state_dict() on every rank, and load it after close()."
            )
        if (closure := closures.closure_in(args, kwargs)) is not None:
            with torch.enable_grad():
                loss = closure()
            args, kwargs = closures.with_closure(args, kwargs, lambda: loss)
        self._late_load = self.before_step()
        return (self.shards.begin_step(optimizer), *args[1:]), kwargs

    def _end_step(self, optimizer: Optimizer, *_: object) -> None:
        self.shards.end_step(optimizer, self._late_load)
