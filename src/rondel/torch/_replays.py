"""Gradients that the replay of a CUDA graph has made, with no hook of Rondel's running.

A program may capture its forward and backward passes, and call `step()` after each replay. That
step sees no pass, and would average the gradients a second time. The second average does no harm,
but it takes time, so it is left out where the graph is known to have made the first.
"""

from collections.abc import Iterable

from torch import Tensor

from rondel.torch import _autograd


class Replays:
    def __init__(self) -> None:
        self._last_pass_was_captured = self._has_local_graph = False
        self._stamps: list[_autograd.Stamp] = []

    def note_pass(self, *, is_captured: bool, reduces: bool) -> None:
        self._last_pass_was_captured = is_captured
        self._has_local_graph |= is_captured and not reduces
        self._stamps = []

    def note_step(self, gradients: Iterable[Tensor | None]) -> None:
        if self._last_pass_was_captured and not self._has_local_graph:
            self._stamps = [_autograd.Stamp(g) for g in gradients if g is not None]

    def have_reduced(self) -> bool:
        """Whether nothing but a replay, which reduces, can have written the gradients.

        A replay changes no tensor's version, and any other write in place does.
        """
        stamps = self._stamps
        return bool(stamps) and not any(s.is_gone() or s.is_changed() for s in stamps)
