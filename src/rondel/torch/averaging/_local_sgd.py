"""Local SGD (Stich 2019): the ranks' weights are averaged after every `period` steps."""

from rondel.torch._strategy.config import Config
from rondel.torch.averaging._base import WeightAveraging


class LocalSgd(WeightAveraging):
    def __init__(self, config: Config, *, period: int) -> None:
        super().__init__(config)
        self._period = period
        self.summary = f"weights are averaged every {period} steps"

    def _after_update(self) -> None:
        if self.steps % self._period == 0:
            self._make_replicas_equal()
