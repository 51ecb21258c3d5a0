"""Gathers a model's weights for a trainer's own checkpoint, which has the plain format."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from rondel._runtime import world
from rondel.torch._comm import dtensors
from rondel.torch._state import weights


def is_spread(model: nn.Module) -> bool:
    return any(map(dtensors.is_dtensor, model.parameters()))


def gathered(state: dict[str, Any]) -> dict[str, Any]:
    """Return the state dict with whole weights on the CPU. Every rank calls this.

    Only the first rank of a host may have to write, so the others get no entry for those weights.
    """
    result, ties, joined = copy.copy(state), weights.ties_of(state), {}
    for name in (name for name, value in state.items() if dtensors.is_dtensor(value)):
        if (key := ties[name]) not in joined:
            whole = dtensors.whole_of(state[name])
            joined[key] = whole.cpu() if world.current().local_rank == 0 else None
        if joined[key] is None:
            del result[name]
        else:
            result[name] = joined[key]
    return result


@contextlib.contextmanager
def showing_only_ties(models: Iterable[nn.Module]) -> Iterator[None]:
    """Put small plain tensors into the models' state dicts, in the place of sharded weights.

    Before it loads, safetensors looks there for tied weights, and cannot read a DTensor's address.
    """

    def replace(_: nn.Module, state: dict[str, Any], *__: object) -> None:
        ties, marks = weights.ties_of(state), defaultdict[Any, Any](lambda: torch.zeros(1))
        state.update(
            {n: marks[ties[n]] for n, value in state.items() if dtensors.is_dtensor(value)}
        )

    with contextlib.ExitStack() as stack:
        for model in filter(is_spread, models):
            stack.enter_context(model.register_state_dict_post_hook(replace))
        yield
