"""Error feedback adds what a compressor has not sent, the residual, to the next step's gradient.

A reduction's new residual is pending until the optimizer steps. So gradients that overflow, or that
the program throws away, leave no trace, and the older residual is not lost with them.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel._collectives.specs import Average
from rondel._runtime import world
from rondel._runtime.process_sets import ranks_of
from rondel.torch._state.stateful import ExtraState, Stateful
from rondel.torch._strategy import loss_scale
from rondel.torch._strategy.config import Config
from rondel.torch._strategy.listeners import StepListener
from rondel.torch.compression._base import CompressionContext, GradientCompressor

Memory = dict[str, Tensor]
"""The residual of one parameter, and whatever else its compressor keeps."""


class ErrorFeedback(StepListener, Stateful):
    kind = "compression"
    accumulates = True

    def __init__(self, compressor: GradientCompressor, config: Config) -> None:
        loss_scale.track_latest_scaler()
        self.compressor, self.config = compressor, config
        self.ranks = len(ranks_of(config.process_set))
        self.steps = 0
        self._share = 1 / self.ranks if config.op == Average else 1.0
        self._groups: dict[int, int] = {}
        self._committed: dict[Tensor, Memory] = {}
        self._scales: dict[Tensor, Tensor | None] = {}
        """The loss scale that each parameter's committed memory carries."""
        self._pending: dict[Tensor, tuple[Memory, int]] = {}
        """Each parameter's memory in this step, with the number of reductions that led to it."""
        self._spare: dict[Tensor, Tensor] = {}
        self.overflow_probes: list[Tensor] = []
        """One value for each reduced bucket, which is NaN if any rank's gradient was not finite."""

    def context(self, name: str, parameter: Tensor, gradient: Tensor | None) -> CompressionContext:
        like = real(parameter.detach())
        dtype = torch.promote_types(like.dtype, torch.float32)
        gradient = None if gradient is None else real(gradient.detach())
        earlier, repeat = self._pending.get(parameter) or (self._committed.get(parameter, {}), 0)
        if (residual := earlier.get("residual")) is not None and residual.shape != like.shape:
            earlier = {}
        earlier = {key: value.to(like.device, dtype) for key, value in earlier.items()}
        scale_ratio = None if repeat else self._scale_ratio(parameter)
        if not self.compressor.error_feedback and gradient is not None:
            values = gradient.to(dtype).contiguous()
        else:
            values = self._buffer(parameter, like, dtype)
            _add(gradient, earlier.get("residual"), scale_ratio, values)
        return CompressionContext(
            name=name,
            values=values,
            gradient=gradient,
            group=self._group_of(parameter),
            step=self.steps,
            rank=world.rank(),
            repeat=repeat,
            share=self._share,
            earlier=earlier,
            scale_ratio=scale_ratio,
        )

    def keep(self, parameter: Tensor, context: CompressionContext) -> None:
        """Make the context's memory pending, now that its result is the parameter's gradient."""
        residual = {"residual": context.values} if self.compressor.error_feedback else {}
        before, count = self._pending.get(parameter, ({}, 0))
        self._recycle(parameter, before)
        self._pending[parameter] = context.kept | residual, count + 1

    def on_discard(self) -> None:
        for parameter, (memory, _) in self._pending.items():
            self._recycle(parameter, memory)
        self._pending, self.overflow_probes = {}, []

    def on_rescale(self, factor: Tensor) -> None:
        """Scale this step's share of the residual. The share of earlier steps keeps its weight."""
        for parameter, (memory, _) in self._pending.items():
            if (residual := memory.get("residual")) is not None:
                weight = factor.to(residual)
                residual.mul_(weight)
                for older in self._rescaled(parameter, "residual", self._scale_ratio(parameter)):
                    residual.addcmul_(older.to(residual), 1 - weight)

    def on_step(self, optimizer: Optimizer, scale: Tensor | None, skipped: Tensor | None) -> None:
        self.compressor.after_step(optimizer, skipped)
        failures = [probe.isnan().any() for probe in self.overflow_probes]
        failures += [] if skipped is None else [skipped]
        if any(failed.device.type == "cpu" and failed for failed in failures):
            return self.on_discard()
        on_gpu = [failed for failed in failures if failed.device.type != "cpu"]
        has_failed = torch.stack(on_gpu).any() if on_gpu else None
        for parameter, (memory, _) in self._pending.items():
            if has_failed is not None:
                self._undo_where(has_failed, parameter, memory)
            self._recycle(parameter, self._committed.get(parameter, {}))
            self._committed[parameter], self._scales[parameter] = memory, scale
        self._pending, self.overflow_probes = {}, []
        self.steps += 1

    def save(self) -> ExtraState:
        """Return copies of the committed memory, divided by the loss scale."""
        own: dict[Tensor, Any] = {}
        shared: dict[Tensor, Any] = {}
        for parameter, memory in self._committed.items():
            scale = self._scales[parameter]
            for key, value in memory.items():
                is_own = key in self.compressor.scaled
                copy = (
                    value / scale.to(value.device)
                    if is_own and scale is not None
                    else value.clone()
                )
                (own if is_own else shared).setdefault(parameter, {})[key] = copy
        was_scaled = any(scale is not None for scale in self._scales.values())
        metadata = {"steps": self.steps, "was_scaled": was_scaled, "sums": self._share == 1}
        return ExtraState(metadata, shared, own)

    def load(self, state: ExtraState | None) -> None:
        self.on_discard()
        state = state or ExtraState({"steps": 0, "was_scaled": False}, {}, {})
        self.steps = state.metadata["steps"]
        self._committed = {
            parameter: {
                key: value.detach().to(parameter.device, copy=True).contiguous()
                for part in (state.shared, state.own)
                for key, value in part.get(parameter, {}).items()
            }
            for parameter in {**state.shared, **state.own}
        }
        one = torch.ones((), device="cpu") if state.metadata["was_scaled"] else None
        self._scales = dict.fromkeys(self._committed, one)

    def _undo_where(self, has_failed: Tensor, parameter: Tensor, memory: Memory) -> None:
        """Put the old memory back if `has_failed` is true. The host does not wait for a GPU."""
        for key, new in memory.items():
            scale_ratio = self._scale_ratio(parameter) if key in self.compressor.scaled else None
            old = next(self._rescaled(parameter, key, scale_ratio), None)
            old = new.new_zeros(()) if old is None or old.shape != new.shape else old.to(new)
            torch.where(has_failed.to(new.device), old, new, out=new)

    def _scale_ratio(self, parameter: Tensor) -> Tensor | None:
        if (earlier := self._scales.get(parameter)) is None:
            return None
        now = self.config.loss_scale.during_backward()
        return (1 if now is None else now.to(parameter.device)) / earlier.to(parameter.device)

    def _rescaled(
        self, parameter: Tensor, key: str, scale_ratio: Tensor | None
    ) -> Iterator[Tensor]:
        if (value := self._committed.get(parameter, {}).get(key)) is not None:
            yield value if scale_ratio is None else value * scale_ratio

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
        """Return the parameter's group, or {} for one of the model that the optimizer lacks."""
        groups = (
            optimizer.param_groups if (optimizer := self.config.optimizer()) is not None else []
        )
        if sum(len(group["params"]) for group in groups) != len(self._groups):
            self._groups = {id(p): n for n, group in enumerate(groups) for p in group["params"]}
        return groups[self._groups[id(parameter)]] if id(parameter) in self._groups else {}


def real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _add(
    gradient: Tensor | None, residual: Tensor | None, scale_ratio: Tensor | None, out: Tensor
) -> None:
    if residual is None:
        out.zero_() if gradient is None else out.copy_(gradient)
    elif gradient is None:
        torch.mul(residual, 1 if scale_ratio is None else scale_ratio, out=out)
    elif scale_ratio is None:
        torch.add(gradient, residual, out=out)
    else:
        torch.addcmul(gradient, residual, scale_ratio, out=out)
