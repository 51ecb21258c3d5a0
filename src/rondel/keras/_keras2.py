"""Averages for the optimizers of Keras 2, which Horovod's programs were written for.

As in Horovod, the methods that compute gradients return their average. Gradients that come from
elsewhere are averaged in `apply_gradients`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from rondel._functional.gradients import Averager
from rondel.keras import _internals
from rondel.keras._attachment import Attachment, attachment_of, inside_scaler
from rondel.keras._backend import FRAMEWORK


class Keras2(Attachment):
    def __init__(self, optimizer: Any, averager: Averager, *, passes: int, averages: bool) -> None:
        super().__init__(optimizer, averager, passes=passes, averages=averages)
        self._computed: set[Any] = set()
        """The variables whose gradients have been averaged since the last `apply_gradients`."""
        self._sums: dict[Any, tuple[Any, tf.Variable]] = {}
        self._trained: set[Any] = set()
        with tf.init_scope():
            self.counter = tf.Variable(0, trainable=False) if passes > 1 else None
            """The passes since the last update. Horovod's programs read this."""

    def methods(self) -> dict[str, Any]:
        return {
            "compute_gradients": self.compute_gradients,
            "_compute_gradients": self._compute_gradients,
            "get_gradients": self.get_gradients,
            "apply_gradients": self.apply_gradients,
            "_agg_helper": self if self.passes > 1 else None,
        }

    def again(self, optimizer: Any) -> Attachment:
        return Keras2(optimizer, self.averager, passes=self.passes, averages=self.averages)

    def passes_made(self) -> Any:
        return self.counter

    def accumulators(self) -> list[tuple[Any, Any]]:
        return list(self._sums.values())

    def build(self, variables: Sequence[Any]) -> None:
        for variable in variables if self.passes > 1 else ():
            if variable.ref() not in self._sums:
                with tf.init_scope():
                    total = tf.Variable(tf.zeros(variable.shape, variable.dtype), trainable=False)
                self._sums[variable.ref()] = variable, total

    def state_variables(self) -> list[Any]:
        own = [] if self.counter is None else [self.counter]
        return [*super().state_variables(), *own, *(total for _, total in self._sums.values())]

    def compute_gradients(self, loss: Any, var_list: Any, tape: Any = None) -> list:
        return self._compute_gradients(loss, var_list, tape=tape)

    def _compute_gradients(
        self, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None
    ) -> list:
        kind = type(self.optimizer)
        if hasattr(kind, "_compute_gradients"):
            pairs = kind._compute_gradients(self.optimizer, loss, var_list, grad_loss, tape)
        else:
            pairs = kind.compute_gradients(self.optimizer, loss, var_list, tape)
        self._computed.update(variable.ref() for _, variable in pairs)
        return self._reduced(pairs)

    def get_gradients(self, loss: Any, params: Any) -> list:
        gradients = type(self.optimizer).get_gradients(self.optimizer, loss, params)
        self._computed.update(variable.ref() for variable in tf.nest.flatten(params))
        return [g for g, _ in self._reduced(zip(gradients, tf.nest.flatten(params), strict=True))]

    def apply_gradients(self, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        def plain(pairs: Any) -> Any:
            return type(self.optimizer).apply_gradients(self.optimizer, pairs, *args, **kwargs)

        return (
            plain(grads_and_vars) if self.is_inside_scaler() else self.step(plain, grads_and_vars)
        )

    def step(self, apply: Callable[[list], Any], grads_and_vars: Any) -> Any:
        computed, self._computed, pairs = self._computed, set(), list(grads_and_vars)
        rest = [index for index, (_, v) in enumerate(pairs) if v.ref() not in computed]
        if computed and rest and self.counter is not None:
            raise ValueError(
                "with backward_passes_per_step, either all gradients of a step must come from "
                "compute_gradients, or none"
            )
        for index, pair in zip(rest, self._reduced(pairs[i] for i in rest), strict=True):
            pairs[index] = pair
        if self.counter is None:
            return apply(pairs)
        iterations = self.optimizer.iterations

        def update() -> None:
            apply(pairs)

        def count() -> None:
            iterations.assign_add(1)

        tf.cond(tf.equal(self.counter, 0), update, count)
        return iterations

    def _reduced(self, grads_and_vars: Any) -> list:
        pairs = list(grads_and_vars)
        variables = [variable for _, variable in pairs]
        gradients = [gradient for gradient, _ in pairs]
        reduce = self.average if self.counter is None else self._average_at_update
        return list(zip(reduce(gradients, variables), variables, strict=True)) if pairs else []

    def _average_at_update(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Return zeros until the last pass, so that every rank's loss scaler sees the same."""
        self.build(variables)
        counter: Any = self.counter
        for gradient, variable in zip(
            self.averager.complete(gradients, variables), variables, strict=True
        ):
            if gradient is not None:
                self._trained.add(variable.ref())
                self._sums[variable.ref()][1].assign_add(FRAMEWORK.densify(gradient))
        trained = [variable for variable in variables if variable.ref() in self._trained]
        sums = [self._sums[variable.ref()][1] for variable in trained]

        def update() -> list[Any]:
            totals = [total / (self.passes if self.averages else 1) for total in sums]
            for total in sums:
                total.assign(tf.zeros_like(total))
            return self.average(totals, trained)

        is_update = tf.equal(counter.assign((counter + 1) % self.passes), 0)
        chosen = tf.cond(is_update, update, lambda: list(map(tf.zeros_like, sums)))
        results = iter(tf.nest.flatten(chosen))  # A list of one comes back as its tensor.
        return [
            next(results) if variable.ref() in self._trained else None for variable in variables
        ]


def wrap_loss_scalers() -> None:
    """`compile` may put a loss scaler around a distributed optimizer, so the classes change."""
    for kind in _internals.loss_scalers():
        kind.apply_gradients = _averaging_first(kind.apply_gradients)  # type: ignore[attr-defined]


def _averaging_first(plain: Callable) -> Callable:
    @functools.wraps(plain)
    def apply_gradients(scaler: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        def apply(pairs: Any) -> Any:
            with inside_scaler(scaler):
                return plain(scaler, pairs, *args, **kwargs)

        if isinstance(attachment := attachment_of(scaler), Keras2):
            return attachment.step(apply, grads_and_vars)
        return apply(grads_and_vars)

    return apply_gradients
