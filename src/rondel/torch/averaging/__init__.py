"""Fewer exchanges: each rank steps on its own gradients, and the ranks' weights are averaged."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rondel import _pickles
from rondel.torch.averaging._diloco import DiLoCo, Outer, nesterov
from rondel.torch.averaging._local_sgd import LocalSgd
from rondel.torch.averaging._pairs import Pairs
from rondel.torch.averaging._replicas import Replicas
from rondel.torch.averaging._sma import Sma
from rondel.torch.compression._base import fraction, whole

__all__ = ["Averaging"]


@dataclass(frozen=True)
class Averaging:
    """Pass one to an optimizer as `averaging=`. The replicas then differ, on purpose.

    `optimizer.average_weights()` brings them together, for evaluating or saving.
    """

    _kind: Callable[..., Replicas]
    _options: dict[str, Any]

    @classmethod
    def local_sgd(cls, period: int) -> "Averaging":
        """The weights are averaged after every `period` steps."""
        return cls(LocalSgd, {"period": whole("period", period)})

    @classmethod
    def diloco(cls, period: int, outer: Outer = nesterov) -> "Averaging":
        """After every `period` steps, an outer optimizer steps along the ranks' mean change.

        `outer` makes it from a list of tensors. By default it is SGD, with a rate of 0.7 and
        Nesterov's momentum of 0.9.
        """
        if not callable(outer):
            raise TypeError(
                "outer must be a function that makes an optimizer, such as "
                f"lambda weights: torch.optim.SGD(weights, lr=0.7), not {type(outer).__name__}"
            )
        return cls(DiLoCo, {"period": whole("period", period), "outer": outer, "wire": ""})

    @classmethod
    def sma(cls, alpha: float = 0.1) -> "Averaging":
        """Before each step, the weights move `alpha` of the way to the ranks' mean."""
        return cls(Sma, {"strength": fraction("alpha", alpha)})

    @classmethod
    def pairs(cls) -> "Averaging":
        """Before each step, each rank averages its weights with those of one other, at random."""
        return cls(Pairs, {"strength": 1.0})


_pickles.publish(__name__, ["DiLoCo", "LocalSgd", "Pairs", "Sma", "nesterov"])
