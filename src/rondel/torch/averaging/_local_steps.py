"""The strategies that reduce no gradients: each rank steps on its own, and then weights travel."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from rondel import _collectives
from rondel._collectives import grouped
from rondel._collectives.labels import Label
from rondel._collectives.specs import Min
from rondel.torch._comm import streams
from rondel.torch._comm.tensors import ADAPTER
from rondel.torch._reducer import assignment
from rondel.torch._strategy.base import DistributedStrategy
from rondel.torch._strategy.step_call import StepCall


class LocalSteps(DistributedStrategy):
    communicates_in_step = True

    def before_step(self, call: StepCall) -> StepCall:
        if obstacle := self.config.capture_obstacle:
            why = f"with {obstacle.option}, {obstacle.reason}."
            streams.refuse_capture(f"the step of {self.config.title}", why)
        self._begin_step()
        return call

    def before_unscale(self) -> None:
        """Spoil a gradient on every rank, if any rank has a gradient that has overflowed."""
        parameters = self.config.parameters()
        # The flag stays on the GPU, so that the host does not wait for it.
        device = next((p.device for p in parameters if p.is_cuda), torch.device("cpu"))
        gradients = [p.grad for p in parameters if p.grad is not None]
        values = [g.coalesce().values() if g.is_sparse else g for g in gradients]
        finite = [value.isfinite().all().to(device) for value in values]
        finite.append(torch.ones((), dtype=torch.bool, device=device))
        all_finite = _collectives.allreduce(
            ADAPTER,
            torch.stack(finite).all(0, keepdim=True),
            name=f"overflow in {self.config.title}",
            op=Min,
            process_set=self.config.process_set,
            in_place=True,
        )
        # One gradient that is not finite is enough for the scaler, so the smallest is spoiled.
        sized = [(v.numel(), g) for v, g in zip(values, gradients, strict=True) if v.numel()]
        if sized:
            smallest = min(sized, key=lambda pair: pair[0])[1]
            smallest.mul_(torch.where(all_finite[0], 1.0, torch.nan).to(smallest.device))

    def describe(self) -> str:
        return f"gradients are not reduced: {self._describe_exchange()}"

    def _describe_exchange(self) -> str:
        raise NotImplementedError

    def _begin_step(self) -> None:
        raise NotImplementedError

    def _buckets(self, parameters: Sequence[Tensor]) -> list[list[Tensor]]:
        """Cut the parameters into buckets. Only `bucket_bytes` or `groups` limits their size."""
        plan = assignment.plan(
            [parameter.nbytes for parameter in parameters],
            [(p.dtype, p.device, p.is_cuda) for p in parameters],
            self.config.bucket_bytes or sys.maxsize,
            assignment.group_numbers(list(map(id, parameters)), self.config.groups),
        )
        return [[parameters[index] for index in members] for members in plan]

    def _label(self, number: int) -> Label:
        config = self.config
        set_id = config.process_set.process_set_id  # A pair of ranks may belong to several sets.
        text = f"weights of {config.title} of set {set_id} after {self.steps} steps"
        text += f", bucket {number + 1}"
        return Label(text, role="weights", optimizer=config.number)

    def _start_allreduce(
        self, number: int, tensors: Sequence[Tensor], *, casts: bool = False
    ) -> int:
        """Start reducing the tensors of one bucket in place. With `casts`, fp16 and bf16 apply."""
        config = self.config
        return grouped.start_allreduce(
            tensors,
            name=self._label(number),
            op=config.op,
            prescale=1 / config.predivide_factor,
            postscale=config.predivide_factor,
            process_set=config.process_set,
            in_place=True,
            wire=config.wire if casts else "",
            algorithm=config.algorithm,
        )
