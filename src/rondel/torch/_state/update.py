"""The seam for how the update is made. `_sharding` has the subclass."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel._runtime.process_sets import ProcessSet
from rondel.torch import _internals
from rondel.torch._comm.tensors import parameters_of
from rondel.torch._state import transfer
from rondel.torch._state.reshard import Rows, all_rows
from rondel.torch._state.state_dicts import StateDict, folded, unfolded


class Update:
    """The optimizer's own update: every rank holds all of the state, and updates all weights.

    The methods take the optimizer, since an update that held it would keep it alive.
    """

    is_sharded = False
    has_master_weights = False
    is_closed = False
    """True if the state is still sharded, though the optimizer has been closed."""
    last_pre_hook: Any = None
    """The handle of a step pre-hook that must run after those of the program."""

    def __init__(self, optimizer_class: Any = None) -> None:
        """Without `optimizer_class` the optimizer is not wrapped, and its own methods serve."""
        self._plain = optimizer_class
        self.masters: dict[Tensor, Tensor] = {}

    def describe(self) -> str:
        return ""

    # The following methods say which rank holds which state.

    def refresh(self, optimizer: Optimizer) -> None:
        """Find owners for the parameters that are new."""

    def own_rows(self, parameter: Tensor) -> Rows | None:
        return all_rows(parameter)

    # The following methods save and load. A local state dict is folded, and has only own shards.

    def state_dict(self, optimizer: Optimizer) -> StateDict:
        return self._plain.state_dict(optimizer) if self._plain else optimizer.state_dict()

    def load_state_dict(self, optimizer: Optimizer, state_dict: StateDict) -> None:
        self._plain.load_state_dict(optimizer, state_dict)

    def local_state_dict(self, optimizer: Optimizer) -> StateDict:
        return folded(self.state_dict(optimizer))

    def load_local_state_dict(self, optimizer: Optimizer, state_dict: StateDict) -> None:
        optimizer.load_state_dict(unfolded(state_dict))

    def forget_state(self, optimizer: Optimizer) -> None:
        """Free the state before a load, so that the old and the new are never both in memory."""
        for parameter in parameters_of(optimizer):
            optimizer.state.pop(parameter, None)
        self.masters.clear()

    def require_same_loads(self) -> None:
        """Raise if only some ranks have loaded a state. Every rank calls this."""

    def broadcast(
        self, optimizer: Optimizer, root_rank: int, process_set: ProcessSet, *, is_root: bool
    ) -> None:
        sent = self.state_dict(optimizer) if is_root else None
        state_dict = transfer.broadcast(sent, optimizer, root_rank, process_set)
        if not is_root:
            with transfer.same_containers(optimizer):
                optimizer.load_state_dict(state_dict)
            transfer.restore_dtypes(optimizer, state_dict)

    # The following methods take part in a step.

    @_internals.not_traced
    def clip_grad_norm_(self, optimizer: Optimizer, max_norm: float, norm_type: float) -> Tensor:
        """Compiled into one of Rondel's frames, this would read stage 1's gradients in parts."""
        return torch.nn.utils.clip_grad_norm_(parameters_of(optimizer), max_norm, norm_type)

    def before_unscale(self, optimizer: Optimizer) -> None:
        """Raise if `GradScaler.unscale_` would lose precision."""

    # The following methods end the update.

    def state_to_rewrap(self, optimizer: Optimizer) -> StateDict | None:
        """Return the whole state, unless the optimizer itself holds it. Every rank calls this."""
        return None

    def remove(self, optimizer: Optimizer) -> None:
        """Remove the update's hooks, and any state that the plain optimizer cannot use."""

    def close(self, optimizer: Optimizer) -> StateDict | None:
        """Stop using other ranks. Return a whole state to go on with, if one is needed and here."""
        return None

    def unsharded(self, optimizer: Optimizer) -> "Update":
        """Return the update with which a closed optimizer goes on alone, once it has a state."""
        return self

    def plain_copy(self, optimizer: Optimizer) -> Optimizer:
        """Return an optimizer whose attributes are those for a pickle of the plain class."""
        return optimizer
