"""The strategies that reduce no gradients: each rank steps on its own, and then weights travel."""

import sys
from collections.abc import Mapping, Sequence

from torch import Tensor

from rondel._collectives import grouped, handles
from rondel._collectives.labels import Label
from rondel._runtime.process_sets import ranks_of
from rondel._training import assignment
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
        self.share_overflow()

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
