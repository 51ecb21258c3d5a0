"""KungFu's synchronous model averaging (Koliousis et al. 2019; Mai et al. 2020).

w = (1 - alpha) w + alpha mean(w), and then the step, with the gradient of the w before.
"""

from torch import Tensor

from rondel.torch.averaging._background import BackgroundAveraging


class Sma(BackgroundAveraging):
    @property
    def summary(self) -> str:  # type: ignore[override]
        return f"each step moves the weights {self._strength:g} of the way to the ranks' mean"

    def _start_exchange(self, means: list[Tensor]) -> list[int]:
        return [self._start_allreduce(number, [mean]) for number, mean in enumerate(means)]
