"""The conventions for the derivatives of the collectives, in every framework.

Each rank back-propagates a loss of its own, and the optimizer averages the gradients. So that this
gives the gradient of the mean loss, a collective's backward pass is the exact adjoint of its
forward pass: whatever went to several ranks gets the sum of their gradients. Horovod averages in
those places, and differentiates every reduction as if it were linear.
"""

from rondel._collectives.specs import Adasum, Average, Sum
from rondel._runtime import world
from rondel._runtime.process_sets import ProcessSet, ranks_of


def fan_in() -> int:
    """Return the reduction for the gradients of a value that went to all ranks."""
    return Average if world.follows_horovod() else Sum


def scatter_factor(op: int, prescale: float, postscale: float, process_set: ProcessSet) -> float:
    """Return the factor by which a reducescatter scales its gradient."""
    ranks = len(ranks_of(process_set))
    factor = prescale * postscale / (1 if op == Sum else ranks)
    return factor * ranks if world.follows_horovod() else factor


def is_linear(op: int) -> bool:
    return op in (Average, Sum) or world.follows_horovod()


def refuse_adasum(op: int) -> None:
    if op == Adasum:
        raise RuntimeError(
            "an allreduce with op=Adasum has no derivative. Pass it a detached tensor, or set "
            "RONDEL_CONVENTIONS=horovod for Horovod's gradient, which is another Adasum."
        )
