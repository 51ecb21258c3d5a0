"""Averages in `apply`, through which all of a Keras 3 optimizer's updates go."""

import functools
from collections.abc import Sequence
from typing import Any

from rondel._collectives.specs import Max
from rondel._functional.gradients import Averager
from rondel.keras import _internals
from rondel.keras._attachment import Attachment, attachment_of, inside_scaler
from rondel.keras._backend import COLLECTIVES, FRAMEWORK, keras


class Keras3(Attachment):
    """Keras's own accumulators hold the passes between two updates."""

    def __init__(self, optimizer: Any, averager: Averager, *, passes: int, averages: bool) -> None:
        super().__init__(optimizer, averager, passes=passes, averages=averages)
        if passes == 1 or optimizer.gradient_accumulation_steps == passes:
            return
        if optimizer.gradient_accumulation_steps or optimizer.built:
            raise ValueError(
                f"backward_passes_per_step={passes} needs an optimizer that has not been built, "
                f"or one with gradient_accumulation_steps={passes}"
            )
        if isinstance(optimizer, getattr(keras.optimizers, "MultiOptimizer", ())):
            raise ValueError(
                "a MultiOptimizer takes no backward_passes_per_step: give each of its optimizers "
                "gradient_accumulation_steps"
            )
        optimizer.gradient_accumulation_steps = passes

    def methods(self) -> dict[str, Any]:
        return {"apply": self.apply}

    def again(self, optimizer: Any) -> Attachment:
        return Keras3(optimizer, self.averager, passes=self.passes, averages=self.averages)

    def passes_made(self) -> Any:
        return _internals.passes_made(self.optimizer)

    def accumulators(self) -> list[tuple[Any, Any]]:
        return _internals.accumulators_of(self.optimizer) if self.passes > 1 else []

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        optimizer = self.optimizer
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
        variables = trainable_variables or _internals.built_for(optimizer)
        if len(grads) == len(variables) > 0:  # Otherwise Keras says what is wrong.
            if not self.is_inside_scaler():
                grads = self.prepare(grads, variables, defers=self.passes > 1)
            if self.passes > 1 and not self.averages:  # Keras divides by the passes.
                grads = [
                    g if g is None or _is_overwritten(v) else FRAMEWORK.densify(g) * self.passes
                    for g, v in zip(grads, variables, strict=True)
                ]
        type(optimizer).apply(optimizer, grads, trainable_variables)

    @FRAMEWORK.outside_compiler
    def prepare(self, grads: Sequence[Any], variables: Sequence[Any], *, defers: bool) -> list[Any]:
        """Return the gradients that the optimizer must get from this rank."""
        if not self.averager.has_peers:
            return list(grads)
        results, usual = list(grads), []
        for index, variable in enumerate(variables):
            if not _is_overwritten(variable) or results[index] is None:
                usual.append(index)
            else:  # A float8 layer's "gradient" is the largest value that it has seen.
                process_set = self.averager.process_set
                results[index] = COLLECTIVES.allreduce(
                    grads[index], op=Max, process_set=process_set
                )
        reduce = self._average_at_update if defers else self.average
        reduced = reduce([results[i] for i in usual], [variables[i] for i in usual])
        for index, gradient in zip(usual, reduced, strict=True):
            results[index] = gradient
        return results

    def _average_at_update(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """The last pass takes the accumulators' contents along, and leaves them empty."""
        ops, optimizer = keras.ops, self.optimizer
        _internals.build(optimizer, variables)
        grads = self.averager.complete(grads, variables)
        present = [index for index, gradient in enumerate(grads) if gradient is not None]
        own = [FRAMEWORK.densify(grads[index]) for index in present]
        trained = [variables[index] for index in present]
        accumulators = [_internals.accumulator_of(optimizer, variable) for variable in trained]
        held = list(map(FRAMEWORK.tensor, accumulators))
        # What the accumulators hold has been multiplied already, and the result will be.
        factor = 1 if self.averages else self.passes

        def update() -> tuple[list[Any], list[Any]]:
            totals = [g + earlier / factor for g, earlier in zip(own, held, strict=True)]
            return self.average(totals, trained), [ops.zeros_like(earlier) for earlier in held]

        is_update = ops.equal(ops.mod(self.passes_made() + 1, self.passes), 0)
        reduced, kept = ops.cond(is_update, update, lambda: (own, held))
        for index, gradient, accumulator, value in zip(
            present, reduced, accumulators, kept, strict=True
        ):
            grads[index] = gradient
            accumulator.assign(value)
        return grads


def _is_overwritten(variable: Any) -> bool:
    return getattr(variable, "overwrite_with_gradient", False)


def _averaged_for(scaler: Any, grads: Sequence[Any], variables: Any) -> Sequence[Any]:
    attachment = attachment_of(scaler)
    variables = list(variables or _internals.built_for(scaler))
    if not isinstance(attachment, Keras3) or len(grads) != len(variables):
        return grads
    return attachment.prepare(grads, variables, defers=False)


def wrap_loss_scalers() -> None:
    """`compile` may put a loss scaler around a distributed optimizer, so the class is changed."""
    (kind,) = _internals.loss_scalers()
    plain_apply, plain_stateless = kind.apply, kind.stateless_apply  # type: ignore[attr-defined]

    @functools.wraps(plain_apply)
    def apply(scaler: Any, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        grads = _averaged_for(scaler, grads, trainable_variables)
        with inside_scaler(scaler):
            plain_apply(scaler, grads, trainable_variables)

    @functools.wraps(plain_stateless)
    def stateless_apply(
        scaler: Any, optimizer_variables: Any, grads: Sequence[Any], trainable_variables: Any
    ) -> Any:
        variables = [*scaler.variables, *_internals.built_for(scaler)]
        values = [*optimizer_variables, *trainable_variables]
        with keras.StatelessScope(list(zip(variables, values, strict=False))):
            grads = _averaged_for(scaler, grads, None)
        with inside_scaler(scaler):
            return plain_stateless(scaler, optimizer_variables, grads, trainable_variables)

    kind.apply, kind.stateless_apply = apply, stateless_apply  # type: ignore[attr-defined]
