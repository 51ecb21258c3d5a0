"""The strategies that reduce no gradients: each rank steps on its own, and then weights travel."""

import sys
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rondel._collectives import grouped, handles
from rondel._collectives.labels import Label
from rondel._collectives.specs import Min
from rondel._runtime.process_sets import ranks_of
from rondel.torch._reducer import assignment
from rondel.torch._strategy.base import DistributedStrategy
from rondel.torch._strategy.config import Config
from rondel.torch._strategy.step_call import StepCall


class LocalSteps(DistributedStrategy):
    communicates_in_step = True
    summary: str

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.ranks = len(ranks_of(config.process_set))

    def before_step(self, call: StepCall) -> StepCall:
        self.refuse_capture("the step")
        self._begin_step()
        return call

    def before_unscale(self) -> None:
        """Write NaN into a gradient on every rank, if any rank's gradients have overflowed."""
        parameters = self.config.parameters()
        # The flag stays on the GPU, so that the host does not wait for it.
        device = next((p.device for p in parameters if p.is_cuda), torch.device("cpu"))
        gradients = [p.grad for p in parameters if p.grad is not None]
        values = [g.coalesce().values() if g.is_sparse else g for g in gradients]
        finite = [value.isfinite().all().to(device) for value in values]
        finite.append(torch.ones((), dtype=torch.bool, device=device))
        all_finite = torch.stack(finite).all(0, keepdim=True)
        self.config.allreduce_(all_finite, f"overflow in {self.config.title}", Min)
        # One gradient that is not finite is enough for the scaler, so the smallest gets the NaN.
        sized = [(v.numel(), g) for v, g in zip(values, gradients, strict=True) if v.numel()]
        if sized:
            smallest = min(sized, key=lambda pair: pair[0])[1]
            smallest.mul_(torch.where(all_finite[0], 1.0, torch.nan).to(smallest.device))

    def describe(self) -> str:
        return f"gradients are not reduced: {self.summary}"

    def _begin_step(self) -> None:
        raise NotImplementedError

    def _buckets(self, parameters: Sequence[Tensor]) -> list[list[Tensor]]:
        """Cut the parameters into buckets. Only `bucket_bytes` or `groups` limits their size."""
        if self.ranks == 1:
            return []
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

    def _allreduce(self, values: Mapping[Tensor, Tensor], *, casts: bool = False) -> None:
        """Reduce one tensor for each parameter in place, bucket by bucket."""
        started = [
            self._start_allreduce(number, [values[parameter] for parameter in bucket], casts=casts)
            for number, bucket in enumerate(self._buckets(list(values)))
        ]
        for handle in started:
            handles.synchronize(handle)

    def _start_allreduce(
        self, number: int, tensors: Sequence[Tensor], *, casts: bool = False
    ) -> int:
        """Start reducing one bucket in place. Only with `casts` may it travel in 16 bits."""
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
