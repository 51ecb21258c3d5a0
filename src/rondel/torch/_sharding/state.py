"""Turns the state of a rank's pieces into the plain optimizer's format, and back."""

import contextlib
import copy
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

import rondel
from rondel import _core
from rondel._collectives.labels import EVERY_RANK_MUST_CALL, Label
from rondel._runtime.process_sets import ProcessSet, group_rank, ranks_of, to_group_rank
from rondel.torch._comm.allgather import InPlaceAllgather
from rondel.torch._comm.tensors import in_order_of, parameters_of
from rondel.torch._sharding.shards import Shards
from rondel.torch._state import transfer
from rondel.torch._state.reshard import State, assemble, whole_of

StateDict = dict[str, Any]
_MASTERS, _VERSION = "master_weights", 1
_MASTER = "rondel.master"


def numbered(optimizer: Optimizer, state_dict: StateDict) -> dict[Any, Tensor]:
    """The parameter that each of a state dict's numbers stands for."""
    numbers = [group["params"] for group in state_dict["param_groups"]]
    saved, own = list(map(len, numbers)), [len(g["params"]) for g in optimizer.param_groups]
    if saved != own:
        raise ValueError(
            f"the saved groups have {saved} parameters, but the optimizer's have {own}"
        )
    return dict(zip((n for some in numbers for n in some), parameters_of(optimizer), strict=True))


def folded(state_dict: StateDict) -> StateDict:
    """With each master weight in its parameter's state, to be cut and joined like the rest."""
    rest, states = dict(state_dict), dict(state_dict["state"])
    masters = rest.pop(_MASTERS, {"version": _VERSION, "values": {}})
    if masters["version"] != _VERSION:
        raise ValueError(
            f"these master weights have format version {masters['version']}, but this Rondel reads "
            f"only {_VERSION}: upgrade it"
        )
    for number, master in masters["values"].items():
        states[number] = {**states.get(number, {}), _MASTER: master}
    return rest | {"state": states}


def unfolded(state_dict: StateDict) -> StateDict:
    """Plain optimizers pass over a key of the whole dict, but not one in a parameter's state."""
    states, masters = {}, {}
    for number, state in state_dict["state"].items():
        if isinstance(state, dict) and _MASTER in state:
            masters[number] = (state := dict(state)).pop(_MASTER)
        if not isinstance(state, dict) or state:
            states[number] = state
    extra = {_MASTERS: {"version": _VERSION, "values": masters}} if masters else {}
    return state_dict | {"state": states} | extra


@dataclass
class Loads:
    """What has been loaded into a sharded optimizer since its last step."""

    own: int = 0
    """A mark of it, or 0 for nothing. Ranks that have loaded alike have the same mark."""
    anywhere: bool = True
    """Whether any rank had loaded something when the gradients were last reduced."""


class ShardState:
    def __init__(self, optimizer: Optimizer, shards: Shards, plain: Any) -> None:
        """It cuts down the state that the optimizer has."""
        self.shards, self._plain = shards, plain
        self._whole: dict[Any, Any] | None = None
        """What was loaded, on the CPU and until the next step, in case this rank broadcasts it."""
        states = self._own_parts(optimizer, plain.state_dict(optimizer))
        self.loads = Loads(_mark(optimizer.state))
        for parameter in parameters_of(optimizer):
            optimizer.state.pop(parameter, None)
        self._install(optimizer, states)

    def local(self, optimizer: Optimizer) -> StateDict:
        """Folded, and with only this rank's pieces."""
        return self._saved(optimizer, lambda state_dict: state_dict)

    def state_dict(self, optimizer: Optimizer) -> StateDict:
        return self._saved(optimizer, lambda own: unfolded(self._gathered(optimizer, own)))

    def load(self, optimizer: Optimizer, state_dict: StateDict, is_local: bool = False) -> None:
        """With `is_local`, every rank loads what `local` would give."""
        self.shards.refresh(optimizer)
        states: dict[Tensor, State] = {}

        def cut_down(_: Optimizer, given: StateDict) -> StateDict:
            parameters = numbered(optimizer, given := folded(given))
            own = given["state"] if is_local else self._own_numbered(parameters, given)
            self.loads.own = 1 if is_local else _mark(given["state"]) or 1
            states.update({parameters[n]: state for n, state in own.items() if n in parameters})
            return unfolded(given | {"state": own})

        with (
            optimizer.register_load_state_dict_pre_hook(cut_down),
            optimizer.register_load_state_dict_post_hook(
                lambda _: self._install(optimizer, states), prepend=True
            ),
        ):
            self._plain.load_state_dict(optimizer, state_dict)
        if is_local:
            self._whole = None

    def before_step(self) -> str:
        """Returns a note of a load that came too late to be checked, for the ranks to compare."""
        unchecked = self.loads.own
        if self.loads.anywhere:
            self.require_alike()
            unchecked = 0
        self._whole, self.loads.own, self.loads.anywhere = None, 0, False
        return f"state #{unchecked:x}, loaded after backward()" if unchecked else ""

    def require_alike(self) -> None:
        """The weights would be the same on all ranks, so nothing else would show this mistake."""
        if (process_set := self.shards.process_set) is None:
            return
        name, own = (
            f"step of sharded {self.shards.title}",
            np.array([self.loads.own, -self.loads.own]),
        )
        if rondel.allreduce_(own, name=name, op=rondel.Max, process_set=process_set).sum():
            self._refuse_loads(rondel.allgather_object(self.loads.own, name, process_set))

    def broadcast(self, optimizer: Optimizer, root_rank: int, process_set: ProcessSet) -> None:
        assert self.shards.process_set is not None
        if ranks_of(process_set) != ranks_of(self.shards.process_set):
            raise ValueError("pass the process set that the optimizer is sharded over")
        root = to_group_rank(process_set, root_rank, "root_rank")
        own = self._whole is not None, self.loads.own
        are_whole, have_loaded = zip(
            *rondel.allgather_object(own, "optimizer state", process_set), strict=True
        )
        if not are_whole[root] and len(set(have_loaded)) > 1:
            self._refuse_loads(have_loaded)
        # Once the root has stepped, the ranks' pieces together are its state.
        local, is_root = self.local(optimizer), root == group_rank(process_set)
        sent = unfolded(local | {"state": self._whole or {}}) if is_root else None
        state_dict = transfer.broadcast(sent, optimizer, root_rank, process_set)
        if not is_root:
            with transfer.same_containers(optimizer):
                kept = {} if are_whole[root] else {"state": local["state"]}
                self.load(optimizer, state_dict | kept, is_local=not are_whole[root])
        self._whole, self.loads.own = None, 0

    def whole_if_at_hand(self, optimizer: Optimizer) -> StateDict | None:
        if self._whole is None:
            return None
        return unfolded(self.local(optimizer) | {"state": self._whole})

    def whole(self, optimizer: Optimizer) -> StateDict:
        """Every rank calls it. One that has loaded a state alone keeps that, to broadcast."""
        if (process_set := self.shards.process_set) is None:
            return self.state_dict(optimizer)
        own = self.whole_if_at_hand(optimizer)
        loads = rondel.allgather_object(own is not None, "wrapping again", process_set)
        if not any(loads):
            return self.state_dict(optimizer)
        if not loads[0]:
            self._refuse_loads(loads)
        return own or self.local(optimizer) | {"state": {}}

    def _refuse_loads(self, have_loaded: Any) -> None:
        assert self.shards.process_set is not None
        ranks = zip(ranks_of(self.shards.process_set), have_loaded, strict=True)
        usual = 0 if 0 in have_loaded else have_loaded[-1]
        odd = _core.rank_list([rank for rank, has in ranks if has != usual])
        raise rondel.MismatchError(
            f"only {odd} loaded that state into sharded {self.shards.title}. Load it on every "
            "rank, or call broadcast_optimizer_state with the rank that has it as the root."
        )

    def _saved(self, optimizer: Optimizer, then: Callable[[StateDict], StateDict]) -> StateDict:
        self.shards.refresh(optimizer)

        def with_masters(_: Optimizer, own: StateDict) -> StateDict:
            masters, parameters = self.shards.masters, numbered(optimizer, own)
            values = {number: masters[p] for number, p in parameters.items() if p in masters}
            return then(folded(own | {_MASTERS: {"version": _VERSION, "values": values}}))

        with optimizer.register_state_dict_post_hook(with_masters, prepend=True):
            return self._plain.state_dict(optimizer)

    def _gathered(self, optimizer: Optimizer, own: StateDict) -> StateDict:
        shards, parameters = self.shards, numbered(optimizer, own)
        if shards.process_set is None:
            return own
        if not rondel.is_initialized():
            raise rondel.RondelError(
                f"{shards.title} is sharded, so take its state_dict() before shutdown()"
            )
        number_of = {id(parameter): number for number, parameter in parameters.items()}
        ordered = in_order_of(shards.names, parameters.values())
        # Copies, or later steps would change this rank's part of the result and not the rest.
        own_states = copy.deepcopy([own["state"].get(number_of[id(p)]) for p in ordered])
        tensors: list[list[Tensor]] = [[] for _ in range(shards.ranks)]
        outline = transfer.outline(own_states, tensors[shards.place])
        # Whichever rank's error is printed first, it shows this name.
        text = f"state_dict() of sharded {shards.title}, which every rank must call"
        name = Label(text, remedy=EVERY_RANK_MUST_CALL)
        with _advising():
            answers = rondel.allgather_object((outline, self.loads.own), name, shards.process_set)
        outlines, have_loaded = zip(*answers, strict=True)
        if len(set(have_loaded)) > 1:
            self._refuse_loads(have_loaded)
        by_owner = [
            own_states if owner == shards.place else transfer.fill(text, tensors[owner], optimizer)
            for owner, text in enumerate(outlines)
        ]
        named = [[("state", tensor) for tensor in some] for some in tensors]
        InPlaceAllgather(f"state of {shards.title}", named, shards.process_set).run()
        del named, tensors

        states = {key: value for key, value in own["state"].items() if key not in parameters}
        for index, parameter in enumerate(ordered):
            parts = []
            for owner, piece in shards.owners_of(parameter).items():
                state, by_owner[owner][index] = by_owner[owner][index], None
                parts += [(piece, state)] if state else []
            states[number_of[id(parameter)]] = assemble(parts, whole_of(parameter.shape), parameter)
        return own | {"state": {key: states[key] for key in (parameters | states)}}

    def _own_parts(self, optimizer: Optimizer, whole: StateDict) -> dict[Tensor, State]:
        parameters = numbered(optimizer, whole)
        own = self._own_numbered(parameters, whole)
        return {parameters[number]: state for number, state in own.items() if number in parameters}

    def _own_numbered(self, parameters: dict[Any, Tensor], whole: StateDict) -> dict[Any, Any]:
        own = {}
        for number, state in whole["state"].items():
            if (parameter := parameters.get(number)) is None:
                own[number] = state
            elif (piece := self.shards.piece_of(parameter)) is not None:
                own[number] = assemble([(whole_of(parameter.shape), state)], piece, parameter)
        if self.shards.process_set is not None:
            self._whole = {
                number: _on_cpu(state) if number in parameters else state
                for number, state in whole["state"].items()
            }
        return own

    def _install(self, optimizer: Optimizer, states: dict[Tensor, State]) -> None:
        """torch has loaded them already, if at all, but in each parameter's own dtype."""
        self.shards.forget_masters()
        for parameter, state in states.items():
            if loaded := optimizer.state.get(parameter) or {
                k: state[k] for k in state if k != _MASTER
            }:
                optimizer.state[parameter] = loaded
            for key, value in state.items() if self.shards.is_mastered(parameter) else ():
                if key == _MASTER:
                    self.shards.masters[parameter] = value.to(parameter.device)
                elif torch.is_tensor(value) and value.is_floating_point() and key != "step":
                    loaded[key] = value.to(loaded[key].device, torch.float32)


def _mark(states: Mapping[Any, Any]) -> int:
    """Tells states apart by their counts of steps. It is 0 for none, and for Adagrad's first."""
    steps = [float(s.get("step", 1)) for s in states.values() if isinstance(s, dict) and s]
    return 2 + zlib.crc32(repr(sorted(steps)).encode()) if any(steps) else 0


def _on_cpu(state: State) -> State:
    return {key: value.cpu() if torch.is_tensor(value) else value for key, value in state.items()}


@contextlib.contextmanager
def _advising() -> Iterator[None]:
    try:
        yield
    except (rondel.MismatchError, rondel.PeerError) as error:
        error.args = (
            f"{error}\nWith shard=True, call state_dict() on every rank, and then save its result "
            "on one. Or let every rank call save_checkpoint().",
        )
        raise
