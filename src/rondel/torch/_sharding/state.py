"""Turns the state of a rank's shards into the plain optimizer's format, and back."""

import copy
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from rondel.torch._comm.allgather import InPlaceAllgather
from rondel.torch._comm.tensors import parameters_of
from rondel.torch._sharding.shards import Shards
from rondel.torch._state import transfer
from rondel.torch._state.reshard import Rows, Shard, State, all_rows, reshard
from rondel.torch._state.state_dicts import (
    MASTER,
    StateDict,
    folded,
    numbered,
    unfolded,
    with_masters,
)
from rondel.torch._state.update import Update
from rondel.torch._strategy.listeners import BucketFlags, Gradients, StepListener

_REMEDY = (
    "With shard=True, call state_dict() on every rank, and then save its result on one. Or let "
    "every rank call save_checkpoint()."
)


class LoadTracker(StepListener):
    """Tells the ranks, through the buckets' flags, that one has loaded state since the last step.

    After a load on only some ranks the weights would still be equal, so nothing else would show it.
    """

    def __init__(self, checksum: int) -> None:
        self.checksum = checksum
        """This is equal on ranks that have loaded the same state, and 0 if nothing was loaded."""
        self.any_rank_has_loaded = True

    def flags(self) -> int:
        return BucketFlags.STATE_LOADED if self.checksum else 0

    def on_reduced(self, flags: BucketFlags, buckets: Sequence[Gradients]) -> None:
        self.any_rank_has_loaded = BucketFlags.STATE_LOADED in flags


class ShardedState(Update):
    """The half of `ShardedUpdate` that saves, loads and broadcasts the state."""

    def __init__(self, optimizer: Optimizer, shards: Shards) -> None:
        """Cut the state that the optimizer has down to this rank's shards."""
        super().__init__(shards.config.optimizer_class)
        self.shards, self._config = shards, shards.config
        self.masters = shards.masters
        self.is_sharded, self.has_master_weights = shards.is_sharded, shards.has_masters
        self._loaded: dict[Any, Any] | None = None
        """The whole state that was loaded stays on the CPU until the next step, for a broadcast."""
        whole = self._plain.state_dict(optimizer)
        parameters = numbered(optimizer, whole)
        own = self._cut(whole, parameters)["state"]
        self.loads = LoadTracker(_checksum(optimizer.state))
        for parameter in parameters_of(optimizer):
            optimizer.state.pop(parameter, None)
        self._install(optimizer, {p: own[n] for n, p in parameters.items() if n in own})

    def refresh(self, optimizer: Optimizer) -> None:
        self.shards.refresh(optimizer)

    def own_rows(self, parameter: Tensor) -> Rows | None:
        return self.shards.own_rows(parameter)

    def state_dict(self, optimizer: Optimizer) -> StateDict:
        return self._save(optimizer, lambda own: unfolded(self._gather(optimizer, own)))

    def local_state_dict(self, optimizer: Optimizer) -> StateDict:
        return self._save(optimizer, lambda own: own)

    def load_state_dict(self, optimizer: Optimizer, state_dict: StateDict) -> None:
        self._load(optimizer, state_dict, is_local=False)

    def load_local_state_dict(self, optimizer: Optimizer, state_dict: StateDict) -> None:
        self._load(optimizer, state_dict, is_local=True)
        self._loaded = None

    def forget_state(self, optimizer: Optimizer) -> None:
        super().forget_state(optimizer)
        self.shards.forget_masters()

    def require_same_loads(self) -> None:
        if not self.is_sharded:
            return
        config, own = self._config, self.loads.checksum
        name = Label(f"step of sharded {config.title}", role="step", optimizer=config.number)
        if config.allreduce_(np.array([own, -own]), name, Max).sum():
            self._refuse_loads(allgather_object(own, name, config.process_set))

    def broadcast(
        self, optimizer: Optimizer, root_rank: int, process_set: ProcessSet, *, is_root: bool
    ) -> None:
        if not self.is_sharded:
            return super().broadcast(optimizer, root_rank, process_set, is_root=is_root)
        if ranks_of(process_set) != ranks_of(self._config.process_set):
            raise ValueError("pass the process set that the optimizer is sharded over")
        own = self._loaded is not None, self.loads.checksum
        answers = allgather_object(own, "optimizer state", process_set)
        is_whole = answers[to_group_rank(process_set, root_rank, "root_rank")][0]
        if not is_whole and len(set(checksums := [checksum for _, checksum in answers])) > 1:
            self._refuse_loads(checksums)
        # Once the root has stepped, the ranks' shards together are its state, and only its options
        # travel.
        local = self.local_state_dict(optimizer)
        sent = unfolded(local | {"state": self._loaded or {}}) if is_root else None
        received = transfer.broadcast(sent, optimizer, root_rank, process_set)
        if not is_root:
            with transfer.same_containers(optimizer):
                kept = {} if is_whole else {"state": local["state"]}
                self._load(optimizer, received | kept, is_local=not is_whole)
        self._loaded, self.loads.checksum = None, 0

    def state_to_rewrap(self, optimizer: Optimizer) -> StateDict:
        """If the first rank has loaded a state alone, let it keep that for a broadcast."""
        if not self.is_sharded:
            return self.state_dict(optimizer)
        own = self._loaded_state_dict(optimizer)
        have_loaded = allgather_object(own is not None, "wrapping again", self._config.process_set)
        if not any(have_loaded):
            return self.state_dict(optimizer)
        if not have_loaded[0]:
            self._refuse_loads(have_loaded)
        return own or self.local_state_dict(optimizer) | {"state": {}}

    def _loaded_state_dict(self, optimizer: Optimizer) -> StateDict | None:
        if self._loaded is None:
            return None
        return unfolded(self.local_state_dict(optimizer) | {"state": self._loaded})

    def _check_loads(self) -> str:
        """Check the loads before a step. Describe one that came too late for the buckets' flags."""
        unchecked = self.loads.checksum
        if self.loads.any_rank_has_loaded:
            self.require_same_loads()
            unchecked = 0
        self._loaded, self.loads.checksum, self.loads.any_rank_has_loaded = None, 0, False
        return f"state #{unchecked:x}, loaded after backward()" if unchecked else ""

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
        self.refresh(optimizer)

        def hook(_: Optimizer, own: StateDict) -> StateDict:
            masters, parameters = self.shards.masters, numbered(optimizer, own)
            values = {number: masters[p] for number, p in parameters.items() if p in masters}
            return finish(folded(with_masters(own, values)))

        with optimizer.register_state_dict_post_hook(hook, prepend=True):
            return self._plain.state_dict(optimizer)

    def _load(self, optimizer: Optimizer, state_dict: StateDict, *, is_local: bool) -> None:
        """Cut the state in the last pre-hook, so that the program's hooks see the whole of it."""
        self.refresh(optimizer)
        states: dict[Tensor, State] = {}

        def cut_down(_: Optimizer, given: StateDict) -> StateDict:
            parameters = numbered(optimizer, given := folded(given))
            own = given if is_local else self._cut(given, parameters)
            self.loads.checksum = 1 if is_local else _checksum(given["state"]) or 1
            states.update({p: own["state"][n] for n, p in parameters.items() if n in own["state"]})
            return unfolded(own)

        with (
            optimizer.register_load_state_dict_pre_hook(cut_down),
            optimizer.register_load_state_dict_post_hook(
                lambda _: self._install(optimizer, states), prepend=True
            ),
        ):
            self._plain.load_state_dict(optimizer, state_dict)

    def _cut(self, whole: StateDict, parameters: dict[Any, Tensor]) -> StateDict:
        states = whole["state"]
        if self.is_sharded:
            self._loaded = {n: _on_cpu(s) if n in parameters else s for n, s in states.items()}

        def saved(number: Any, _: Rows) -> list[Shard]:
            return [(all_rows(parameters[number]), states.get(number, {}))]

        return reshard(whole, parameters, wanted=self.own_rows, saved=saved)

    def _gather(self, optimizer: Optimizer, own: StateDict) -> StateDict:
        config, shards, parameters = self._config, self.shards, numbered(optimizer, own)
        if not self.is_sharded:
            return own
        if world.active is None:
            raise RondelError(
                f"{config.title} is sharded, so take its state_dict() before shutdown()"
            )
        number_of = {id(parameter): number for number, parameter in parameters.items()}
        numbers = [number_of[id(parameter)] for parameter in config.ordered(parameters.values())]
        # Without copies, later steps would change this rank's part of the result and not the rest.
        own_states = copy.deepcopy([own["state"].get(number) for number in numbers])
        tensors: list[list[Tensor]] = [[] for _ in range(shards.ranks)]
        skeleton = transfer.dump_skeleton(own_states, tensors[shards.rank])
        text = f"state_dict() of sharded {config.title}, which every rank must call"
        answers = allgather_object(
            (skeleton, self.loads.checksum), Label(text, remedy=_REMEDY), config.process_set
        )
        if len(set(checksums := [checksum for _, checksum in answers])) > 1:
            self._refuse_loads(checksums)
        by_rank = dict(zip(ranks_of(config.process_set), answers, strict=True))
        answers = [by_rank[rank] for rank in ranks_of(shards.process_set)]
        by_owner = []
        for owner, (skeleton, _) in enumerate(answers):
            is_own = owner == shards.rank
            states = (
                own_states
                if is_own
                else transfer.load_skeleton(skeleton, tensors[owner], optimizer)
            )
            by_owner.append(dict(zip(numbers, states, strict=True)))
        named = [[("state", tensor) for tensor in some] for some in tensors]
        InPlaceAllgather(f"state of {config.title}", named, shards.process_set).run()
        del named, tensors, states, own_states

        def saved(number: Any, _: Rows) -> Iterator[Shard]:
            for owner, rows in shards.owners_of(parameters[number]).items():
                yield rows, by_owner[owner].pop(number)  # Each shard is freed once it is joined.

        return reshard(own, parameters, wanted=all_rows, saved=saved)

    def _install(self, optimizer: Optimizer, states: dict[Tensor, State]) -> None:
        """Set the shards' state. torch may have loaded it already, but in the parameter's dtype."""
        self.shards.forget_masters()
        for parameter, state in states.items():
            loaded = optimizer.state.get(parameter) or {k: state[k] for k in state if k != MASTER}
            if loaded:
                optimizer.state[parameter] = loaded
            for key, value in state.items() if self.shards.has_master(parameter) else ():
                if key == MASTER:
                    self.shards.masters[parameter] = value.to(parameter.device)
                elif torch.is_tensor(value) and value.is_floating_point() and key != "step":
                    loaded[key] = value.to(loaded[key].device, torch.float32)


def _checksum(states: Mapping[Any, Any]) -> int:
    """Tell states apart by their counts of steps. Adagrad's initial state gives 0, as none does."""
    steps = [float(s.get("step", 1)) for s in states.values() if isinstance(s, dict) and s]
    return 2 + zlib.crc32(repr(sorted(steps)).encode()) if any(steps) else 0


def _on_cpu(state: State) -> State:
    return {key: value.cpu() if torch.is_tensor(value) else value for key, value in state.items()}
