"""The state of a compressor, or of a way of averaging, as one entry of the optimizer's state dict.

    "rondel": {"version": 1, "kind": ..., "facts": ..., "keys": ..., "shared": ..., "own": ...}

`keys` has each parameter's name, or else its place. `shared` and `own` go by those keys. The first
is the same on every rank, and the second is one rank's own. A plain optimizer passes over it all.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.optim import Optimizer

from rondel.torch._comm.tensors import parameters_of

KEY = "rondel"
OPTIONS = "options"
"""The fact that holds what the program may have changed since it wrapped the optimizer."""
_VERSION = 1

Entry = dict[str, Any]
Own = dict[Any, dict[str, Tensor]]


class Extras(NamedTuple):
    facts: dict[str, Any]
    shared: Mapping[Tensor, Any]
    own: Mapping[Tensor, dict[str, Tensor]]


class Holder(Protocol):
    kind: str

    def save(self) -> Extras: ...

    def load(self, extras: Extras | None) -> None:
        """With none, it starts afresh."""


def holder_of(optimizer: Optimizer) -> Holder | None:
    return getattr(optimizer, "_holder", None)


def plain_state(optimizer: Optimizer) -> dict[str, Any]:
    """Its state dict, without the entry."""
    return getattr(optimizer, "_plain_state", optimizer.state_dict)()


def save(optimizer: Optimizer) -> Entry | None:
    if (holder := holder_of(optimizer)) is None:
        return None
    extras, keys = holder.save(), keys_of(optimizer)
    shared, own = (
        {keys[p]: value for p, value in part.items() if p in keys}
        for part in (extras.shared, extras.own)
    )
    about = {"version": _VERSION, "kind": holder.kind, "facts": extras.facts}
    return about | {"keys": list(keys.values()), "shared": shared, "own": own}


def check(entry: Entry | None) -> None:
    if entry is not None and entry["version"] != _VERSION:
        raise ValueError(
            f"this state's {KEY!r} entry has format version {entry['version']}, but this Rondel "
            f"reads only {_VERSION}: upgrade it"
        )


def load(optimizer: Optimizer, entry: Entry | None) -> None:
    check(entry)
    if (holder := holder_of(optimizer)) is None:
        return
    if entry is None or entry["kind"] != holder.kind:
        return holder.load(None)
    keys = keys_of(optimizer)
    by_key = dict(zip(entry["keys"], keys, strict=False))
    if set(entry["keys"]) == set(keys.values()):
        by_key = {key: parameter for parameter, key in keys.items()}
    shared, own = (
        {by_key[key]: value for key, value in entry[part].items() if key in by_key}
        for part in ("shared", "own")
    )
    holder.load(Extras(entry["facts"], shared, own))


def without_own(entry: Entry | None) -> Entry | None:
    return entry and entry | {"own": {}}


def without_options(entry: Entry | None) -> Entry | None:
    """For an optimizer that is wrapped again, whose new arguments count."""
    return entry and entry | {"facts": {k: v for k, v in entry["facts"].items() if k != OPTIONS}}


def taken_over(
    entry: Entry | None, own_of: Callable[[int], Own], saved: int, place: int, ranks: int
) -> Entry | None:
    """With this rank's share of what `saved` ranks had of their own, so that its effect stays."""
    if entry is None:
        return None
    sources = range(place, saved, ranks) if saved >= ranks else [place % saved]
    takers = len(range(place % saved, ranks, saved)) if saved < ranks else 1
    weight = (1 if entry["facts"].get("sums") else ranks / saved) / takers
    total: Own = {}
    for source in sources:
        for key, values in own_of(source).items():
            sums = total.setdefault(key, {})
            sums.update({name: sums.get(name, 0) + weight * values[name] for name in values})
    return entry | {"own": total}


def keys_of(optimizer: Optimizer) -> dict[Tensor, Any]:
    names = getattr(optimizer, "_names", {})
    return {p: names.get(id(p), place) for place, p in enumerate(parameters_of(optimizer))}
