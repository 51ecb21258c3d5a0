"""What a compressor remembers of each parameter: above all, what it has not sent yet.

A reduction's new residual is pending until the optimizer steps. So gradients that overflow, or that
the program throws away, leave no trace, and the older residual is not lost with them.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel._runtime import world
from rondel._runtime.process_sets import ProcessSet, ranks_of
from rondel.torch._state.extra_state import Extras
from rondel.torch._strategy.listeners import Follower
from rondel.torch.compression._base import Method, Turn

Memory = dict[str, Tensor]


class Feedback(Follower):
    kind = "compression"

    def __init__(
        self, method: Method, optimizer: Optimizer, process_set: ProcessSet, averages: bool
    ) -> None:
        self.method, self.process_set = method, process_set
        self.ranks = len(ranks_of(process_set))
        self.steps = 0
        self.scale_now: Callable[[], Tensor | None] = lambda: None
        self.plain_bytes = self.sent_bytes = 0
        """Of the gradients so far, and of this rank's parts of them."""
        self._share = 1 / self.ranks if averages else 1.0
        self._optimizer = weakref.ref(optimizer)
        self._groups: dict[int, int] = {}
        self._settled: dict[Tensor, Memory] = {}
        self._scales: dict[Tensor, Tensor | None] = {}
        """The loss scale that each parameter's settled memory is in."""
        self._pending: dict[Tensor, tuple[Memory, int]] = {}
        """With the number of reductions that have led to it."""
        self._spare: dict[Tensor, Tensor] = {}
        self._probes: list[Tensor] = []

    def turn(self, name: str, parameter: Tensor, gradient: Tensor | None) -> Turn:
        like = real(parameter.detach())
        dtype = torch.promote_types(like.dtype, torch.float32)
        gradient = None if gradient is None else real(gradient.detach())
        earlier, count = self._pending.get(parameter) or (self._settled.get(parameter, {}), 0)
        if (residual := earlier.get("residual")) is not None and residual.shape != like.shape:
            earlier = {}
        earlier = {key: value.to(like.device, dtype) for key, value in earlier.items()}
        growth = None if count else self._growth(parameter)
        if not self.method.error_feedback and gradient is not None:
            values = gradient.to(dtype).contiguous()
        else:
            values = self._buffer(parameter, like, dtype)
            _add(gradient, earlier.get("residual"), growth, values)
        facts = self._group_of(parameter), self.steps, (world.rank(), count), self._share
        return Turn(name, values, gradient, *facts, earlier, growth)

    def land(self, parameter: Tensor, turn: Turn) -> None:
        """Some rank has used the parameter, and this reduction's result is its gradient now."""
        memory = turn.kept | ({"residual": turn.values} if self.method.error_feedback else {})
        before, count = self._pending.get(parameter, ({}, 0))
        self._recycle(parameter, before)
        self._pending[parameter] = memory, count + 1

    def note_probe(self, probe: Tensor) -> None:
        """It is NaN if a gradient of any rank was not finite, and else 0."""
        self._probes.append(probe)

    def drop(self) -> None:
        for parameter, (memory, _) in self._pending.items():
            self._recycle(parameter, memory)
        self._pending, self._probes = {}, []

    def shrink(self, factor: Tensor) -> None:
        """What earlier steps have left over keeps its weight."""
        for parameter, (memory, _) in self._pending.items():
            if (residual := memory.get("residual")) is not None:
                weight = factor.to(residual)
                residual.mul_(weight)
                for older in self._rescaled(parameter, "residual", self._growth(parameter)):
                    residual.addcmul_(older.to(residual), 1 - weight)

    def settle(self, optimizer: Optimizer, scale: Tensor | None, skipped: Tensor | None) -> None:
        self.method.after_step(optimizer, skipped)
        marks = [probe.isnan().any() for probe in self._probes]
        marks += [] if skipped is None else [skipped]
        if any(mark.device.type == "cpu" and mark for mark in marks):
            return self.drop()
        on_gpu = [mark for mark in marks if mark.device.type != "cpu"]
        void = torch.stack(on_gpu).any() if on_gpu else None
        for parameter, (memory, _) in self._pending.items():
            if void is not None:
                self._undo_where(void, parameter, memory)
            self._recycle(parameter, self._settled.get(parameter, {}))
            self._settled[parameter], self._scales[parameter] = memory, scale
        self._pending, self._probes = {}, []
        self.steps += 1

    def save(self) -> Extras:
        """Copies, with no loss scale in them."""
        own: dict[Tensor, Any] = {}
        shared: dict[Tensor, Any] = {}
        for parameter, memory in self._settled.items():
            scale = self._scales[parameter]
            for key, value in memory.items():
                is_own = key in self.method.scaled
                copy = (
                    value / scale.to(value.device)
                    if is_own and scale is not None
                    else value.clone()
                )
                (own if is_own else shared).setdefault(parameter, {})[key] = copy
        was_scaled = any(scale is not None for scale in self._scales.values())
        facts = {"steps": self.steps, "was_scaled": was_scaled, "sums": self._share == 1}
        return Extras(facts, shared, own)

    def load(self, extras: Extras | None) -> None:
        self.drop()
        extras = extras or Extras({"steps": 0, "was_scaled": False}, {}, {})
        self.steps = extras.facts["steps"]
        self._settled = {
            parameter: {
                key: value.detach().to(parameter.device, copy=True).contiguous()
                for part in (extras.shared, extras.own)
                for key, value in part.get(parameter, {}).items()
            }
            for parameter in {**extras.shared, **extras.own}
        }
        one = torch.ones((), device="cpu") if extras.facts["was_scaled"] else None
        self._scales = dict.fromkeys(self._settled, one)

    def _undo_where(self, void: Tensor, parameter: Tensor, memory: Memory) -> None:
        """On a GPU, where the host must not wait to find out."""
        for key, new in memory.items():
            growth = self._growth(parameter) if key in self.method.scaled else None
            old = next(self._rescaled(parameter, key, growth), None)
            old = new.new_zeros(()) if old is None or old.shape != new.shape else old.to(new)
            torch.where(void.to(new.device), old, new, out=new)

    def _growth(self, parameter: Tensor) -> Tensor | None:
        if (then := self._scales.get(parameter)) is None:
            return None
        now = self.scale_now()
        return (1 if now is None else now.to(parameter.device)) / then.to(parameter.device)

    def _rescaled(self, parameter: Tensor, key: str, growth: Tensor | None) -> Iterator[Tensor]:
        if (value := self._settled.get(parameter, {}).get(key)) is not None:
            yield value if growth is None else value * growth

    def _buffer(self, parameter: Tensor, like: Tensor, dtype: torch.dtype) -> Tensor:
        spare = self._spare.pop(parameter, None)
        form = like.shape, dtype, like.device
        if spare is not None and (spare.shape, spare.dtype, spare.device) == form:
            return spare
        return torch.empty(like.shape, dtype=dtype, device=like.device)

    def _recycle(self, parameter: Tensor, memory: Memory) -> None:
        if "residual" in memory:
            self._spare[parameter] = memory["residual"]

    def _group_of(self, parameter: Tensor) -> dict[str, Any]:
        """Empty for a parameter of the model that the optimizer lacks."""
        groups = optimizer.param_groups if (optimizer := self._optimizer()) is not None else []
        if sum(len(group["params"]) for group in groups) != len(self._groups):
            self._groups = {id(p): n for n, group in enumerate(groups) for p in group["params"]}
        return groups[self._groups[id(parameter)]] if id(parameter) in self._groups else {}


def real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _add(
    gradient: Tensor | None, residual: Tensor | None, growth: Tensor | None, out: Tensor
) -> None:
    if residual is None:
        out.zero_() if gradient is None else out.copy_(gradient)
    elif gradient is None:
        torch.mul(residual, 1 if growth is None else growth, out=out)
    elif growth is None:
        torch.add(gradient, residual, out=out)
    else:
        torch.addcmul(gradient, residual, growth, out=out)
