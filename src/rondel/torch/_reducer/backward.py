"""A backward pass may reach several optimizers. At its end they all reduce together."""

import weakref
from functools import partial
from typing import TYPE_CHECKING

from rondel._errors import RondelError
from rondel.torch import _internals

if TYPE_CHECKING:
    from rondel.torch._reducer.reducer import Reducer


class Pass:
    """A backward pass, and the reducers that it has reached."""

    _current: "Pass | None" = None

    def __init__(self) -> None:
        self._reducers: list[weakref.ref[Reducer]] = []
        ends = partial(_end, self._reducers), partial(_wake, self._reducers)
        self.running = _internals.BackwardPass(*ends).running

    @classmethod
    def reaching(cls, reducer: "Reducer") -> "Pass":
        """The running pass. Call it inside a gradient hook."""
        if cls._current is None or not cls._current.running():
            cls._current = Pass()
        cls._current._reducers.append(weakref.ref(reducer))
        return cls._current


@_internals.not_traced
def _wake(references: "list[weakref.ref[Reducer]]", _: object = None) -> None:
    """However a pass ends, the next gradient begins another."""
    for reference in references:
        if (reducer := reference()) is not None:
            reducer.listener.only_note(0)


def _end(references: "list[weakref.ref[Reducer]]") -> None:
    _wake(references)
    reducers = [reducer for reference in references if (reducer := reference()) is not None]
    # On another rank, the pass may have reached a part of the model that it did not reach here.
    fellows = {f for reducer in reducers for f in reducer.fellows if f.paused or not reducer.paused}
    for fellow in fellows.difference(reducers):
        fellow.count_pass()
        reducers.append(fellow)
    # Ranks may reach optimizers in different orders, so all buckets leave before any is awaited.
    reducers.sort(key=lambda reducer: (reducer.process_set.process_set_id or 0, reducer.number))
    for reducer in reducers:
        reducer.launch_after_pass()
    errors = []
    for reducer in reducers:
        try:
            reducer.end_pass()
        except RondelError as error:  # the others must still give their gradients back
            errors.append(error)
    if errors:
        raise errors[0]
