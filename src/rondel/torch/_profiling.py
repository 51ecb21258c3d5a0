"""Joins the two sides' profiling: torch's sees Rondel's calls, and the timeline torch's loop."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from rondel import _core
from rondel._timeline import marks
from rondel.torch import _internals

_numbers: dict[int, int] = {}
"""This dict numbers the optimizers by their `id`, in the order of their first traced steps."""
_stepping: set[int] = set()


def install() -> None:
    _internals.follow_profiler(_core.set_profiler)
    marks.on_switch(_follow_timeline)


def _follow_timeline() -> None:
    for owner, name in _internals.WAITS_FOR_DATA:
        method: Any = vars(owner)[name]
        if marks.is_on and not hasattr(method, "_rondel_timed"):
            setattr(owner, name, _timed(method))
        # Another library's wrapper around this one has its attributes too, and must stay.
        elif not marks.is_on and vars(method).get("_rondel_timed") == method:
            setattr(owner, name, method.__wrapped__)
    if marks.is_on:
        _hook_steps()


def _timed(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(method)
    @_internals.only_inner_frames_traced
    def timed(self: Any) -> Any:
        start = time.monotonic_ns()
        try:
            return method(self)
        finally:
            marks.add_loading(start)

    vars(timed)["_rondel_timed"] = timed
    return timed


@functools.cache
def _hook_steps() -> None:
    """The hooks stay, since a trace may end while another thread iterates over torch's table."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


@_internals.only_inner_frames_traced
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling() and marks.is_on:
        _stepping.add(id(optimizer))


@_internals.only_inner_frames_traced
def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    # A `step` that calls its base class's runs the hooks twice.
    if not torch.compiler.is_compiling() and id(optimizer) in _stepping:
        _stepping.discard(id(optimizer))
        marks.add_step(_numbers.setdefault(id(optimizer), len(_numbers) + 1))
