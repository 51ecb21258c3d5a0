"""The seam for what state is saved, and the one way to reach a wrapped optimizer's parts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from rondel.torch._state.update import Update


class ExtraState(NamedTuple):
    metadata: dict[str, Any]
    shared: Mapping[Tensor, Any]
    """The state of each parameter that is the same on every rank."""
    own: Mapping[Tensor, dict[str, Tensor]]
    """The state of each parameter that is this rank's own, such as a residual."""


class Stateful:
    """A feature whose state goes into `state_dict()`, checkpoints, commits and broadcasts."""

    kind: str

    def save(self) -> ExtraState:
        raise NotImplementedError

    def load(self, state: ExtraState | None) -> None:
        """Take the state, or start afresh if there is none."""
        raise NotImplementedError

    def local_weights(self) -> list[Tensor]:
        """Return the parameters whose values now differ from rank to rank, on purpose."""
        return []


@dataclass(kw_only=True)
class StateOwners:
    """The objects that hold an optimizer's state."""

    names: Mapping[int, str]
    update: Update
    stateful: Stateful | None = None

    def flush(self) -> None:
        """Finish any update that has been put off."""

    def reconcile_model(self) -> None:
        """Give every rank what the forward passes of all ranks have written into the model."""


def state_owners(optimizer: Optimizer) -> StateOwners:
    """Return the owners of an optimizer's state, which is up to date. It need not be wrapped."""
    owners = getattr(optimizer, "_rondel", None)
    owners = owners or StateOwners(names={}, update=Update())
    owners.flush()
    return owners
