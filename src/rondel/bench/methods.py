"""The options for slow links, by the names that the benchmarks give them."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

import rondel.torch as hvd
from rondel._collectives import handles


def wrap(name: str, model: nn.Module, optimizer: Optimizer, period: int) -> Any:
    """Each with its default settings."""
    options: dict[str, Any] = {}
    if name == "overlap_forward":
        options["overlap_forward"] = True
    elif name in ("local_sgd", "diloco"):
        options["averaging"] = getattr(hvd.Averaging, name)(period)
    elif name in ("sma", "pairs"):
        options["averaging"] = getattr(hvd.Averaging, name)()
    else:
        options["compression"] = getattr(hvd.Compression, name)
    return hvd.distribute(model, optimizer, **options)


def drain() -> None:
    """Waits for the weights that `sma` and `pairs` still have on their way."""
    for handle in list(handles._calls):
        handles.complete(handle)
