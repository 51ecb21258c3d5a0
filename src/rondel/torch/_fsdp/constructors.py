"""Finds constructors that write into parameters, since on the meta device that has no effect.

A write through `.data` leaves no trace in a tensor, and a copy of a layer has lost its traces. So
this reads the names in a constructor's code, and in that of the functions that it mentions.
"""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType

from torch import Tensor, nn

_INITIALIZERS = "reset_parameters", "_reset_parameters", "_init_weights"
_TRUSTED = "torch", "transformers"
"""The layers of these packages do all their initialization in the `_INITIALIZERS`."""
_WRITES = {"data"} | {
    name
    for name in [*dir(Tensor), *dir(nn.init)]
    if name.endswith("_") and not name.startswith(("_", "requires_grad", "share_memory"))
}
_LISTINGS = {"parameters", "named_parameters"}


def writes_parameters(module: nn.Module) -> bool:
    """Test whether the constructor seems to write parameters, other than through an initializer."""
    kind: type = type(module)
    names, assigned = _names_in_constructor(kind)
    leaves = {name.rpartition(".")[2] for name, _ in module.named_parameters()}
    if "Parameter" in names and assigned & leaves:
        return True
    return bool(names & _WRITES and names & (leaves | _LISTINGS))


@functools.lru_cache(256)
def _names_in_constructor(kind: type) -> tuple[set[str], set[str]]:
    """Return all names, and those of the attributes that it assigns on objects other than self."""
    names: set[str] = set()
    assigned: set[str] = set()
    pending, seen = [vars(base).get("__init__") for base in kind.__mro__], set()
    while pending:
        function = pending.pop()
        if isinstance(function, FunctionType | staticmethod | classmethod):
            function = inspect.unwrap(function)  # type: ignore[arg-type]
        if not isinstance(function, FunctionType) or function in seen or _is_trusted(function):
            continue
        seen.add(function)
        for code in _nested(function.__code__):
            names.update(code.co_names)
            assigned.update(_assigned_to_others(code))
            for name in set(code.co_names).difference(_INITIALIZERS):
                pending += [function.__globals__.get(name)]
                pending += [vars(base).get(name) for base in kind.__mro__]
    return names, assigned


def _is_trusted(function: FunctionType) -> bool:
    return (function.__module__ or "").partition(".")[0] in _TRUSTED


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _nested(constant) if isinstance(constant, CodeType) else ()


def _assigned_to_others(code: CodeType) -> Iterator[str]:
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for load, store in itertools.pairwise(steps):
        # One instruction may load two variables, of which the second is the object.
        owners = load.argval if isinstance(load.argval, tuple) else (load.argval,)
        if store.opname == "STORE_ATTR" and owners[-1:] != ("self",):
            yield store.argval
