"""Lets an optimizer step on this rank's shards of its parameters, or on float32 copies of them.

To do so, `step()` runs on a shallow copy of the optimizer whose `param_groups` hold the shards. A
step pre-hook swaps that copy in, so the program's own `param_groups` never change.
`optimizer.state[parameter]` is the state of this rank's shard.
"""

import functools
import itertools
import operator
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel.torch import _internals
from rondel.torch._comm.parts import has_own_memory, parts_of
from rondel.torch._reducer.sharded_grad import ShardedGrad
from rondel.torch._sharding.gathering import Gathering
from rondel.torch._sharding.shards import Shards

_NBYTES, _ROWS = operator.attrgetter("nbytes"), operator.attrgetter("grad.shard.rows")


@dataclass
class _Selection:
    """The parameters of one chunk that this rank updates."""

    masks: list[list[bool]]
    """For each group, which of its parameters they are."""
    parameters: list[Tensor]
    shards: list[Tensor]
    ready_for: object = None
    """The shards need no new look while `_form_of` the parameters equals this."""


class ShardedStep:
    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        # torch.compile knows the copy and its tensors by identity, and would compile new ones anew.
        self._copy: Optimizer = object.__new__(shards.config.optimizer_class)
        self._gathering: tuple[object, Gathering] | None = None
        self._selections: dict[int, _Selection] = {}
        self._groups: list[list[int]] = []
        self._running: tuple[_Selection, Gathering | None, str] | None = None

    @torch.no_grad()
    def begin(self, optimizer: Optimizer, note: str) -> Optimizer:
        """Return the shallow copy on which `step` is to run. The ranks must agree on `note`.

        Between hosts, only the last chunk of parameters is left to that step. Each other chunk is
        updated here, and travels while the next one is updated.
        """
        shards = self._shards
        shards.refresh_again(optimizer)
        trained = shards.trained()
        scale, overflow = _internals.scaler_inputs(optimizer)
        skips = overflow is not None and not shards.handles_found_inf and bool(overflow)
        scale_on = None if scale is None else functools.cache(scale.to)
        for parameter in trained if scale_on else ():
            if scale_on and parameter.grad is not None and not shards.has_master(parameter):
                parameter.grad.div_(scale_on(parameter.device))

        gathering = self._gathering_of(trained) if self._is_predictable else None
        groups = [list(map(id, group["params"])) for group in optimizer.param_groups]
        if gathering is None or skips or groups != self._groups:
            self._selections, self._groups = {}, [] if skips else groups
        chunks = gathering.chunks if gathering else [trained]
        for number, chunk in enumerate(chunks):
            selection = self._select(optimizer, number, [] if skips else chunk)
            self._fill_copy(optimizer, selection, scale_on)
            if gathering and number < len(chunks) - 1:
                _internals.step_without_hooks(self._copy)
                self._take_results(optimizer, selection)
                gathering.start(number, note)
        self._running = selection, gathering, note
        return self._copy

    @torch.no_grad()
    def end(self, optimizer: Optimizer) -> None:
        """Take over the step's results, and gather the weights."""
        assert self._running is not None
        (selection, gathering, note), self._running = self._running, None
        self._take_results(optimizer, selection)
        if gathering is not None:
            gathering.start(-1, note)
            gathering.finish()
        elif self._shards.is_sharded:
            self.gather(self._shards.trained(), note)

    def gather(self, parameters: list[Tensor], note: str) -> None:
        """Give every rank the owners' values of these parameters."""
        gathering = self._gathering_of(parameters)
        for number in range(len(gathering.chunks)):
            gathering.start(number, note)
        gathering.finish()

    @property
    def _is_predictable(self) -> bool:
        """A custom optimizer may count its steps, or give a parameter new memory in one."""
        return self._shards.is_sharded and self._shards.may_cut and self._shards.are_plain

    def _gathering_of(self, trained: list[Tensor]) -> Gathering:
        shards = self._shards
        memory = trained if shards.are_plain else [t for p in trained for _, t in parts_of("", p)]
        # A parameter may get new owners and keep its memory.
        fingerprint = shards.changes, [list(map(f, memory)) for f in (id, Tensor.data_ptr, _NBYTES)]
        if self._gathering is None or self._gathering[0] != fingerprint:
            in_chunks = shards.uses_network and self._is_predictable
            self._gathering = fingerprint, Gathering(shards, trained, in_chunks=in_chunks)
            self._selections = {}
        return self._gathering[1]

    def _select(self, optimizer: Optimizer, number: int, chunk: list[Tensor]) -> _Selection:
        if number not in self._selections:
            own = {id(parameter) for parameter in chunk if self._shards.own_rows(parameter)}
            lists = [group["params"] for group in optimizer.param_groups]
            masks = [list(map(own.__contains__, map(id, listed))) for listed in lists]
            parameters = [
                p for pair in zip(lists, masks, strict=True) for p in itertools.compress(*pair)
            ]
            self._selections[number] = _Selection(masks, parameters, [])
        return self._selections[number]

    def _fill_copy(self, optimizer: Optimizer, selection: _Selection, scale_on: Any) -> None:
        form = self._form_of(selection.parameters)
        if form is None or form != selection.ready_for:
            selection.shards = [self._shard_of(p, scale_on) for p in selection.parameters]
            selection.ready_for = form
        kept = zip(selection.shards, map(optimizer.state.get, selection.parameters), strict=True)
        state: dict[Any, Any] = defaultdict(dict, _shared_state(optimizer))
        state.update({shard: its for shard, its in kept if its is not None})
        groups, rest = [], iter(selection.shards)
        for group, mask in zip(optimizer.param_groups, selection.masks, strict=True):
            groups.append(group | {"params": list(itertools.islice(rest, sum(mask)))})
            if "param_names" in group:
                groups[-1]["param_names"] = list(itertools.compress(group["param_names"], mask))
        vars(self._copy).clear()
        plain = self._shards.config.optimizer_class
        _internals.shallow_copy(optimizer, plain, groups, state, into=self._copy)
        scale, overflow = _internals.scaler_inputs(optimizer)
        if scale is not None or overflow is not None:
            left = None, overflow if self._shards.handles_found_inf else None
            vars(self._copy).update(zip(_internals.SCALER_ATTRIBUTES, left, strict=True))

    def _form_of(self, parameters: list[Tensor]) -> object:
        """At stage 2, each step's gradients usually lie in the tensors that the shards have."""
        shards = self._shards
        if shards.config.shard != 2 or shards.has_masters or not self._is_predictable:
            return None
        try:
            rows = list(map(id, map(_ROWS, parameters)))
        except AttributeError:  # Some gradient is a plain one.
            return None
        return shards.generation, rows, list(map(Tensor.stride, parameters))

    def _take_results(self, optimizer: Optimizer, selection: _Selection) -> None:
        copy, shards = self._copy, self._shards
        _internals.take_attributes(optimizer, copy)
        for group, own in zip(optimizer.param_groups, copy.param_groups, strict=True):
            group.update({k: v for k, v in own.items() if k not in ("params", "param_names")})
        optimizer.state.update(_shared_state(copy))
        states = zip(selection.parameters, map(copy.state.get, selection.shards), strict=True)
        optimizer.state.update({parameter: its for parameter, its in states if its is not None})
        vars(copy).clear()
        if selection.ready_for is not None:
            return
        for parameter, shard in zip(selection.parameters, selection.shards, strict=True):
            if shard is parameter:
                continue
            shard.grad = None
            # The step may have assigned new data to the shard.
            if shards.has_master(parameter):
                shards.own_part(parameter, parameter).copy_(shard)
                shards.masters[parameter] = shard.detach()
            elif not shards.may_cut and not shard.is_set_to(parameter):
                parameter.copy_(shard)
        selection.shards = []

    def _shard_of(self, parameter: Tensor, scale_on: Any) -> Tensor:
        """Return the tensor on which the copy steps, and give it its gradient."""
        shards = self._shards
        owners, has_master = shards.owners_of(parameter), shards.has_master(parameter)
        is_hidden = shards.hides_parameters and (shards.are_plain or has_own_memory(parameter))
        if len(owners) == 1 and not has_master and not is_hidden:
            return parameter
        gradient: Any = parameter.grad
        if type(gradient) is not ShardedGrad:
            gradient = shards.own_part(parameter, gradient)
        elif gradient.shard.placement.owners is owners:
            gradient = gradient.own_rows()
        else:
            raise RuntimeError(
                f"the gradient of {gradient.shard.placement.name} was sharded for another "
                f"optimizer than {shards.config.title}. With shard=2, give a parameter to only one."
            )
        shard = shards.weights_of(parameter)
        if has_master:
            gradient = gradient.to(torch.float32, copy=True)
            if scale_on:
                gradient.div_(scale_on(parameter.device))
        if has_master or not shards.may_cut:
            vars(shard).update(vars(parameter))  # Some optimizers read a parameter's attributes.
        if gradient.dtype is not shard.dtype:
            shard.grad_dtype = gradient.dtype
        shard.grad = gradient
        return shard


def _shared_state(optimizer: Optimizer) -> dict[Any, Any]:
    """Return the state that belongs to no parameter."""
    kinds = set(map(type, optimizer.state))
    if all(issubclass(kind, Tensor) for kind in kinds):
        return {}
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
