"""Lets an optimizer step on this rank's pieces of its parameters, or on float32 copies of them.

The optimizer's own groups never change. A hook passes its `step` another `self`: a twin whose
groups hold the pieces. `optimizer.state[parameter]` is the state of this rank's piece.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel._runtime.process_sets import ProcessSet, group_rank, ranks_of
from rondel.torch import _internals
from rondel.torch._comm import streams
from rondel.torch._comm.allgather import InPlaceAllgather
from rondel.torch._comm.tensors import in_order_of, parameters_of
from rondel.torch._sharding import eligibility, placement
from rondel.torch._state.reshard import Piece, axis_of, cut, whole_of

HALVES = torch.float16, torch.bfloat16
_LISTS = "params", "param_names"
_NBYTES, _SHAPE = operator.attrgetter("nbytes"), operator.attrgetter("shape")


class Shards:
    """With no `process_set`, this rank owns everything."""

    def __init__(
        self,
        optimizer: Optimizer,
        plain: type,
        title: str,
        names: Mapping[int, str],
        process_set: ProcessSet | None,
        has_masters: bool,
    ) -> None:
        self.title, self.names, self.process_set = title, names, process_set
        self.place = 0 if process_set is None else group_rank(process_set)
        self.ranks = 1 if process_set is None else len(ranks_of(process_set))
        self.has_masters = has_masters
        self.masters: dict[Tensor, Tensor] = {}
        self._plain = plain
        self.skips_by_itself = _internals.takes_scaled_gradients(optimizer)
        self._owners: dict[int, tuple[Tensor, placement.Owners]] = {}
        self._shapes: dict[int, torch.Size] = {}
        # Frozen parameters are shared out on their own, since they may never have any state.
        self._loads = {trains: [0] * self.ranks for trains in (True, False)}
        # torch.compile knows the twin and its tensors by identity, and would compile new ones anew.
        self._twin: Optimizer = object.__new__(plain)
        self._stand_ins: dict[int, Tensor] = {}
        self._running: tuple[Optimizer, list[tuple[Tensor, Tensor]]] | None = None
        self._gathering: tuple[object, InPlaceAllgather] | None = None
        self.refresh(optimizer)

    def refresh(self, optimizer: Optimizer) -> None:
        """Finds owners for new parameters. The others keep theirs, so no state ever moves."""
        parameters = parameters_of(optimizer)
        shapes = dict(zip(map(id, parameters), map(_SHAPE, parameters), strict=True))
        if shapes == self._shapes:
            return
        eligibility.require_apart(parameters, self.names)
        earlier, self._shapes = self._shapes, shapes
        self._stand_ins.clear()
        self._gathering = None  # a parameter may get new owners and keep its memory
        # A parameter that takes another's place may have been given its state.
        heirs = [p for p in parameters if id(p) not in earlier]
        for key, (parameter, owners) in list(self._owners.items()):
            if shapes.get(key) == earlier[key]:
                continue
            del self._owners[key]
            self.masters.pop(parameter, None)
            if key not in shapes and heirs and heirs[0].shape == earlier[key]:
                self._owners[id(heirs[0])] = heirs[0], owners
            del heirs[: key not in shapes]
        new = [p for p in in_order_of(self.names, parameters) if id(p) not in self._owners]
        may_cut = eligibility.works_by_element(self._plain)
        for trains, loads in self._loads.items():
            tier = [p for p in new if p.requires_grad == trains]
            forms = [(p.numel(), whole_of(p.shape).stop, may_cut and _has_rows(p)) for p in tier]
            for parameter, owners in zip(tier, placement.place(forms, loads), strict=True):
                self._owners[id(parameter)] = parameter, owners

    def owners_of(self, parameter: Tensor) -> placement.Owners:
        return self._owners[id(parameter)][1]

    def piece_of(self, parameter: Tensor) -> Piece | None:
        return self._owners[id(parameter)][1].get(self.place)

    def forget_masters(self) -> None:
        self.masters.clear()
        self._stand_ins.clear()

    def is_mastered(self, parameter: Tensor) -> bool:
        return self.has_masters and parameter.dtype in HALVES

    @torch.no_grad()
    def begin_step(self, optimizer: Optimizer) -> Optimizer:
        """Returns the twin."""
        self.refresh(optimizer)
        scale, overflow = (vars(optimizer).get(name) for name in _internals.SCALER_ATTRIBUTES)
        skips = overflow is not None and not self.skips_by_itself and bool(overflow)
        scale_on = None if scale is None else functools.cache(scale.to)
        for parameter in self._trained() if scale_on else ():
            if scale_on and parameter.grad is not None and not self.is_mastered(parameter):
                parameter.grad.div_(scale_on(parameter.device))

        groups, pairs = [], []
        state: dict[Any, Any] = defaultdict(dict, _shared_state(optimizer))
        for group in optimizer.param_groups:
            is_own = [
                not skips and self.piece_of(p) is not None and p.grad is not None
                for p in group["params"]
            ]
            own = {
                key: list(itertools.compress(group[key], is_own)) for key in _LISTS if key in group
            }
            for index, parameter in enumerate(own["params"]):
                own["params"][index] = stand_in = self._stand_in(parameter, scale_on)
                pairs.append((parameter, stand_in))
                if (kept := optimizer.state.get(parameter)) is not None:
                    state[stand_in] = kept
            groups.append(group | own)
        vars(self._twin).clear()
        twin = _internals.plain_twin(optimizer, self._plain, groups, state, into=self._twin)
        if scale is not None or overflow is not None:
            left = None, overflow if self.skips_by_itself else None
            vars(twin).update(zip(_internals.SCALER_ATTRIBUTES, left, strict=True))
        self._running = twin, pairs
        return twin

    @torch.no_grad()
    def end_step(self, optimizer: Optimizer, note: str) -> None:
        """The ranks must agree on the `note`."""
        assert self._running is not None
        (twin, pairs), self._running = self._running, None
        _internals.take_attributes(optimizer, twin)
        for group, own in zip(optimizer.param_groups, twin.param_groups, strict=True):
            group.update({key: value for key, value in own.items() if key not in _LISTS})
        optimizer.state.update(_shared_state(twin))
        for parameter, stand_in in pairs:
            if (state := twin.state.get(stand_in)) is not None:
                optimizer.state[parameter] = state
            if self.is_mastered(parameter):
                self._own_part(parameter, parameter).copy_(stand_in)
                self.masters[parameter] = stand_in.detach()  # the step may have assigned its data
            if stand_in is not parameter:
                stand_in.grad = None
        vars(twin).clear()
        if self.process_set is not None:
            self._gather(self._trained(), self.process_set, note)

    def describe(self) -> str:
        own = self._loads[True][self.place] / max(sum(self._loads[True]), 1)
        how = " through float32 master weights" if self.has_masters else ""
        return f"this rank updates {own:.0%} of the weights{how}"

    def _trained(self) -> list[Tensor]:
        return [p for p, _ in self._owners.values() if p.grad is not None]

    def _own_part(self, parameter: Tensor, tensor: Tensor) -> Tensor:
        owners = self.owners_of(parameter)
        if len(owners) == 1:
            return tensor
        return cut(tensor, owners[self.place], axis_of(parameter.shape))

    def _stand_in(self, parameter: Tensor, scale_on: Any) -> Tensor:
        weights = self._own_part(parameter, parameter)
        is_mastered = self.is_mastered(parameter)
        if weights is parameter and not is_mastered:
            return parameter
        assert parameter.grad is not None
        gradient = self._own_part(parameter, parameter.grad)
        if is_mastered:
            weights = self._master_of(parameter, weights)
            gradient = gradient.to(torch.float32, copy=True)
            if scale_on:
                gradient.div_(scale_on(parameter.device))
        stand_in = self._stand_ins.get(id(parameter))
        if stand_in is None or not _is_same_memory(stand_in, weights):
            stand_in = self._stand_ins[id(parameter)] = weights
        if is_mastered:
            vars(stand_in).update(vars(parameter))  # some optimizers read marks on a parameter
        stand_in.requires_grad_().grad = gradient
        return stand_in

    def _master_of(self, parameter: Tensor, weights: Tensor) -> Tensor:
        master = self.masters.get(parameter)
        if master is None:
            streams.refuse_capture(
                f"the first step of {self.title}",
                "each replay would make the master weights anew. Take a step before the capture.",
            )
            master = self.masters[parameter] = weights.detach().float()
        else:
            master = self.masters[parameter] = master.to(weights.device)
            # The program may have written weights since, as by loading or clamping them.
            torch.where(master.to(weights.dtype) == weights, master, weights, out=master)
        return master.detach()

    def _gather(self, trained: list[Tensor], process_set: ProcessSet, note: str) -> None:
        marks = [list(map(read, trained)) for read in (id, Tensor.data_ptr, _NBYTES)]
        if self._gathering is None or self._gathering[0] != marks:
            by_owner: list[list[tuple[str, Tensor]]] = [[] for _ in range(self.ranks)]
            for index, parameter in enumerate(in_order_of(self.names, trained)):
                name = self.names.get(id(parameter), f"parameter {index}")
                owners, axis = self.owners_of(parameter), axis_of(parameter.shape)
                for owner, piece in owners.items():
                    part = parameter if len(owners) == 1 else cut(parameter, piece, axis)
                    by_owner[owner].append((name, part))
            self._gathering = (
                marks,
                InPlaceAllgather(f"weights of {self.title}", by_owner, process_set),
            )
        self._gathering[1].run(note)
        # A backward pass that still needs the old weights must fail on every rank alike.
        torch.autograd.graph.increment_version(trained)


def _is_same_memory(one: Tensor, other: Tensor) -> bool:
    return (one.dtype, one.device) == (other.dtype, other.device) and one.is_set_to(other)


def _has_rows(parameter: Tensor) -> bool:
    """Whether a run of its rows is one run of memory."""
    if parameter.layout is not torch.strided or parameter.numel() < 2:
        return False
    axis = axis_of(parameter.shape)
    return parameter.stride(axis) * parameter.shape[axis] == parameter.numel()


def _shared_state(optimizer: Optimizer) -> dict[Any, Any]:
    """What belongs to no parameter."""
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
