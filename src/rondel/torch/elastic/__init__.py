"""Training that survives the loss of a rank, and grows or shrinks.

@hvd.elastic.run
def train(state):
    for state.step in range(state.step, steps):
        ...
        state.commit()
"""

from collections.abc import Callable
from typing import TypeVar

from rondel._elastic.run import run_fn
from rondel._elastic.state import ObjectState, State
from rondel.torch.elastic.sampler import ElasticSampler
from rondel.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]

_Result = TypeVar("_Result")


def run(func: Callable[..., _Result]) -> Callable[..., _Result]:
    """Decorate a function whose first argument is a `State`.

    A call restores the last commit if there is one, runs the reset callbacks if the job has been
    launched before, gives every rank the state of rank 0, and then calls the function.
    """
    return run_fn(func)
