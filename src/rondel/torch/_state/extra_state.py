"""Stores the state of a `Stateful` feature as one entry of the optimizer's state dict.

    "rondel": {"version": 1, "kind": ..., "facts": ..., "keys": ..., "shared": ..., "own": ...}

`facts` is the metadata. `keys` has each parameter's name, or else its index, and `shared` and `own`
go by those keys. A plain optimizer ignores the entry.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rondel.torch._comm.tensors import parameters_of
from rondel.torch._state.stateful import ExtraState, state_owners

KEY = "rondel"
OPTIONS = "options"
"""The key in the metadata for options that the program may have changed since wrapping."""
_VERSION = 1

Entry = dict[str, Any]
Own = dict[Any, dict[str, Tensor]]


def save(optimizer: Optimizer) -> Entry | None:
    if (stateful := state_owners(optimizer).stateful) is None:
        return None
    state, keys = stateful.save(), keys_of(optimizer)
    shared, own = (
        {keys[p]: value for p, value in part.items() if p in keys}
        for part in (state.shared, state.own)
    )
    about = {"version": _VERSION, "kind": stateful.kind, "facts": state.metadata}
    return about | {"keys": list(keys.values()), "shared": shared, "own": own}


def check(entry: Entry | None) -> None:
    if entry is not None and entry["version"] != _VERSION:
        raise ValueError(
            f"this state's {KEY!r} entry has format version {entry['version']}, but this Rondel "
            f"reads only {_VERSION}: upgrade it"
        )


def load(optimizer: Optimizer, entry: Entry | None) -> None:
    check(entry)
    if (stateful := state_owners(optimizer).stateful) is None:
        return
    if entry is None or entry["kind"] != stateful.kind:
        return stateful.load(None)
    keys = keys_of(optimizer)
    by_key = dict(zip(entry["keys"], keys, strict=False))
    if set(entry["keys"]) == set(keys.values()):
        by_key = {key: parameter for parameter, key in keys.items()}
    shared, own = (
        {by_key[key]: value for key, value in entry[part].items() if key in by_key}
        for part in ("shared", "own")
    )
    stateful.load(ExtraState(entry["facts"], shared, own))


def without_own(entry: Entry | None) -> Entry | None:
    return entry and entry | {"own": {}}


def without_options(entry: Entry | None) -> Entry | None:
    """Drop the stored options, for an optimizer that is wrapped again with new ones."""
    return entry and entry | {"facts": {k: v for k, v in entry["facts"].items() if k != OPTIONS}}


def redistribute(
    entry: Entry | None, own_of: Callable[[int], Own], *, saved_ranks: int, rank: int, ranks: int
) -> Entry | None:
    """Give this rank its share of the saved ranks' residuals, so that their total effect stays."""
    if entry is None:
        return None
    sources = range(rank, saved_ranks, ranks) if saved_ranks >= ranks else [rank % saved_ranks]
    takers = len(range(rank % saved_ranks, ranks, saved_ranks)) if saved_ranks < ranks else 1
    weight = (1 if entry["facts"].get("sums") else ranks / saved_ranks) / takers
    total: Own = {}
    for source in sources:
        for key, values in own_of(source).items():
            sums = total.setdefault(key, {})
            sums.update({name: sums.get(name, 0) + weight * values[name] for name in values})
    return entry | {"own": total}


def keys_of(optimizer: Optimizer) -> dict[Tensor, Any]:
    names = state_owners(optimizer).names
    return {p: names.get(id(p), index) for index, p in enumerate(parameters_of(optimizer))}
