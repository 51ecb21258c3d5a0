"""Decides what each rank writes into a save. A box that several ranks hold is written once."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from rondel._errors import MismatchError, RondelError
from rondel._runtime import replicas
from rondel._storage.checkpoint.folder import COMMON
from rondel.torch import _internals
from rondel.torch._checkpoints.participants import Participants
from rondel.torch._comm.dtensors import is_dtensor
from rondel.torch._comm.tensors import in_order_of, parameters_of
from rondel.torch._state import extra_state, local, own_state
from rondel.torch._state.boxes import Box, box_of, own_part
from rondel.torch._state.pieces import first_holders
from rondel.torch._state.state_dicts import StateDict, numbered
from rondel.torch._state.stateful import state_owners
from rondel.torch._state.weights import Weights, put_shards_back, take_dtensors
from rondel.torch._strategy.checksums import fingerprint, on_host

Key = TypeVar("Key", bound=Hashable)
Holders = dict[int, Box]
"""The box that each group rank writes."""


class Contents:
    """Every rank makes this object, and then calls `take` and `files`, which copy no tensor."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, ranks: Participants) -> None:
        self._model, self._optimizer, self._ranks = model, optimizer, ranks
        if hasattr(optimizer, "average_weights"):
            optimizer.average_weights()
        put_shards_back(model)
        local.learn_ignored(model)
        self._has_local = _require_equal_replicas(model, optimizer, ranks)
        self._owners = state_owners(optimizer)
        self._owners.update.require_same_loads()
        self._files: dict[str, Any] = {}
        self._state_boxes: dict[int, Box] = {}
        self._weight_boxes: dict[str, Box] = {}

    def take(self) -> None:
        """Look at this rank's state. That may fail on some ranks, and involves no other."""
        model, optimizer, ranks = self._model, self._optimizer, self._ranks
        update = self._owners.update
        self._entry = extra_state.save(optimizer)
        if self._entry is not None:
            self._files[f"own-{ranks.rank}.pt"] = self._entry["own"]
        is_split = update.is_sharded or any(
            map(is_dtensor, [*model.parameters(), *model.buffers()])
        )
        self._has_part = is_split or ranks.is_first
        if not (self._has_part or self._has_local):
            return
        self._weights, self._own = model.state_dict(), update.local_state_dict(optimizer)
        self._parameters = numbered(optimizer, self._own)
        if self._has_local:
            taken = _take_local(model, self._weights, self._own, self._parameters, ranks)
            self._files[f"local-{ranks.rank}.pt"] = taken
        self._split = take_dtensors(self._weights)
        self._weight_boxes = {name: box_of(tensor) for name, tensor in self._split.items()}
        # Ranks may list their parameters in different orders, so files go by that of the names.
        self._ordered = in_order_of(self._owners.names, self._parameters.values())
        for position, parameter in enumerate(self._ordered if self._has_part else ()):
            if box := own_state.own_box(update, parameter):
                self._state_boxes[position] = box

    def files(self, extra: Any) -> dict[str, Any]:
        """Return the value of each file that this rank writes."""
        rank = self._ranks.rank
        weights = holders(self._weight_boxes, self._ranks)
        states = holders(self._state_boxes, self._ranks)
        if not self._has_part:
            return self._files
        if any(map(is_dtensor, _internals.tensors_in(extra))):
            raise ValueError(
                "extra has a DTensor, of which only the first rank's part would be saved. Pass its "
                "full_tensor(), or make it a buffer of the model"
            )
        shapes: dict[Any, Any] = {name: tensor.shape for name, tensor in self._split.items()}
        shapes |= dict(enumerate(parameter.shape for parameter in self._ordered))
        require_whole(dict([*weights.items(), *states.items()]), shapes)
        if parts := {n: own_part(t) for n, t in self._split.items() if rank in weights[n]}:
            self._files[f"weights-{rank}.pt"] = parts
        number_of = {id(parameter): number for number, parameter in self._parameters.items()}
        numbers = [number_of[id(parameter)] for parameter in self._ordered]
        own = self._own["state"]
        if any(rank in its for its in states.values()):
            self._files[f"rank-{rank}.pt"] = [
                own_state.plain(own.get(number, {})) if rank in states[position] else {}
                for position, number in enumerate(numbers)
            ]
        if not self._ranks.is_first:
            return self._files
        names = {id(parameter): name for name, parameter in self._model.named_parameters()}
        shared = {key: value for key, value in own.items() if key not in self._parameters}
        self._files[COMMON] = {
            "model": self._weights,
            "split": {name: (list(shapes[name]), _plain(its)) for name, its in weights.items()},
            "local_ranks": self._ranks.count if self._has_local else 0,
            "optimizer": self._own | {"state": shared},
            "kind": type(self._optimizer).__name__,
            "numbers": numbers,
            "names": [names.get(id(parameter)) for parameter in self._ordered],
            "shapes": [list(parameter.shape) for parameter in self._ordered],
            "boxes": [_plain(states[position]) for position in range(len(numbers))],
            "extra": extra,
            extra_state.KEY: (extra_state.without_own(self._entry), self._ranks.count),
        }
        return self._files


def holders(own: Mapping[Key, Box], ranks: Participants) -> dict[Key, Holders]:
    """Tell the other ranks this rank's boxes, and return who writes which."""
    everyone: dict[Key, Holders] = {}
    for rank, boxes in enumerate(ranks.gather(own)):
        for key, box in boxes.items():
            everyone.setdefault(key, {})[rank] = box
    return {key: first_holders(boxes) for key, boxes in everyone.items()}


def require_whole(found: Mapping[Any, Holders], shapes: Mapping[Any, tuple[int, ...]]) -> None:
    for key in [*shapes, *found]:
        name = key if isinstance(key, str) else f"the state of parameter {key}"
        if key not in shapes:
            raise ValueError(f"only some ranks have {name}")
        held, size = (
            sum(box.size for box in found.get(key, {}).values()),
            Box.whole(shapes[key]).size,
        )
        if held != size:
            raise ValueError(
                f"the ranks that take part hold {held} elements of {name}, which has {size}. All "
                "ranks that share it must take part, after init()"
            )


def _plain(boxes: Holders) -> dict[int, tuple]:
    return {rank: tuple(box) for rank, box in boxes.items()}


def _require_equal_replicas(model: nn.Module, optimizer: Optimizer, ranks: Participants) -> bool:
    """Raise if the ranks' parameters differ, and return whether any rank has local tensors."""
    if ranks.count == 1:
        return False
    owners = state_owners(optimizer)
    owners.reconcile_model()
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    parameters = in_order_of(
        names | dict(owners.names), [*model.parameters(), *parameters_of(optimizer)]
    )
    replicated = local.replicated(parameters, ranks.process_set)
    whole = [p for p in replicated if not (nn.parameter.is_lazy(p) or is_dtensor(p))]
    has_local = local.any_of([*parameters, *model.buffers()], ranks.process_set)
    everyone = ranks.gather((fingerprint(whole), has_local))
    by_rank = dict(zip(ranks.ranks, (its for its, _ in everyone), strict=True))
    if found := replicas.first_difference(by_rank, is_strict=True):
        odd = whole[min(found[0], len(whole) - 1)] if whole else None
        raise _drift(names.get(id(odd), "a parameter"), found[1])
    _require_equal_boxes({names[id(p)]: p for p in replicated if id(p) in names}, ranks)
    return any(has_local for _, has_local in everyone)


def _require_equal_boxes(parameters: Mapping[str, Tensor], ranks: Participants) -> None:
    """Compare the shards that several ranks hold, as they do with `shard_within_hosts`."""
    shared = {
        name: parameter
        for name, parameter in parameters.items()
        if is_dtensor(parameter) and any(p.is_replicate() for p in parameter.placements)  # type: ignore[attr-defined]
    }
    own: dict[tuple[str, Box], int] = {}

    def look() -> None:
        sums = on_host([own_part(parameter) for parameter in shared.values()])
        own.update(zip(((name, box_of(p)) for name, p in shared.items()), sums, strict=True))

    if problem := ranks.attempt(look):
        raise RondelError(f"nothing has been saved: {problem}")
    first: dict[tuple[str, Box], tuple[int, int]] = {}
    for rank, sums in zip(ranks.ranks, ranks.gather(own), strict=True):
        for key, checksum in sums.items():
            other, expected = first.setdefault(key, (rank, checksum))
            if checksum != expected:
                raise _drift(key[0], f"rank {other} and rank {rank}")


def _drift(name: str, between: str) -> MismatchError:
    return MismatchError(
        f"{name} differs between {between}, so nothing has been saved. {replicas.REMEDY}"
    )


def _take_local(
    model: nn.Module,
    weights: Weights,
    state_dict: StateDict,
    parameters: dict[Any, Tensor],
    ranks: Participants,
) -> dict[str, Any]:
    """Remove the local tensors and their state from the other arguments, and return them."""
    named = model.state_dict(keep_vars=True)
    names = [name for name, value in named.items() if local.is_local(value)]
    replicated = set(local.replicated(list(parameters.values()), ranks.process_set))
    numbers = [number for number in list(parameters) if parameters[number] not in replicated]
    states = state_dict["state"]
    for number in numbers:
        del parameters[number]
    return {
        "model": {name: weights.pop(name) for name in names},
        "state": {number: states.pop(number) for number in numbers if number in states},
    }
