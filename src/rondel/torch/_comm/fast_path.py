"""Puts the native path before the collectives on tensors: see `_collectives/shortcuts.py`.

A torch that lacks DLPack's C table takes the Python functions for all calls.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from rondel import _core
from rondel._collectives import shortcuts
from rondel._collectives.shortcuts import Function
from rondel._core import Kind
from rondel.torch import _internals
from rondel.torch._comm.tensors import ADAPTER

_TYPES: list[type] = [Tensor, torch.nn.Parameter]
_TENSORS = _core.ArrayReader(
    types=_TYPES,
    exchange=getattr(Tensor, "__dlpack_c_exchange_api__", None),
    empty_like=torch.empty_like,
    empty=Tensor.new_empty,
    stream_of=ADAPTER.stream,
)
_COLLECTIVES = "reduce", "gather", "alltoall", "broadcast", "scatter", "send", "recv"
_WAITS = "barrier", "empty", "join", "poll", "synchronize"


def keep_compiler_out(names: Mapping[str, Any]) -> None:
    """Make a compiled step run a module's collectives as they are. `rank()` can still be traced."""
    for name, value in names.items():
        is_call = name in _WAITS or any(word in name for word in _COLLECTIVES)
        if is_call and inspect.isfunction(function := inspect.unwrap(value)):
            _internals.not_traced(function)


def native(kind: Kind, *, in_place: bool) -> _core.Shortcut:
    return shortcuts.native(kind, [_TENSORS], in_place=in_place)


def shortcut(kind: Kind, *, takes_arrays: bool = False) -> Callable[[Function], Function]:
    """Return a decorator for a function of `rondel.torch.mpi_ops`, which may take NumPy's too."""

    def wrap(general: Function) -> Function:
        readers = [_TENSORS, shortcuts.NUMPY] if takes_arrays else [_TENSORS]
        front = shortcuts.shortcut(kind, readers)(general)
        front.__module__ = "rondel.torch.mpi_ops"  # A pickle looks the function up there.
        return front

    return wrap


_internals.not_traced(shortcuts.plan)
