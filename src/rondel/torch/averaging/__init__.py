"""Weight averaging: each rank steps on its own gradients, and the ranks exchange weights.

To add a method, write one file here with a subclass of `WeightAveraging`, and name it below.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rondel import _checks, _pickles
from rondel.torch.averaging._base import WeightAveraging
from rondel.torch.averaging._diloco import DiLoCo, Outer, nesterov
from rondel.torch.averaging._local_sgd import LocalSgd
from rondel.torch.averaging._pairs import Pairs
from rondel.torch.averaging._sma import Sma

__all__ = ["Averaging"]


@dataclass(frozen=True)
class Averaging:
    """The values of `averaging=`, with which the replicas differ on purpose.

    `optimizer.average_weights()` makes the replicas equal, for evaluating or saving.
    """

    _kind: Callable[..., WeightAveraging]
    _options: dict[str, Any]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._options.pop("wire", None)  # A version 1 pickle of `diloco` has this empty option.

    @classmethod
    def local_sgd(cls, period: int) -> "Averaging":
        """Average the weights after every `period` steps."""
        return cls(LocalSgd, {"period": _checks.count("period", period)})

    @classmethod
    def diloco(cls, period: int, outer: Outer = nesterov) -> "Averaging":
        """After every `period` steps, let an outer optimizer step along the ranks' mean change.

        `outer` makes that optimizer from a list of tensors. The default is SGD, with a rate of 0.7
        and Nesterov's momentum of 0.9.
        """
        if not callable(outer):
            raise TypeError(
                "outer must be a function that makes an optimizer, such as "
                f"lambda weights: torch.optim.SGD(weights, lr=0.7), not {type(outer).__name__}"
            )
        return cls(DiLoCo, {"period": _checks.count("period", period), "outer": outer})

    @classmethod
    def sma(cls, alpha: float = 0.1) -> "Averaging":
        """Before each step, move the weights `alpha` of the way to the ranks' mean."""
        return cls(Sma, {"strength": _checks.fraction("alpha", alpha)})

    @classmethod
    def pairs(cls) -> "Averaging":
        """Before each step, average each rank's weights with those of one other, at random."""
        return cls(Pairs, {"strength": 1.0})


_pickles.publish(__name__, ["DiLoCo", "LocalSgd", "Pairs", "Sma", "nesterov"])
