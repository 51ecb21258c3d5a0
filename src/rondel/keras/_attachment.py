"""What Rondel attaches to a Keras optimizer.

The optimizer keeps its class, and gets methods of its own that come before the class's. So a saved
model names a plain optimizer, and opens without Rondel. Only the optimizer's name tells that it was
distributed.
"""

import abc
import contextlib
import functools
import threading
import uuid
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from rondel._collectives.specs import Average
from rondel._core import Kind
from rondel._errors import RondelError
from rondel._functional.gradients import Averager, Weight
from rondel.keras import _internals
from rondel.keras._backend import COLLECTIVES, FRAMEWORK

_ATTRIBUTE = "_rondel"
_SAVED_SUFFIX = "_was_distributed"


class _Scaling(threading.local):
    """A loss scaler skips a step whose gradients are not finite, so they are averaged before it."""

    is_on = False
    attachment: "Attachment | None" = None


scaling = _Scaling()


class Attachment(abc.ABC):
    """An optimizer updates once in `passes`, with their average or else their sum."""

    def __init__(self, optimizer: Any, averager: Averager, *, passes: int, averages: bool) -> None:
        self.optimizer, self.averager = optimizer, averager
        self.passes, self.averages = passes, averages
        self.scaler: Any = None
        self.models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The models that train with this optimizer in `fit`."""
        self.mark = uuid.uuid4().hex

    @abc.abstractmethod
    def methods(self) -> dict[str, Any]:
        """Return the attributes that the optimizer gets."""

    @abc.abstractmethod
    def accumulators(self) -> list[tuple[Any, Any]]:
        """Return each variable with the sum of this rank's passes, which is not yet reduced."""

    @abc.abstractmethod
    def again(self, optimizer: Any) -> "Attachment":
        """Return an attachment with these options for another optimizer."""

    @abc.abstractmethod
    def passes_made(self) -> Any:
        """Return a variable whose value, divided by `passes`, leaves the passes since an update."""

    def attach(self, outer: Any) -> None:
        """`outer` is the optimizer, or the loss scaler around it."""
        # Keras would track what `setattr` gives it.
        vars(self.optimizer).update(
            self.methods(), get_config=self._get_config, **{_ATTRIBUTE: self}
        )
        for one in (self.optimizer, outer):
            vars(one).update(
                register_local_var=self.averager.mark_local,
                from_config=functools.partial(self._from_config, type(one)),
                __deepcopy__=functools.partial(self._deepcopy, one),
            )

    def attach_like(self, twin: Any) -> Any:
        if self.averager.local:
            raise ValueError(
                "an optimizer with local variables cannot be copied: wrap a new one, and register "
                "the variables of its own model"
            )
        self.again(_internals.innermost(twin)).attach(twin)
        return twin

    def _get_config(self) -> dict[str, Any]:
        config = type(self.optimizer).get_config(self.optimizer)
        if isinstance(name := config.get("name"), str):
            config["name"] = name.removesuffix(_SAVED_SUFFIX) + _SAVED_SUFFIX
        return config

    def _from_config(self, kind: Any, *args: Any, **kwargs: Any) -> Any:
        return self.attach_like(kind.from_config(*args, **kwargs))

    def _deepcopy(self, optimizer: Any, memo: dict) -> Any:
        memo[id(self)] = self  # A copy of the optimizer's attributes must stop here.
        return self.attach_like(_internals.rebuilt(optimizer, memo))

    def is_between_updates(self) -> bool:
        return self.passes > 1 and bool(_internals.to_numpy(self.passes_made()) % self.passes)

    def build(self, variables: Sequence[Any]) -> None:  # noqa: B027
        """Create the variables that the attachment itself needs."""

    def state_variables(self) -> list[Any]:
        return _internals.variables_of(self.scaler or self.optimizer)

    def all_variables(self) -> list[Any]:
        untrained = [
            weight for model in list(self.models.values()) for weight in model.non_trainable_weights
        ]
        return [*self.state_variables(), *(w for w in untrained if not self.averager.is_local(w))]

    def average(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        rate = _internals.learning_rate_variable(self.optimizer)
        options = [] if rate is None else [Weight("the learning rate", "the learning rate", rate)]
        return self.averager.average(gradients, variables, options=options, owner=self)

    def share_accumulators(self) -> None:
        """Give all ranks the average of their accumulators, so that any rank's state is whole."""
        own = [one for variable, one in self.accumulators() if not self.averager.is_local(variable)]
        if own and self.averager.has_peers:
            call = COLLECTIVES.call(
                Kind.ALLREDUCE, "accumulators", self.averager.process_set, op=Average
            )
            for one, mean in zip(
                own, FRAMEWORK.apply(call, list(map(FRAMEWORK.tensor, own))), strict=True
            ):
                one.assign(mean)

    def is_inside_scaler(self) -> bool:
        if scaling.is_on and scaling.attachment is not self:
            raise RondelError(
                "a LossScaleOptimizer has an optimizer between itself and the distributed one, so "
                "the ranks could skip different steps. Pass that one to DistributedOptimizer."
            )
        return scaling.is_on


def attachment_of(optimizer: Any) -> Attachment | None:
    return getattr(_internals.innermost(optimizer), "__dict__", {}).get(_ATTRIBUTE)


def has_lost_attachment(optimizer: Any) -> bool:
    """Return whether this is a plain copy of a distributed optimizer, as a file or pickle gives."""
    name = _internals.name_of(_internals.innermost(optimizer))
    return name.endswith(_SAVED_SUFFIX) and attachment_of(optimizer) is None


@contextlib.contextmanager
def inside_scaler(scaler: Any) -> Iterator[None]:
    before = scaling.is_on, scaling.attachment
    scaling.is_on, scaling.attachment = True, attachment_of(scaler)
    if scaling.attachment is not None:
        scaling.attachment.scaler = scaler
    try:
        yield
    finally:
        scaling.is_on, scaling.attachment = before


def state_variables(optimizer: Any, trained: Sequence[Any]) -> list[Any]:
    """List the optimizer's variables and Rondel's own, after creating those for `trained`."""
    attachment = attachment_of(optimizer)
    if trained:
        _internals.build(optimizer, trained)
    if attachment is None:
        return _internals.variables_of(optimizer)
    attachment.scaler = None if optimizer is attachment.optimizer else optimizer
    attachment.build(trained)
    return attachment.state_variables()
