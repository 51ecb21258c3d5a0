"""Decides whether an optimizer can work on shards of its parameters, or on copies of them."""

import copy
import inspect
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from rondel.torch import _internals
from rondel.torch._comm.parts import has_own_memory
from rondel.torch._comm.tensors import parameters_of

_BY_ELEMENT = {
    *(optim.SGD, optim.ASGD, optim.Rprop, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.SparseAdam),
}


def works_by_element(plain: type) -> bool:
    """Test for an optimizer that updates each element by itself. A subclass may not do so."""
    return plain in _BY_ELEMENT


def require(optimizer: Optimizer, plain: type, *, is_sharded: bool) -> None:
    if reason := _obstacle(optimizer, plain, is_sharded=is_sharded):
        option = "shard" if is_sharded else "master_weights"
        raise ValueError(f"{plain.__name__} cannot have {option}=True: {reason}.")


def require_by_element(optimizer: Optimizer, plain: type) -> None:
    """At stage 3 every parameter is cut into rows, and the optimizer sees only some of them."""
    if works_by_element(plain):
        return
    reason = _obstacle(optimizer, plain, is_sharded=True)
    if callable(getattr(optimizer, "eval", None)):
        reason = reason or "its eval() and train() move the weights outside a step. Use shard=2"
    for group in () if reason else optimizer.param_groups:
        reason = reason or _needs_all_rows(optimizer, plain, group)
    if reason:
        raise ValueError(f"{plain.__name__} cannot have shard=3: {reason}.")


def _needs_all_rows(optimizer: Optimizer, plain: type, group: dict[str, Any]) -> str | None:
    options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    device = group["params"][0].device if group["params"] else torch.device("cpu")
    device = torch.device("cpu") if device.type == "meta" else device
    trial = _Trial(_internals.shallow_copy(optimizer, plain, [], {}), plain, options, device)
    with_closure = trial.closure_is() == "needed"
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            whole, half, _ = (trial.run([1], with_closure=with_closure, rows=n) for n in (4, 2, 0))
    except Exception as error:
        return (
            f"it fails on some rows of a small matrix, as a rank has them ({error!r}). Use shard=2"
        )
    if not torch.allclose(whole[:2], half, rtol=1e-5, atol=1e-6):
        return "it updates a row from the others too, but each rank has only some. Use shard=2"
    return None


def require_apart(parameters: Sequence[Tensor], names: Mapping[int, str]) -> None:
    """Refuse parameters that share memory, which would have two owners or two masters."""
    strided = [p for p in parameters if p.numel() and has_own_memory(p) and not p.is_meta]
    dense = list(filter(torch.ops.aten.is_non_overlapping_and_dense, strided))
    dense.sort(key=Tensor.data_ptr)
    for one, other in itertools.pairwise(dense):
        if one.device == other.device and one.data_ptr() + one.nbytes > other.data_ptr():
            first, second = (
                names.get(id(p), f"one of shape {list(p.shape)}") for p in (one, other)
            )
            raise ValueError(
                f"with shard=True or master_weights=True, parameters must not share memory, but "
                f"{first} and {second} do. Use one Parameter for both, and list it once."
            )


def require_dense(parameters: Sequence[Tensor], names: Mapping[int, str]) -> None:
    for parameter in (p for p in parameters if p.requires_grad and p.layout is not torch.strided):
        raise ValueError(
            f"with shard=True, {names.get(id(parameter), 'a parameter')} cannot be sparse, since a "
            "step may change its size. Give it a second optimizer, without shard=True."
        )


def _obstacle(optimizer: Optimizer, plain: type, *, is_sharded: bool) -> str | None:
    if isinstance(optimizer, optim.LBFGS):
        return "it treats all parameters as one vector, and moves them between calls of the closure"
    if (
        plain.__module__.startswith("torch.optim.")
        or getattr(optimizer, "shardable", False) is True
    ):
        return None
    template = _internals.shallow_copy(optimizer, plain, [], {})
    ids = set(map(id, parameters_of(optimizer)))
    for name, value in vars(template).items():
        if isinstance(value, Optimizer):
            return f"it passes its work on to another optimizer, its {name}"
        for item in value if isinstance(value, list | tuple | set | dict) else ():
            if id(item) in ids or (isinstance(item, int) and item in ids):
                return f"it holds parameters outside param_groups, in its {name}"
    for group in optimizer.param_groups:
        options = {k: v for k, v in group.items() if k not in ("params", "param_names")}
        for key, value in options.items():
            if isinstance(value, list) and len(value) == len(group["params"]) > 2:
                return f"its groups have an entry for each parameter, in {key!r}"
        try:
            device = group["params"][0].device if group["params"] else torch.device("cpu")
            device = torch.device("cpu") if device.type == "meta" else device
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                trial = _Trial(template, plain, options, device)
                if reason := _probe(trial, is_sharded=is_sharded):
                    return reason
        except Exception as error:
            return (
                f"it fails on two small matrices ({error!r}), so Rondel cannot tell whether it "
                "updates each parameter from its own gradient alone. One that needs "
                "create_graph=True does not. If this one does, set optimizer.shardable = True"
            )
    return None


class _Trial:
    """A trial steps copies of an optimizer on small matrices, to see how it behaves."""

    def __init__(
        self, template: Optimizer, plain: type, options: dict[str, Any], device: torch.device
    ) -> None:
        self._template, self._plain, self._options = template, plain, options
        self.device = device
        self.closure_was_enough = self.kept_gradients = True

    def run(self, scales: list[float], *, with_closure: bool, rows: int = 4) -> Tensor:
        """Train one matrix for each scale of gradients, and return the last matrix."""
        values = torch.arange(1.0, 1 + 4 * rows, device=self.device).view(rows, 4)
        weights = [values.sqrt() for _ in scales]
        group = copy.deepcopy(self._options) | {"lr": 0.1}  # A schedule may have set it to 0.
        group["params"] = [tensor.requires_grad_() for tensor in weights]
        probe = _internals.shallow_copy(self._template, self._plain, [group], defaultdict(dict))
        for name, value in vars(self._template).items():
            if name not in ("param_groups", "state") and isinstance(value, list | dict | Tensor):
                setattr(probe, name, copy.deepcopy(value))
        if callable(
            train := getattr(probe, "train", None)
        ):  # A schedule-free optimizer needs this.
            train()
        loss = torch.ones((), device="cpu", requires_grad=True)
        for _ in range(10):
            for tensor, scale in zip(weights, scales, strict=True):
                tensor.grad = tensor.detach().cos() * scale
                # Adagrad makes its state in its constructor.
                if isinstance(probe, optim.Adagrad) and not probe.state[tensor]:
                    probe.state.update(optim.Adagrad([tensor]).state)
            before = [tensor.detach().clone() for tensor in weights]

            def closure(before: list[Tensor] = before) -> Any:
                self.closure_was_enough &= all(map(torch.equal, before, weights))
                return loss

            probe.step(closure) if with_closure else probe.step()
            self.kept_gradients &= all(t.grad is not None and bool(t.grad.any()) for t in weights)
        self.closure_was_enough &= loss.grad is None
        return weights[-1].detach().nan_to_num() if weights else loss

    def closure_is(self) -> str:
        parameters = inspect.signature(self._plain.step).parameters  # type: ignore[attr-defined]
        if "closure" not in parameters:
            return "unknown"
        return "needed" if parameters["closure"].default is inspect.Parameter.empty else "optional"


def _probe(trial: _Trial, *, is_sharded: bool) -> str | None:
    closure = trial.closure_is()

    def run(*scales: float, seed: int = 0, with_closure: bool = closure == "needed") -> Tensor:
        torch.default_generator.manual_seed(seed)
        if trial.device.type == "cuda":
            torch.cuda.default_generators[trial.device.index].manual_seed(seed)
        return trial.run(list(scales), with_closure=with_closure)

    run(1, 1, with_closure=closure != "unknown")
    if not trial.closure_was_enough:
        return "it moves the weights before it calls the closure, or calls backward()"
    if not trial.kept_gradients:
        return "its step clears the gradients, which it would do only for its own copies"
    if not is_sharded:
        return None
    second = run(1e-3, 1)
    if not torch.equal(second, run(1e3, 1)):
        return "its update of one parameter depends on the gradients of others"
    is_random = not torch.equal(second, run(1e-3, 1, seed=1))
    if not is_random and not torch.equal(second, run(1)):
        return "its update of a parameter depends on that one's place in its group"
    try:
        run()
    except Exception as error:
        return f"it fails on a group with no parameters, as a rank may have: {error!r}"
    return None
