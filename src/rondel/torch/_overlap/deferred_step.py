"""Lets the next forward pass start while gradients are in flight.

`step()` only notes the optimizer's options. Each bucket's parameters are updated, by a twin of the
optimizer that has those options, when they are next used.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rondel.torch import _internals
from rondel.torch._overlap import parameter_guard
from rondel.torch._overlap.priority import PiecewiseFlight, PriorityRound
from rondel.torch._reducer.allreduce import News
from rondel.torch._reducer.grad_sync import Round, add
from rondel.torch._reducer.hooks import remove_all
from rondel.torch._reducer.reducer import Reducer
from rondel.torch._strategy import closures

PIECE_BYTES = 2 << 20
REFUSAL = (
    "with overlap_forward=True, gradients are still in flight after backward(), and some layers "
    "are updated before the others' arrive. So {what} cannot work. Leave the option out, or call "
    "optimizer.synchronize() first, which gives up the overlap for that step."
)


class Update:
    """One step that has been put off. It is the guard of the parameters that it has not reached."""

    def __init__(self, optimizer: Any, flying: PriorityRound) -> None:
        flights = flying.flights
        self._unused = {id(p) for p in flying.layout.parameters if not flying.is_used(p)}
        self._plain = optimizer._plain_class
        self._groups = [
            {k: v.clone() if torch.is_tensor(v) else v for k, v in group.items() if k != "params"}
            for group in optimizer.param_groups
        ]
        numbered = enumerate(optimizer.param_groups)
        self._group_of = {id(p): number for number, group in numbered for p in group["params"]}
        self._twin = _internals.plain_twin(optimizer, self._plain, [], optimizer.state)
        self._left = dict.fromkeys(flights)
        self._flight_of = {id(p): flight for flight in flights for p in flight.bucket.parameters}
        self._cleared: dict[int, bool] = {}
        """Whether the program has since set a gradient to `None`, and not to zeros."""
        for flight in flights:
            for parameter in flight.bucket.parameters:
                parameter_guard.guard(parameter, self)

    def before_use(self, parameter: Tensor) -> None:
        needed = self._flight_of[id(parameter)]
        while not needed.has_arrived and self.apply_one_that_has_arrived():
            pass
        if needed in self._left:
            self._apply(needed)

    before_gradient_is_used = before_use

    def before_gradient_is_set(self, parameter: Tensor, clears: bool) -> None:
        if clears:
            self._cleared[id(parameter)] = True
        else:
            self.before_use(parameter)

    def has_gradient(self, parameter: Tensor) -> bool:
        return id(parameter) not in self._unused and not self._cleared.get(id(parameter))

    def clear(self, parameters: Sequence[Tensor], to_none: bool) -> list[Tensor]:
        """Returns those that it does not guard."""
        guarded = {id(p) for p in parameters if self._flight_of.get(id(p)) in self._left}
        self._cleared |= {key: to_none or self._cleared.get(key, False) for key in guarded}
        return [parameter for parameter in parameters if id(parameter) not in guarded]

    def apply_one_that_has_arrived(self) -> bool:
        for flight in reversed(self._left):
            if flight.has_arrived:
                self._apply(flight)
                return True
        return False

    def finish(self) -> None:
        while self._left:
            self._apply(next(reversed(self._left)))

    def _apply(self, flight: PiecewiseFlight) -> None:
        parameters = flight.bucket.parameters
        device = flight.bucket.slots[0].device.type
        with (
            _internals.unobserved(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(device, enabled=False),
        ):
            flight.wait()
            gradients = flight.results()
            del self._left[flight]
            groups: dict[int, list[Tensor]] = {}
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter_guard.release(parameter)
                del self._flight_of[id(parameter)]
                parameter.grad = gradient
                if id(parameter) in self._group_of:
                    groups.setdefault(self._group_of[id(parameter)], []).append(parameter)
            self._twin.param_groups = [self._groups[n] | {"params": groups[n]} for n in groups]
            _internals.step_without_hooks(self._twin)
            for parameter in parameters:
                if (to_none := self._cleared.get(id(parameter))) is not None:
                    clear(parameter, to_none)


def clear(parameter: Tensor, to_none: bool) -> None:
    if to_none or parameter.grad is None:
        parameter.grad = None
    else:
        parameter.grad = parameter.grad.detach().zero_()


class Scheduler(Reducer):
    """From the end of a pass to the step, it is the guard of its parameters."""

    refuses_join = "has overlap_forward=True"

    def __init__(self, *arguments: Any) -> None:
        self._update: Update | None = None
        self._is_guarding = self._is_put_off = self._has_warned = False
        self._credit = 1 << 30
        self._layers: list[Any] = []
        super().__init__(*arguments)
        self._waits_in_step = False

    def cover(self, model: nn.Module) -> None:
        """A native extension may read a layer's weights without asking Python."""
        super().cover(model)
        for module in model.modules():
            is_known = type(module).__module__.startswith("torch.nn.")
            if not is_known and next(module.parameters(recurse=False), None) is not None:
                self._layers.append(module.register_forward_pre_hook(_before_forward))

    def count_pass(self) -> None:
        self.finish_updates()
        if self._is_guarding:  # a further pass of the step, which has left some gradients already
            self._release()
            parameters = self.layout.parameters
            newer = [parameter.grad for parameter in parameters]
            for parameter in parameters:
                parameter.grad = None
            self._finish_round()
            for parameter, gradient in zip(parameters, newer, strict=True):
                parameter.grad = add(parameter.grad, gradient)
        super().count_pass()

    def end_pass(self) -> None:
        if not isinstance(self._round, PriorityRound) or self._round.has_late:
            self._warn_of_late(self._round is not None)
            return super().end_pass()
        self._pass, self._is_guarding = None, True
        self._round.take_gradients()
        for parameter in self._round.layout.parameters:
            parameter_guard.guard(parameter, self)

    def synchronize(self, news: News = News.EARLY) -> None:
        self.finish_updates()
        self._release()
        super().synchronize(news)

    def before_step(self) -> None:
        flying = self._round
        if not self._is_guarding or not isinstance(flying, PriorityRound):
            return super().before_step()
        self._release()
        news, self._credit = flying.news(), flying.credit
        self._warn_of_late(News.LATE_GRADIENT in news)
        # The first step lays the buckets out again, and has no order to go by yet.
        if news != News.EARLY or self.layout.seen is None or self._hooks.shares():
            return super().before_step()
        self._round = None
        self._rounds += 1
        self.early_buckets = flying.early_buckets
        self._drift.note_marks(flying.marks)
        self.check_for_drift(self._model)
        self._results = []
        self._update = Update(self._optimizer(), flying)
        self._is_put_off = True

    def begin_step(
        self, optimizer: Any, closure: Callable | None, args: tuple, kwargs: dict[str, Any]
    ) -> closures.Arguments:
        """If the step is put off, `step` gets a twin with nothing to do as its `self`."""
        if closure is None:
            self.before_step()
        else:
            with torch.enable_grad():
                loss = closures.Reducing(closure, self)()
            args, kwargs = closures.with_closure(args, kwargs, lambda: loss)
        if not self._is_put_off:
            return args, kwargs
        twin = _internals.plain_twin(optimizer, optimizer._plain_class, [], {})
        return (twin, *args[1:]), kwargs

    def after_step(self) -> None:
        self._is_put_off = False
        super().after_step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        to_none = set_to_none
        if self._is_guarding:
            self.synchronize()
        self.before_zero_grad()
        parameters = self.parameters()
        for parameter in self._update.clear(parameters, to_none) if self._update else parameters:
            clear(parameter, to_none)

    def finish_updates(self) -> None:
        if self._update is not None:
            self._update.finish()
            self._update = None

    def close(self) -> None:
        self.finish_updates()
        if self._is_guarding:
            self.synchronize()
        remove_all(self._layers)
        super().close()

    def before_use(self, parameter: Tensor) -> None:
        """The weights are up to date until the step."""

    def before_gradient_is_used(self, parameter: Tensor) -> None:
        what = "reading or changing them before step(), as clipping by the global norm does,"
        raise RuntimeError(REFUSAL.format(what=what))

    def before_gradient_is_set(self, parameter: Tensor, clears: bool) -> None:
        self.synchronize()

    def has_gradient(self, parameter: Tensor) -> bool:
        assert isinstance(self._round, PriorityRound)
        return self._round.is_used(parameter)

    def _obstacle_to_capture(self) -> str:
        return "overlap_forward=True decides on the host when each update is made. Leave it out."

    def _new_round(self, on_copies: bool) -> Round:
        arguments = self.process_set, self.title, self.layout, self.steps, False, None
        return PriorityRound(*arguments, piece_bytes=self._bucket_bytes or 1, credit=self._credit)

    def _finish_round(self, own: News = News.EARLY) -> News:
        done = self._round
        assert isinstance(done, PriorityRound)
        try:
            return super()._finish_round(own)
        finally:
            self._credit = done.credit

    def _release(self) -> None:
        for parameter in self.layout.parameters if self._is_guarding else ():
            parameter_guard.release(parameter)
        self._is_guarding = False

    def _warn_of_late(self, is_late: bool) -> None:
        if is_late and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Rondel: a gradient of {self.title} is sparse, or comes twice in a pass. A step "
                "with such a one waits for all gradients, despite overlap_forward=True.",
                RuntimeWarning,
                stacklevel=1,
            )


@_internals.never_compiled
def _before_forward(module: nn.Module, _: object) -> None:
    for parameter in module.parameters(recurse=False):
        parameter_guard.use(parameter)
