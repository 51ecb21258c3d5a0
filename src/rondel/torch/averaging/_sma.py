"""KungFu's synchronous model averaging (Koliousis et al. 2019; Mai et al. 2020).

w = (1 - alpha) w + alpha mean(w), and then the step, with the gradient of the w before.
"""

from torch import Tensor

from rondel.torch.averaging._pull import Pull


class Sma(Pull):
    def describe(self) -> str:
        return f"each step moves the weights {self._strength:g} of the way to the ranks' mean"

    def _exchange(self, flats: list[tuple[Tensor, Tensor]]) -> list[int]:
        return self._start_averaging([other.copy_(own) for own, other in flats])
