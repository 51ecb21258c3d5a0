"""Knows which rank owns which rows of an optimizer's parameters, and holds this rank's."""

import operator

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel._runtime.process_sets import group_rank, ranks_of
from rondel.torch import _internals
from rondel.torch._comm import streams
from rondel.torch._comm.parts import has_own_memory
from rondel.torch._comm.tensors import parameters_of
from rondel.torch._sharding import eligibility, hosts, placement
from rondel.torch._state.reshard import Rows, all_rows, axis_of, cut
from rondel.torch._strategy.config import Config

HALVES = torch.float16, torch.bfloat16
_SHAPE = operator.attrgetter("shape")


class Shards:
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
        self.are_plain = True
        # Frozen parameters are shared out on their own, since they may never have any state.
        self._elements = {trains: [0] * self.ranks for trains in (True, False)}
        self._weights: dict[int, Tensor] = {}
        self.generation = 0
        """Counts the times that the results of `weights_of` were dropped."""
        self._is_fresh = False
        self.uses_network = is_sharded and hosts.uses_network(self.process_set)
        self._spreads = self.uses_network or config.shard == 2
        """True if buckets are reduce-scattered, which is fastest with equal shares."""
        self.may_cut = eligibility.works_by_element(config.optimizer_class)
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
        self.are_plain = all(map(has_own_memory, parameters))
        self.forget_weights()
        self.changes += 1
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
            forms = [(p.numel(), all_rows(p).stop, self.may_cut and has_rows(p)) for p in tier]
            placed = placement.place(forms, elements, spreads=self._spreads)
            for parameter, owners in zip(tier, placed, strict=True):
                self._owners[id(parameter)] = parameter, owners

    def refresh_for_reduction(self, optimizer: Optimizer) -> None:
        self.refresh(optimizer)
        self._is_fresh = True

    def refresh_again(self, optimizer: Optimizer) -> None:
        """Between a reduction and its step, parameters may come or go, but keep their shapes."""
        is_fresh, self._is_fresh = self._is_fresh, False
        if not is_fresh or list(map(id, parameters_of(optimizer))) != list(self._shapes):
            self.refresh(optimizer)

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
        self.forget_weights()

    def forget_weights(self) -> None:
        """Drop the results of `weights_of`, and the gradients that they hold."""
        for weights in self._weights.values():
            weights.grad = None
        self._weights.clear()
        self.generation += 1

    def has_master(self, parameter: Tensor) -> bool:
        return self.has_masters and parameter.dtype in HALVES

    def describe(self) -> str:
        own = self._elements[True][self.rank] / max(sum(self._elements[True]), 1)
        how = " through float32 master weights" if self.has_masters else ""
        return f"this rank updates {own:.0%} of the weights{how}"

    def trained(self) -> list[Tensor]:
        return [p for p, _ in self._owners.values() if p.grad is not None]

    def own_part(self, parameter: Tensor, tensor: Tensor) -> Tensor:
        owners = self.owners_of(parameter)
        if len(owners) == 1:
            return tensor
        return cut(tensor, owners[self.rank], axis_of(parameter.shape))

    def weights_of(self, parameter: Tensor) -> Tensor:
        """Return a tensor for this rank's rows, or their master. Each step gets the same one."""
        weights, known = self.own_part(parameter, parameter), self._weights.get(id(parameter))
        if self.has_master(parameter):
            weights = self._master_of(parameter, weights)
        if known is None or not _is_same_memory(known, weights):
            known = self._weights[id(parameter)] = weights.detach().requires_grad_()
        return known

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


def _is_same_memory(one: Tensor, other: Tensor) -> bool:
    return (one.dtype, one.device) == (other.dtype, other.device) and one.is_set_to(other)


def has_rows(parameter: Tensor) -> bool:
    """Test whether a run of its rows is one run of memory."""
    if not has_own_memory(parameter) or parameter.numel() < 2:
        return False
    axis = axis_of(parameter.shape)
    return parameter.stride(axis) * parameter.shape[axis] == parameter.numel()
