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

from rondel._runtime.process_sets import group_rank, ranks_of
from rondel.torch import _internals
from rondel.torch._comm import streams
from rondel.torch._comm.parts import has_own_memory, parts_of
from rondel.torch._comm.tensors import parameters_of
from rondel.torch._reducer.sharded_grad import ShardedGrad
from rondel.torch._sharding import eligibility, hosts, placement
from rondel.torch._sharding.gathering import Gathering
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
        self.process_set = hosts.sharing_set(config) if is_sharded else config.process_set
        """The ranks that hold one whole set of shards."""
        self.rank = group_rank(self.process_set) if is_sharded else 0
        self.ranks = len(ranks_of(self.process_set)) if is_sharded else 1
        self.hides_parameters = False
        """True if the step must not see a parameter, since its gradient may not be whole."""
        self.changes = 0
        """Counts the times that parameters were given owners."""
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
        self._places: dict[int, tuple[int, tuple[int, ...]]] = {}
        """The address and strides that each parameter had when its shard was cut from it."""
        self._running: list[tuple[Tensor, Tensor]] = []
        """Each parameter on which the copy steps, with its shard."""
        self._note = ""
        self._rest: Gathering | None = None
        """The gathering whose last chunk the running step updates."""
        self._gathering: tuple[object, Gathering] | None = None
        self._may_cut = eligibility.works_by_element(config.optimizer_class)
        # A custom optimizer may count its steps, so only torch's own can take several for one.
        self._steps_in_chunks = (
            is_sharded and self._may_cut and hosts.uses_network(self.process_set)
        )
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
        self.changes += 1
        self._gathering = None  # A parameter may get new owners and keep its memory.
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
        for trains, elements in self._elements.items():
            tier = [p for p in new if p.requires_grad == trains]
            forms = [(p.numel(), all_rows(p).stop, self._may_cut and has_rows(p)) for p in tier]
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

    def find_owners(self, parameter: Tensor) -> placement.Owners | None:
        """Return None unless the parameter is the optimizer's, and has plain memory."""
        entry = self._owners.get(id(parameter))
        return entry[1] if entry and has_own_memory(parameter) else None

    def own_rows(self, parameter: Tensor) -> Rows | None:
        return self._owners[id(parameter)][1].get(self.rank)

    def forget_masters(self) -> None:
        self.masters.clear()
        self._shards.clear()

    def has_master(self, parameter: Tensor) -> bool:
        return self.has_masters and parameter.dtype in HALVES

    @torch.no_grad()
    def begin_step(self, optimizer: Optimizer, note: str) -> Optimizer:
        """Return the shallow copy on which `step` is to run. The ranks must agree on `note`.

        Between hosts, only the last chunk of parameters is left to that step. Each other chunk is
        updated here, and travels while the next one is updated.
        """
        self.refresh(optimizer)
        trained, self._note = self._trained(), note
        scale, overflow = _internals.scaler_inputs(optimizer)
        skips = overflow is not None and not self.handles_found_inf and bool(overflow)
        scale_on = None if scale is None else functools.cache(scale.to)
        for parameter in trained if scale_on else ():
            if scale_on and parameter.grad is not None and not self.has_master(parameter):
                parameter.grad.div_(scale_on(parameter.device))
        is_in_chunks = self._steps_in_chunks and self._are_plain
        gathering = self._gathering_of(trained) if is_in_chunks else None
        self._rest, chunks = gathering, gathering.chunks if gathering else [trained]
        for number, chunk in enumerate(chunks[:-1]):
            assert gathering is not None
            self._fill_copy(optimizer, [] if skips else chunk, scale_on)
            _internals.step_without_hooks(self._copy)
            self._take_results(optimizer)
            gathering.start(number, note)
        self._fill_copy(optimizer, [] if skips else chunks[-1], scale_on)
        return self._copy

    @torch.no_grad()
    def end_step(self, optimizer: Optimizer) -> None:
        """Take over the step's results, and gather the weights."""
        self._take_results(optimizer)
        if (gathering := self._rest) is not None:
            self._rest = None
            gathering.start(-1, self._note)
            gathering.finish()
        elif self.is_sharded:  # Only now, since a custom step may give a parameter new memory.
            self.gather(self._trained(), self._note)

    def _fill_copy(self, optimizer: Optimizer, parameters: list[Tensor], scale_on: Any) -> None:
        owners, rank = self._owners, self.rank
        own_ids = {key for key in map(id, parameters) if rank in owners[key][1]}
        groups, self._running = [], []
        state: dict[Any, Any] = defaultdict(dict, _shared_state(optimizer))
        for group in optimizer.param_groups:
            is_own = list(map(own_ids.__contains__, map(id, group["params"])))
            own = {
                key: list(itertools.compress(group[key], is_own)) for key in _LISTS if key in group
            }
            for index, parameter in enumerate(own["params"]):
                own["params"][index] = shard = self._shard_of(parameter, scale_on)
                self._running.append((parameter, shard))
                if (kept := optimizer.state.get(parameter)) is not None:
                    state[shard] = kept
            groups.append(group | own)
        vars(self._copy).clear()
        plain = self.config.optimizer_class
        copy = _internals.shallow_copy(optimizer, plain, groups, state, into=self._copy)
        scale, overflow = _internals.scaler_inputs(optimizer)
        if scale is not None or overflow is not None:
            left = None, overflow if self.handles_found_inf else None
            vars(copy).update(zip(_internals.SCALER_ATTRIBUTES, left, strict=True))

    def _take_results(self, optimizer: Optimizer) -> None:
        copy, pairs, self._running = self._copy, self._running, []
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
            elif shard is not parameter and not self._may_cut and not shard.is_set_to(parameter):
                parameter.copy_(shard)  # Likewise.
                del self._shards[id(parameter)]
            if shard is not parameter:
                shard.grad = None
        vars(copy).clear()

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
        key, has_master = id(parameter), self.has_master(parameter)
        owners = self._owners[key][1]
        is_hidden = self.hides_parameters and (self._are_plain or has_own_memory(parameter))
        if len(owners) == 1 and not has_master and not is_hidden:
            return parameter
        gradient: Any = parameter.grad
        if type(gradient) is not ShardedGrad:
            gradient = self._own_part(parameter, gradient)
        elif gradient.shard.placement.owners is owners:
            gradient = gradient.own_rows()
        else:
            raise RuntimeError(
                f"the gradient of {gradient.shard.placement.name} was sharded for another "
                f"optimizer than {self.config.title}. With shard=2, give a parameter to only one."
            )
        shard = self._shards.get(key)
        if has_master:
            weights = self._master_of(parameter, self._own_part(parameter, parameter))
            gradient = gradient.to(torch.float32, copy=True)
            if scale_on:
                gradient.div_(scale_on(parameter.device))
            if shard is None or not _is_same_memory(shard, weights):
                shard = self._shards[key] = weights.requires_grad_()
                self._places.pop(key, None)
        elif shard is None or self._places.get(key) != _place_of(parameter):
            shard = self._shards[key] = (
                self._own_part(parameter, parameter).detach().requires_grad_()
            )
            self._places[key] = _place_of(parameter)
        if has_master or not self._may_cut:
            vars(shard).update(vars(parameter))  # Some optimizers read a parameter's attributes.
        if gradient.dtype is not shard.dtype:
            shard.grad_dtype = gradient.dtype
        shard.grad = gradient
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
        gathering = self._gathering_of(trained)
        for number in range(len(gathering.chunks)):
            gathering.start(number, note)
        gathering.finish()

    def _gathering_of(self, trained: list[Tensor]) -> Gathering:
        memory = trained if self._are_plain else [t for p in trained for _, t in parts_of("", p)]
        fingerprint = [list(map(read, memory)) for read in (id, Tensor.data_ptr, _NBYTES)]
        if self._gathering is None or self._gathering[0] != fingerprint:
            in_chunks = self._steps_in_chunks and self._are_plain
            new = Gathering(
                self.config, self.process_set, trained, self.owners_of, in_chunks=in_chunks
            )
            self._gathering = fingerprint, new
        return self._gathering[1]


def _place_of(parameter: Tensor) -> tuple[int, tuple[int, ...]]:
    return parameter.data_ptr(), parameter.stride()


def _is_same_memory(one: Tensor, other: Tensor) -> bool:
    return (one.dtype, one.device) == (other.dtype, other.device) and one.is_set_to(other)


def has_rows(parameter: Tensor) -> bool:
    """Test whether a run of its rows is one run of memory."""
    if not has_own_memory(parameter) or parameter.numel() < 2:
        return False
    axis = axis_of(parameter.shape)
    return parameter.stride(axis) * parameter.shape[axis] == parameter.numel()


def _shared_state(optimizer: Optimizer) -> dict[Any, Any]:
    """Return the state that belongs to no parameter."""
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
