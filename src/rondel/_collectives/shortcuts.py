"""The native path of the usual calls on a plain array: see `csrc/bindings/shortcut.hpp`.

Any other call goes on to the Python function, which also raises all errors about arguments.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from rondel import _checks, _core
from rondel._arrays import numpy_adapter
from rondel._arrays.adapter import Array, adapter_of
from rondel._collectives import handles, outputs, specs
from rondel._core import Kind
from rondel._runtime import world
from rondel._runtime.process_sets import ProcessSet

Function = TypeVar("Function", bound=Callable)

NUMPY = _core.ArrayReader(
    types=[np.ndarray],
    exchange=None,
    empty_like=np.empty_like,
    empty=numpy_adapter.ADAPTER.empty,
    stream_of=numpy_adapter.ADAPTER.stream,
)


def plan(
    kind: Kind, array: Array, option: Any, algorithm: Any, is_scaled: object
) -> _core.CollectiveSpec | None:
    """Return the spec of such calls, or None if they need the general way."""
    adapter, dtype = adapter_of(array), array.dtype
    if isinstance(array, np.ndarray):
        if dtype.kind not in "biufc" or not dtype.isnative:
            return None
    elif array.is_complex():  # DLPack does not say whether a tensor is conjugated.
        return None
    if kind in (Kind.ALLGATHER, Kind.ALLTOALL):
        return specs.movement(kind, adapter, dtype)
    if kind is Kind.BROADCAST:
        is_rank = _checks.is_whole(option) and 0 <= option < 2**31
        return specs.movement(kind, adapter, dtype, int(option)) if is_rank else None
    op = specs.Average if option is None else option
    if kind is Kind.REDUCESCATTER and op not in (specs.Average, specs.Sum):
        return None
    how = algorithm if kind is Kind.ALLREDUCE else "auto"
    return specs.reduction(kind, adapter, dtype, op, 2.0 if is_scaled else 1.0, algorithm=how)


def native(
    kind: Kind, readers: Sequence[_core.ArrayReader], *, in_place: bool, waits: bool = True
) -> _core.Shortcut:
    return _core.Shortcut(
        kind,
        in_place=in_place,
        waits=waits,
        readers=readers,
        plan=functools.partial(plan, kind),
        calls=handles,
        refuse_rows=outputs.refuse_rows,
    )


def shortcut(
    kind: Kind, readers: Sequence[_core.ArrayReader] = (NUMPY,)
) -> Callable[[Function], Function]:
    """Return a decorator that puts the native path before a public function.

    As in Horovod, the function's name says whether it works in place, and whether it waits.
    """

    def wrap(general: Function) -> Function:
        name, parameters = general.__name__, inspect.signature(general).parameters.values()
        path = native(kind, readers, in_place=name.endswith("_"), waits="_async" not in name)
        defaults = {p.name: None if p.default is p.empty else p.default for p in parameters}
        positional = sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
        front = path.before(general, defaults, positional, vars(world), ProcessSet)
        return cast(Function, functools.update_wrapper(front, general))

    return wrap


synchronize = functools.update_wrapper(
    _core.before_synchronize(handles.synchronize, handles.results), handles.synchronize
)
