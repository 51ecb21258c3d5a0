"""Turns the state of a rank's parts of the DTensors into the plain optimizer's format, and back."""

import copy
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel import _core
from rondel._collectives.labels import Label
from rondel._collectives.objects import allgather_object
from rondel._collectives.specs import Max
from rondel._errors import MismatchError, RondelError
from rondel._runtime import world
from rondel._runtime.process_sets import ProcessSet, ranks_of, to_group_rank
from rondel.torch import _internals
from rondel.torch._comm import dtensors
from rondel.torch._state import transfer
from rondel.torch._state.reshard import State
from rondel.torch._state.state_dicts import (
    MASTER,
    StateDict,
    folded,
    numbered,
    unfolded,
    with_masters,
)
from rondel.torch._state.update import Update
from rondel.torch._strategy.config import Config

_REMEDY = (
    "With shard=3, call state_dict() on every rank, and then save its result on one. Or let every "
    "rank call save_checkpoint()."
)


class PartedState(Update):
    """The half of `PartedUpdate` that saves, loads and broadcasts the state."""

    is_sharded = True

    def __init__(self, optimizer: Optimizer, config: Config, *, has_masters: bool) -> None:
        """Cut the state that the optimizer has down to this rank's parts."""
        super().__init__(config.optimizer_class)
        self._config, self.has_master_weights = config, has_masters
        self.masters: dict[Tensor, Tensor] = {}
        self._loaded: dict[Any, Any] | None = None
        """The whole state that was loaded stays on the CPU until the next step, for a broadcast."""
        self._checksum = 0
        """This is equal on ranks that have loaded the same state, and 0 if nothing was loaded."""
        for parameter in [key for key in optimizer.state if isinstance(key, Tensor)]:
            optimizer.state[parameter] = _cut(parameter, optimizer.state[parameter])
            self._widen(optimizer, parameter, optimizer.state[parameter])

    def state_dict(self, optimizer: Optimizer) -> StateDict:
        return self._save(optimizer, lambda own: unfolded(self._gather(optimizer, own)))

    def local_state_dict(self, optimizer: Optimizer) -> StateDict:
        return self._save(optimizer, lambda own: own)

    def load_state_dict(self, optimizer: Optimizer, state_dict: StateDict) -> None:
        self._load(optimizer, state_dict, is_local=False)

    def load_local_state_dict(self, optimizer: Optimizer, state_dict: StateDict) -> None:
        self._load(optimizer, state_dict, is_local=True)

    def require_same_loads(self) -> None:
        config, own = self._config, self._checksum
        name = Label(f"step of sharded {config.title}", role="step", optimizer=config.number)
        if config.allreduce_(np.array([own, -own]), name, Max).sum():
            self._refuse_loads(allgather_object(own, name, config.process_set))

    def broadcast(
        self, optimizer: Optimizer, root_rank: int, process_set: ProcessSet, *, is_root: bool
    ) -> None:
        if ranks_of(process_set) != ranks_of(self._config.process_set):
            raise ValueError("pass the process set that the optimizer is sharded over")
        own = self._loaded is not None, self._checksum
        answers = allgather_object(own, "optimizer state", process_set)
        is_whole = answers[to_group_rank(process_set, root_rank, "root_rank")][0]
        if not is_whole and len(set(checksums := [checksum for _, checksum in answers])) > 1:
            self._refuse_loads(checksums)
        # Unless the root has just loaded a state, the parts together are its state already.
        local = self.local_state_dict(optimizer)
        sent = unfolded(local | {"state": self._loaded or {}}) if is_root else None
        received = transfer.broadcast(sent, optimizer, root_rank, process_set)
        if not is_root:
            with transfer.same_containers(optimizer):
                kept = {} if is_whole else {"state": local["state"]}
                self._load(optimizer, received | kept, is_local=not is_whole)
        self._loaded, self._checksum = None, 0

    def state_to_rewrap(self, optimizer: Optimizer) -> StateDict:
        return self.state_dict(optimizer)

    def plain_copy(self, optimizer: Optimizer) -> Optimizer:
        raise TypeError(
            "an optimizer with shard=3 cannot be copied or pickled, since each rank has only a "
            "part of its parameters. Save its state_dict() instead."
        )

    def _has_master(self, parameter: Tensor) -> bool:
        return self.has_master_weights and parameter.dtype in (torch.float16, torch.bfloat16)

    def _check_loads(self) -> None:
        self.require_same_loads()
        self._loaded, self._checksum = None, 0

    def _refuse_loads(self, by_rank: Sequence[int]) -> NoReturn:
        ranks = zip(ranks_of(self._config.process_set), by_rank, strict=True)
        usual = 0 if 0 in by_rank else by_rank[-1]
        odd = _core.rank_list([rank for rank, loaded in ranks if loaded != usual])
        raise MismatchError(
            f"only {odd} loaded that state into sharded {self._config.title}. Load it on every "
            "rank, or call broadcast_optimizer_state with the rank that has it as the root."
        )

    def _save(self, optimizer: Optimizer, finish: Callable[[StateDict], StateDict]) -> StateDict:
        """Run `finish` in the first hook, so that the program's hooks see its result."""

        def hook(_: Optimizer, own: StateDict) -> StateDict:
            parameters = numbered(optimizer, own).items()
            masters = {number: self.masters[p] for number, p in parameters if p in self.masters}
            return finish(folded(with_masters(own, masters)))

        with optimizer.register_state_dict_post_hook(hook, prepend=True):
            return self._plain.state_dict(optimizer)

    def _gather(self, optimizer: Optimizer, own: StateDict) -> StateDict:
        config, parameters = self._config, numbered(optimizer, own)
        if world.active is None:
            raise RondelError(
                f"{config.title} is sharded, so take its state_dict() before shutdown()"
            )
        text = f"state_dict() of sharded {config.title}, which every rank must call"
        checksums = allgather_object(
            self._checksum, Label(text, remedy=_REMEDY), config.process_set
        )
        if len(set(checksums)) > 1:
            self._refuse_loads(checksums)
        states = {
            n: _joined(p, own["state"][n]) for n, p in parameters.items() if n in own["state"]
        }
        shared = {key: value for key, value in own["state"].items() if key not in parameters}
        return own | {"state": states | shared}

    def _load(self, optimizer: Optimizer, state_dict: StateDict, *, is_local: bool) -> None:
        """Cut the state in the last pre-hook, so that the program's hooks see the whole of it."""
        states: dict[Tensor, State] = {}

        def cut_down(_: Optimizer, given: StateDict) -> StateDict:
            parameters, own = numbered(optimizer, given), dict(folded(given)["state"])
            self._loaded = None if is_local else {n: _on_cpu(s) for n, s in own.items()}
            self._checksum = 1 if is_local else _checksum_of(own)
            for number in own.keys() & parameters.keys():
                parameter, state = parameters[number], own[number]
                states[parameter] = own[number] = state if is_local else _cut(parameter, state)
            return unfolded(folded(given) | {"state": own})

        def install(_: Optimizer) -> None:
            self.masters.clear()
            for parameter, state in states.items():
                self._widen(optimizer, parameter, state)

        with (
            optimizer.register_load_state_dict_pre_hook(cut_down),
            optimizer.register_load_state_dict_post_hook(install, prepend=True),
        ):
            self._plain.load_state_dict(optimizer, state_dict)

    def _widen(self, optimizer: Optimizer, parameter: Tensor, state: State) -> None:
        """Take a master and its state in float32. torch loads state in the parameter's dtype."""
        for key, value in list(state.items()) if self._has_master(parameter) else ():
            if key == MASTER:
                self.masters[parameter] = value.to(parameter.device, copy=True)
            elif torch.is_tensor(value) and value.is_floating_point() and key != "step":
                own = optimizer.state[parameter]
                own[key] = value.to(own[key].device, torch.float32)


def _cut(parameter: Tensor, state: State) -> State:
    """A tensor of the parameter's shape has a value for each element. All else is the same."""

    def part(value: Tensor) -> Tensor:
        if dtensors.are_cut_alike(value, parameter):
            return _internals.local_of(value)
        value = dtensors.whole_of(value)
        is_whole = value.shape == parameter.shape and dtensors.is_dtensor(parameter)
        return dtensors.part_like(parameter, value) if is_whole else value.clone()

    return _internals.map_tensors(part, state)


def _joined(parameter: Tensor, state: State) -> State:
    """Each tensor is a copy, which later steps leave alone. A GPU has no room for the whole."""
    shape = _internals.local_of(parameter).shape

    def whole(value: Tensor) -> Tensor:
        if value.shape == shape and dtensors.count_parts(parameter) > 1:
            return dtensors.whole_of(dtensors.spread_like(parameter, value)).cpu()
        return copy.deepcopy(value)

    return _internals.map_tensors(whole, state)


def _checksum_of(states: Mapping[Any, Any]) -> int:
    """Tell states apart by their counts of steps."""
    steps = [float(s.get("step", 1)) for s in states.values() if isinstance(s, dict) and s]
    return 2 + zlib.crc32(repr(sorted(steps)).encode())


def _on_cpu(state: Any) -> Any:
    return _internals.map_tensors(Tensor.cpu, state)
