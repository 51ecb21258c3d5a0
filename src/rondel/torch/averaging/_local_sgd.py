"""Local SGD (Stich 2019): the ranks' weights are averaged after every `period` steps."""

from typing import Any

from rondel.torch.averaging._replicas import Replicas


class LocalSgd(Replicas):
    def __init__(self, *arguments: Any, period: int) -> None:
        super().__init__(*arguments)
        self._period = period

    def describe(self) -> str:
        return f"weights are averaged every {self._period} steps"

    def _after_step(self) -> None:
        if self.steps % self._period == 0:
            self._average_weights()
