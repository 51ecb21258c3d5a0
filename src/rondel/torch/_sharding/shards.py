"""Lets an optimizer step on this rank's shards of its parameters, or on float32 copies of them.

To do so, `step()` runs on a shallow copy of the optimizer whose `param_groups` hold the shards. A
step pre-hook swaps that copy in, so the program's own `param_groups` never change.
`optimizer.state[parameter]` is the state of this rank's shard.
"""

import functools
import itertools
import operator
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel._collectives.labels import Label
from rondel._runtime.process_sets import group_rank, ranks_of
from rondel.torch import _internals
from rondel.torch._comm import streams
from rondel.torch._comm.allgather import InPlaceAllgather
from rondel.torch._comm.parts import has_own_memory, parts_of
from rondel.torch._comm.tensors import parameters_of
from rondel.torch._sharding import eligibility, placement
from rondel.torch._state.reshard import Rows, all_rows, axis_of, cut
from rondel.torch._strategy.config import Config

HALVES = torch.float16, torch.bfloat16
_LISTS = "params", "param_names"
_NBYTES, _SHAPE = operator.attrgetter("nbytes"), operator.attrgetter("shape")


class Shards:
    """Knows the owners of each parameter, and holds this rank's shards and master weights."""

    def __init__(
        self, optimizer: Optimizer, config: Config, *, is_sharded: bool, has_masters: bool
    ) -> None:
        self.config, self.is_sharded, self.has_masters = config, is_sharded, has_masters
        self.rank = group_rank(config.process_set) if is_sharded else 0
        self.ranks = len(ranks_of(config.process_set)) if is_sharded else 1
        self.masters: dict[Tensor, Tensor] = {}
        self.handles_found_inf = _internals.takes_scaled_gradients(optimizer)
        self._owners: dict[int, tuple[Tensor, placement.Owners]] = {}
        self._shapes: dict[int, torch.Size] = {}
        self._are_plain = True
        # Frozen parameters are shared out on their own, since they may never have any state.
        self._elements = {trains: [0] * self.ranks for trains in (True, False)}
        # torch.compile knows the copy and its tensors by identity, and would compile new ones anew.
        self._copy: Optimizer = object.__new__(config.optimizer_class)
        self._shards: dict[int, Tensor] = {}
        self._running: tuple[Optimizer, list[tuple[Tensor, Tensor]]] | None = None
        self._allgather: tuple[object, InPlaceAllgather] | None = None
        self.refresh(optimizer)

    def refresh(self, optimizer: Optimizer) -> None:
        """Find owners for new parameters. The others keep theirs, so no state ever moves."""
        parameters = parameters_of(optimizer)
        shapes = dict(zip(map(id, parameters), map(_SHAPE, parameters), strict=True))
        if shapes == self._shapes:
            return
        eligibility.require_apart(parameters, self.config.names)
        if self.is_sharded:
            eligibility.require_dense(parameters, self.config.names)
        earlier, self._shapes = self._shapes, shapes
        self._are_plain = all(map(has_own_memory, parameters))
        self._shards.clear()
        self._allgather = None  # A parameter may get new owners and keep its memory.
        # A parameter that takes another's place may have been given its state.
        replacements = [p for p in parameters if id(p) not in earlier]
        for key, (parameter, owners) in list(self._owners.items()):
            if shapes.get(key) == earlier[key]:
                continue
            del self._owners[key]
            self.masters.pop(parameter, None)
            if key not in shapes and replacements and replacements[0].shape == earlier[key]:
                self._owners[id(replacements[0])] = replacements[0], owners
            elif successor := replacements[:1] if key not in shapes else [parameter]:
                self._pass_on(optimizer, owners, successor[0])
            del replacements[: key not in shapes]
        new = [p for p in self.config.ordered(parameters) if id(p) not in self._owners]
        may_cut = eligibility.works_by_element(self.config.optimizer_class)
        for trains, elements in self._elements.items():
            tier = [p for p in new if p.requires_grad == trains]
            forms = [(p.numel(), all_rows(p).stop, may_cut and _has_rows(p)) for p in tier]
            for parameter, owners in zip(tier, placement.place(forms, elements), strict=True):
                self._owners[id(parameter)] = parameter, owners

    def _pass_on(self, optimizer: Optimizer, owners: placement.Owners, successor: Tensor) -> None:
        """Leave a parameter of a new shape with its owner, who may have resized its state."""
        if len(owners) == 1:
            self._owners[id(successor)] = successor, dict.fromkeys(owners, all_rows(successor))
        elif optimizer.state.get(successor):
            raise ValueError(
                f"a parameter of sharded {self.config.title} now has the shape "
                f"{list(successor.shape)}, and was given state, but each rank has the state of "
                "only some rows. Resize the state in the result of state_dict() and load that, "
                "start the parameter with no state, or leave shard=True out."
            )

    def owners_of(self, parameter: Tensor) -> placement.Owners:
        return self._owners[id(parameter)][1]

    def own_rows(self, parameter: Tensor) -> Rows | None:
        return self._owners[id(parameter)][1].get(self.rank)

    def forget_masters(self) -> None:
        self.masters.clear()
        self._shards.clear()

    def has_master(self, parameter: Tensor) -> bool:
        return self.has_masters and parameter.dtype in HALVES

    @torch.no_grad()
    def begin_step(self, optimizer: Optimizer) -> Optimizer:
        """Return the shallow copy on which `step` is to run."""
        self.refresh(optimizer)
        scale, overflow = _internals.scaler_inputs(optimizer)
        skips = overflow is not None and not self.handles_found_inf and bool(overflow)
        scale_on = None if scale is None else functools.cache(scale.to)
        for parameter in self._trained() if scale_on else ():
            if scale_on and parameter.grad is not None and not self.has_master(parameter):
                parameter.grad.div_(scale_on(parameter.device))

        groups, pairs = [], []
        state: dict[Any, Any] = defaultdict(dict, _shared_state(optimizer))
        for group in optimizer.param_groups:
            is_own = [
                not skips and self.own_rows(p) is not None and p.grad is not None
                for p in group["params"]
            ]
            own = {
                key: list(itertools.compress(group[key], is_own)) for key in _LISTS if key in group
            }
            for index, parameter in enumerate(own["params"]):
                own["params"][index] = shard = self._shard_of(parameter, scale_on)
                pairs.append((parameter, shard))
                if (kept := optimizer.state.get(parameter)) is not None:
                    state[shard] = kept
            groups.append(group | own)
        vars(self._copy).clear()
        copy = _internals.shallow_copy(
            optimizer, self.config.optimizer_class, groups, state, into=self._copy
        )
        if scale is not None or overflow is not None:
            left = None, overflow if self.handles_found_inf else None
            vars(copy).update(zip(_internals.SCALER_ATTRIBUTES, left, strict=True))
        self._running = copy, pairs
        return copy

    @torch.no_grad()
    def end_step(self, optimizer: Optimizer, note: str) -> None:
        """Take over the step's results, and gather the weights. The ranks must agree on `note`."""
        assert self._running is not None
        (copy, pairs), self._running = self._running, None
        _internals.take_attributes(optimizer, copy)
        for group, own in zip(optimizer.param_groups, copy.param_groups, strict=True):
            group.update({key: value for key, value in own.items() if key not in _LISTS})
        optimizer.state.update(_shared_state(copy))
        for parameter, shard in pairs:
            if (state := copy.state.get(shard)) is not None:
                optimizer.state[parameter] = state
            if self.has_master(parameter):
                self._own_part(parameter, parameter).copy_(shard)
                self.masters[parameter] = shard.detach()  # The step may have assigned new data.
            if shard is not parameter:
                shard.grad = None
        vars(copy).clear()
        if self.is_sharded:
            self.gather(self._trained(), note)

    def describe(self) -> str:
        own = self._elements[True][self.rank] / max(sum(self._elements[True]), 1)
        how = " through float32 master weights" if self.has_masters else ""
        return f"this rank updates {own:.0%} of the weights{how}"

    def _trained(self) -> list[Tensor]:
        return [p for p, _ in self._owners.values() if p.grad is not None]

    def _own_part(self, parameter: Tensor, tensor: Tensor) -> Tensor:
        owners = self.owners_of(parameter)
        if len(owners) == 1:
            return tensor
        return cut(tensor, owners[self.rank], axis_of(parameter.shape))

    def _shard_of(self, parameter: Tensor, scale_on: Any) -> Tensor:
        weights = self._own_part(parameter, parameter)
        has_master = self.has_master(parameter)
        if weights is parameter and not has_master:
            return parameter
        assert parameter.grad is not None
        gradient = self._own_part(parameter, parameter.grad)
        if has_master:
            weights = self._master_of(parameter, weights)
            gradient = gradient.to(torch.float32, copy=True)
            if scale_on:
                gradient.div_(scale_on(parameter.device))
        shard = self._shards.get(id(parameter))
        if shard is None or not _is_same_memory(shard, weights):
            shard = self._shards[id(parameter)] = weights
        if has_master:
            vars(shard).update(vars(parameter))  # Some optimizers read a parameter's attributes.
        shard.requires_grad_().grad = gradient
        return shard

    def _master_of(self, parameter: Tensor, weights: Tensor) -> Tensor:
        master = self.masters.get(parameter)
        if master is None:
            streams.refuse_capture(
                f"the first step of {self.config.title}",
                "each replay would make the master weights anew. Take a step before the capture.",
            )
            master = self.masters[parameter] = weights.detach().float()
        else:
            master = self.masters[parameter] = master.to(weights.device)
            # The program may have written weights since, as by loading or clamping them.
            torch.where(master.to(weights.dtype) == weights, master, weights, out=master)
        return master.detach()

    def gather(self, trained: list[Tensor], note: str) -> None:
        """Give every rank the owners' values of these parameters."""
        memory = trained if self._are_plain else [t for p in trained for _, t in parts_of("", p)]
        fingerprint = [list(map(read, memory)) for read in (id, Tensor.data_ptr, _NBYTES)]
        if self._allgather is None or self._allgather[0] != fingerprint:
            by_owner: list[list[tuple[str, Tensor]]] = [[] for _ in range(self.ranks)]
            for index, parameter in enumerate(self.config.ordered(trained)):
                name = self.config.names.get(id(parameter), f"parameter {index}")
                owners, axis = self.owners_of(parameter), axis_of(parameter.shape)
                for owner, rows in owners.items():
                    part = parameter if len(owners) == 1 else cut(parameter, rows, axis)
                    by_owner[owner] += parts_of(name, part)
            config = self.config
            label = Label(f"weights of {config.title}", role="weights", optimizer=config.number)
            self._allgather = fingerprint, InPlaceAllgather(label, by_owner, config.process_set)
        self._allgather[1].run(note)
        # A backward pass that still needs the old weights must fail on every rank alike.
        torch.autograd.graph.increment_version(trained)


def _is_same_memory(one: Tensor, other: Tensor) -> bool:
    return (one.dtype, one.device) == (other.dtype, other.device) and one.is_set_to(other)


def _has_rows(parameter: Tensor) -> bool:
    """Test whether a run of its rows is one run of memory."""
    if not has_own_memory(parameter) or parameter.numel() < 2:
        return False
    axis = axis_of(parameter.shape)
    return parameter.stride(axis) * parameter.shape[axis] == parameter.numel()


def _shared_state(optimizer: Optimizer) -> dict[Any, Any]:
    """Return the state that belongs to no parameter."""
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
