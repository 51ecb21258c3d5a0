"""Which optimizers can work on a part of their parameters, or on copies of them."""

import contextlib
import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from rondel.torch import _autograd
from rondel.torch._tensors import parameters_of

_BY_ELEMENT = {
    *(optim.SGD, optim.ASGD, optim.Rprop, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.SparseAdam),
}


def works_by_element(plain: type) -> bool:
    """A subclass may not."""
    return plain in _BY_ELEMENT


def require(optimizer: Optimizer, plain: type, is_sharded: bool) -> None:
    if reason := _obstacle(optimizer, plain, is_sharded):
        option = "shard" if is_sharded else "master_weights"
        raise ValueError(f"{plain.__name__} cannot have {option}=True: {reason}.")


def _obstacle(optimizer: Optimizer, plain: type, is_sharded: bool) -> str | None:
    if isinstance(optimizer, optim.LBFGS):
        return "it treats all parameters as one vector, and moves them between calls of the closure"
    if plain.__module__.startswith("torch.optim."):
        return None
    twin = _autograd.plain_twin(optimizer, plain, [], {})
    ids = set(map(id, parameters_of(optimizer)))
    for name, value in vars(twin).items():
        if isinstance(value, Optimizer):
            return f"it passes its work on to another optimizer, its {name}"
        if isinstance(value, list | tuple | set | dict) and not ids.isdisjoint(map(id, value)):
            return f"it holds parameters outside param_groups, in its {name}"
    # An optimizer that cannot take the probe's tensors has shown nothing either way.
    with contextlib.suppress(Exception), torch.random.fork_rng([]):
        for group in optimizer.param_groups:
            if group["params"]:
                (one, is_calm), (other, _) = (_probe(twin, plain, group, s) for s in (1e-3, 1e3))
                if not is_calm:
                    return "it moves the weights before it calls the closure, or calls backward()"
                if is_sharded and not torch.equal(one.nan_to_num(), other.nan_to_num()):
                    return "its update of one parameter depends on the gradients of others"
    return None


def _probe(
    twin: Optimizer, plain: type, group: dict[str, Any], scale: float
) -> tuple[Tensor, bool]:
    """Steps a copy on two small matrices, the second with gradients of that scale.

    Returns the first, and whether one call of the closure before each step would have done.
    """
    torch.default_generator.manual_seed(0)
    pair = [torch.rand(4, 4, device="cpu").requires_grad_() for _ in range(2)]
    options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    options = copy.deepcopy(options) | {"lr": 0.1}  # a schedule may have it at 0
    probe = _autograd.plain_twin(twin, plain, [options | {"params": pair}], defaultdict(dict))
    for name, value in vars(twin).items():
        if name not in ("param_groups", "state") and isinstance(value, list | dict | Tensor):
            setattr(probe, name, copy.deepcopy(value))
    seen: list[Tensor] = []
    loss = torch.ones((), device="cpu", requires_grad=True)

    def closure() -> Any:
        seen.append(pair[0].detach().clone())
        for parameter, factor in zip(pair, (1, scale * (1 + len(seen))), strict=True):
            parameter.grad = (parameter.detach() + 1) * factor
        return loss

    is_calm = True
    for _ in range(10):
        closure()
        del seen[:-1]
        probe.step(closure)
        is_calm &= all(torch.equal(seen[0], weights) for weights in seen)
    return pair[0].detach(), is_calm and loss.grad is None
