"""Saves a model and its optimizer so that no rank needs more than its own part of the state.

    folder/checkpoint.json        which save is the latest whole one, and its files' checksums
    folder/save-ID/checkpoint.json   a copy, from which a damaged index can be restored
    folder/save-ID/common.pt      the model, the optimizer's groups, `extra`, and who has which rows
    folder/save-ID/rank-N.pt      the optimizer's state of that rank's shards
    folder/save-ID/own-N.pt       with compression, that rank's residuals
    folder/save-ID/local-N.pt     with `mark_local`, that rank's own tensors and their state

A save counts from the moment at which checkpoint.json is replaced.
"""

import contextlib
import copy
import functools
import os
import pickle
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rondel._collectives.labels import EVERY_RANK_MUST_CALL, Label
from rondel._collectives.objects import allgather_object
from rondel._errors import MismatchError, RondelError
from rondel._runtime import replicas, world
from rondel._runtime.process_sets import global_process_set, group_rank, ranks_of
from rondel._storage.checkpoint import checksums, index
from rondel._storage.checkpoint import folder as folders
from rondel._storage.checkpoint.folder import COMMON
from rondel._storage.lock import in_step
from rondel.torch._comm.broadcast import is_plain
from rondel.torch._comm.tensors import ADAPTER, in_order_of, parameters_of
from rondel.torch._state import extra_state, local
from rondel.torch._state.reshard import Rows, Shard, reshard
from rondel.torch._state.state_dicts import StateDict, numbered, require_kind
from rondel.torch._state.stateful import state_owners
from rondel.torch._state.update import Update
from rondel.torch._strategy.checksums import fingerprint


def save_checkpoint(
    folder: str | os.PathLike, model: nn.Module, optimizer: Optimizer, extra: Any = None
) -> None:
    """Replace the checkpoint in `folder`. Every rank calls this, with a folder that all can reach.

    The model and `extra`, such as the step and a scheduler's state, are those of the first rank.
    Replicas that `averaging=` has let differ are first averaged. Any other difference between the
    ranks' parameters raises `MismatchError`, unless they were given to `mark_local`.
    """
    ranks, owners = _Participants(optimizer, "save_checkpoint()"), state_owners(optimizer)
    if hasattr(optimizer, "average_weights"):
        optimizer.average_weights()
    local.learn_ignored(model)
    has_local = _require_equal_replicas(model, optimizer, ranks)
    job = world.current().job if world.is_initialized() else None
    replacement = folders.Replacement(Path(folder), job)
    save = Path(folder) / ranks.gather(replacement.save.name)[0]
    owners.update.require_same_loads()
    entry = extra_state.save(optimizer)
    written: dict[str, index.Sums] = {}

    def store(name: str, value: object) -> None:
        save.mkdir(parents=True, exist_ok=True)
        folders.write(save / name, functools.partial(torch.save, value))
        _read(save / name)  # What would be refused later must not replace a good checkpoint.
        written[name] = checksums.of_file(save / name)

    def write() -> None:
        if entry is not None:
            store(f"own-{ranks.rank}.pt", entry["own"])
        if not (owners.update.is_sharded or ranks.is_first or has_local):
            return
        own, weights = owners.update.local_state_dict(optimizer), model.state_dict()
        parameters = numbered(optimizer, own)
        if has_local:
            store(f"local-{ranks.rank}.pt", _take_local(model, weights, own, parameters, ranks))
        if not (owners.update.is_sharded or ranks.is_first):
            return
        # Ranks may list their parameters in different orders, so files go by that of the names.
        ordered = in_order_of(owners.names, parameters.values())
        number_of = {id(parameter): number for number, parameter in parameters.items()}
        numbers = [number_of[id(parameter)] for parameter in ordered]
        store(f"rank-{ranks.rank}.pt", [own["state"].get(n, {}) for n in numbers])
        if not ranks.is_first:
            return
        placement = map(owners.update.owners_of, ordered)
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        shared = {key: value for key, value in own["state"].items() if key not in parameters}
        common = {
            "model": weights,
            "local_ranks": ranks.count if has_local else 0,
            "optimizer": own | {"state": shared},
            "kind": type(optimizer).__name__,
            "numbers": numbers,
            "names": [names.get(id(parameter)) for parameter in ordered],
            "shapes": [list(parameter.shape) for parameter in ordered],
            "rows": [{rank: list(rows) for rank, rows in its.items()} for its in placement],
            "extra": extra,
            extra_state.KEY: (extra_state.without_own(entry), ranks.count),
        }
        store(COMMON, common)

    def begin() -> None:
        with in_step(ranks.gather) as pulse:
            if ranks.is_first:
                replacement.begin(pulse)

    def commit() -> str | None:
        files = {name: its for some in ranks.gather(written) for name, its in some.items()}
        return ranks.attempt_on_first(lambda: replacement.commit(files))

    with contextlib.closing(replacement):
        if problem := ranks.attempt(begin) or ranks.attempt(write) or commit():
            if not folders.counts(save):
                shutil.rmtree(save, ignore_errors=True)
            ranks.gather(None)  # No rank's files are left when the lock goes.
            failure = f"cannot save to {folder}, which is as it was"
        else:
            problem = ranks.attempt_on_first(replacement.remove_earlier)
            failure = f"the save to {folder} may not be on the disk yet"
    ranks.gather(None)  # The lock is free before any rank goes on to save with another set.
    if problem:
        raise RondelError(f"{failure}: {problem}")


def load_checkpoint(folder: str | os.PathLike, model: nn.Module, optimizer: Optimizer) -> Any:
    """Load the checkpoint in `folder`, and return its `extra`. Every rank calls this.

    Any number of ranks may have saved it. The optimizer may be sharded, or not, or a plain one in a
    process that has not called `init()`.
    """
    ranks, update = _Participants(optimizer, "load_checkpoint()"), state_owners(optimizer).update
    if update.is_closed:  # The optimizer needs the whole state, to go on alone.
        update = Update()
    found: dict[str, Any] = {}

    def read(save: Path) -> None:
        found.update(_read(save / COMMON))
        # The files are mapped, and a later save removes them.
        for key in found.keys() & {"optimizer", "extra", extra_state.KEY}:
            found[key] = copy.deepcopy(found[key])
        own = _read_local(save, found.get("local_ranks", 0), ranks)
        found["model"].update(own["model"])
        _require_fit(model.state_dict(), found["model"])
        require_kind(optimizer, found["kind"])
        entry, saved_ranks = found.get(extra_state.KEY, (None, 0))
        extra_state.check(entry)
        found[extra_state.KEY] = extra_state.redistribute(
            entry,
            lambda rank: _read(save / f"own-{rank}.pt"),
            saved_ranks=saved_ranks,
            rank=ranks.rank,
            ranks=ranks.count,
        )
        found["optimizer"] = _read_shards(save, found, model, optimizer, update)
        found["optimizer"]["state"].update(copy.deepcopy(own["state"]))

    with contextlib.ExitStack() as pins:
        if problem := _read_latest(Path(folder), ranks, pins, read):
            raise RondelError(f"cannot load {folder}, and nothing has changed: {problem}")
        model.load_state_dict(found["model"])
        ranks.gather(None)  # The save stays until every rank has copied the model out of it.
    update.load_local_state_dict(optimizer, found["optimizer"])
    extra_state.load(optimizer, found[extra_state.KEY])
    return found["extra"]


def _require_equal_replicas(model: nn.Module, optimizer: Optimizer, ranks: "_Participants") -> bool:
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
    own = fingerprint([p for p in replicated if not nn.parameter.is_lazy(p)])
    everyone = ranks.gather((own, local.any_of([*parameters, *model.buffers()], ranks.process_set)))
    by_rank = dict(zip(ranks.ranks, (its for its, _ in everyone), strict=True))
    if found := replicas.first_difference(by_rank, is_strict=True):
        name = names.get(id(replicated[min(found[0], len(replicated) - 1)]), "a parameter")
        raise MismatchError(
            f"{name} differs between {found[1]}, so nothing has been saved. {replicas.REMEDY}"
        )
    return any(has_local for _, has_local in everyone)


def _take_local(
    model: nn.Module,
    weights: dict[str, Any],
    state_dict: StateDict,
    parameters: dict[Any, Tensor],
    ranks: "_Participants",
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


def _read_local(save: Path, saved_ranks: int, ranks: "_Participants") -> dict[str, Any]:
    if not saved_ranks:
        return {"model": {}, "state": {}}
    if saved_ranks != ranks.count:
        raise ValueError(
            f"it holds the local tensors of {saved_ranks} ranks, so it needs that many ranks, not "
            f"{ranks.count}"
        )
    return _read(save / f"local-{ranks.rank}.pt")


def _read_shards(
    save: Path, common: dict[str, Any], model: nn.Module, optimizer: Optimizer, update: Update
) -> StateDict:
    """Return this rank's local state dict. Parameters are matched by their names in the model."""
    state_dict, by_name = common["optimizer"], dict(model.named_parameters())
    parameters = numbered(optimizer, state_dict)
    number_of = {id(parameter): number for number, parameter in parameters.items()}
    groups = enumerate(state_dict["param_groups"])
    group_of = {number: index for index, group in groups for number in group["params"]}
    position_of = {}
    listed = zip(common["numbers"], common["names"], common["shapes"], strict=True)
    for position, (number, name, shape) in enumerate(listed):
        parameter = by_name.get(name, parameters[number])
        if id(parameter) not in number_of or list(parameter.shape) != shape:
            raise ValueError(f"the optimizer lacks {name or 'a parameter'}, of shape {shape}")
        if group_of[number] != group_of[number_of[id(parameter)]]:
            raise ValueError(f"{name} was in group {group_of[number]}, and is now in another")
        position_of[number_of[id(parameter)]] = position
    states_of = functools.cache(lambda rank: _read(save / f"rank-{rank}.pt"))

    def saved(number: Any, wanted: Rows) -> Iterator[Shard]:
        if (position := position_of.get(number)) is not None:
            for rank, (start, stop) in common["rows"][position].items():
                if wanted.overlap(rows := Rows(start, stop)):
                    yield rows, states_of(rank)[position]

    update.refresh(optimizer)
    own = reshard(state_dict, parameters, wanted=update.own_rows, saved=saved)
    for number in own["state"].keys() & parameters.keys():
        own["state"][number] = {key: _copy(value) for key, value in own["state"][number].items()}
    return own


def _read_latest(
    folder: Path, ranks: "_Participants", pins: contextlib.ExitStack, read: Callable[[Path], None]
) -> str | None:
    """Check one save on all ranks, and then read it. Return the problem, if any rank has one."""
    latest = index.EMPTY

    def pin() -> None:
        nonlocal latest
        latest = folders.pin_latest(folder, pins)

    if problem := ranks.attempt_on_first(pin):
        return problem
    latest = ranks.gather(latest)[0]
    if latest.save is None:
        # The first rank looks last, since another job may be making its first save meanwhile.
        is_seen = any(ranks.gather(os.path.exists(folder / index.NAME)))
        if is_seen and not ranks.gather(os.path.exists(folder / index.NAME))[0]:
            return "the first rank cannot see it: use a folder that all hosts share"
        raise FileNotFoundError(f"there is no checkpoint in {folder}: nothing has been saved there")
    save = folder / latest.save
    # Hosts may have copies of their own, and then each copy is checked by the ranks that see it.
    copies = ranks.gather(_identity(save / COMMON))
    own = copies[ranks.rank]
    part, parts = copies[: ranks.rank].count(own), copies.count(own)
    problem = ranks.attempt(lambda: checksums.check(save, latest, part, parts))
    problem = problem or ranks.attempt(lambda: read(save))
    # On a file system with no locks, a later save may have removed this one meanwhile.
    if problem and not ranks.gather(ranks.is_first and folders.counts(save))[0]:
        return _read_latest(folder, ranks, pins, read)
    return problem


class _Participants:
    """The ranks that train with an optimizer. Before `init()`, that is only this process."""

    def __init__(self, optimizer: Optimizer, call: str) -> None:
        self._name = Label(f"{call}, which every rank must call", remedy=EVERY_RANK_MUST_CALL)
        self.process_set = getattr(optimizer, "process_set", global_process_set)
        is_alone = not (world.is_initialized() and self.process_set.included())
        self.ranks = [] if is_alone else ranks_of(self.process_set)
        self.rank = 0 if is_alone else group_rank(self.process_set)
        self.count, self.is_first = max(len(self.ranks), 1), self.rank == 0

    def gather(self, value: Any) -> list[Any]:
        if self.count == 1:
            return [value]
        return allgather_object(value, self._name, self.process_set)

    def attempt(self, action: Callable[[], object]) -> str | None:
        """Run the action on every rank, and return the problem of the first rank that has one."""
        problem = None
        try:
            action()
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        for member, text in enumerate(self.gather(problem)):
            if text:
                return f"on rank {self.ranks[member]}, {text}" if self.count > 1 else text
        return None

    def attempt_on_first(self, action: Callable[[], object]) -> str | None:
        return self.attempt(action if self.is_first else lambda: None)


def _identity(path: Path) -> tuple[int, int] | None:
    """Return a value that is equal on all hosts that share the file, and differs for a copy."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns


def _require_fit(own: dict[str, Any], saved: dict[str, Any]) -> None:
    """Raise for a misfit now, since `load_state_dict` would first change the other weights."""
    for name in own | saved:
        if name not in own or name not in saved:
            raise ValueError(f"only the {'model' if name in own else 'checkpoint'} has {name}")
        if torch.is_tensor(own[name]) and not nn.parameter.is_lazy(own[name]):
            here, there = list(own[name].shape), list(saved[name].shape)
            if here != there:
                raise ValueError(f"{name} has the shape {here}, but {there} in the checkpoint")


def _read(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        others = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        raise ValueError(
            f"{path.name} may hold only tensors, numbers, strings, lists and dicts, not {others}. "
            "Convert those, or allow them with torch.serialization.add_safe_globals"
        ) from None
    except RuntimeError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def _copy(value: Any) -> Any:
    """Copy into huge pages, since most of a load's time goes on page faults in new memory."""
    if type(value) is not torch.Tensor or not is_plain(value):
        return copy.deepcopy(value)
    return ADAPTER.empty(value, None).copy_(value.detach()).requires_grad_(value.requires_grad)
