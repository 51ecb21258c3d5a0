"""Batch normalization over the whole batch of all ranks."""

from typing import Any

from rondel._collectives.specs import Sum
from rondel.keras import _internals
from rondel.keras._backend import COLLECTIVES, FRAMEWORK, IS_KERAS_2, keras

_ops = keras.backend if IS_KERAS_2 else keras.ops


class SyncBatchNormalization(keras.layers.BatchNormalization):
    """Takes its statistics over all ranks, whose batches may be unequal.

    A saved model has a plain `BatchNormalization` in its place, which is synchronized again if
    Rondel has been imported. In a job, Keras's own `synchronized=True` has the same effect.
    """

    def __new__(cls, *args: Any, **options: Any) -> Any:
        if IS_KERAS_2 and cls is SyncBatchNormalization:
            return keras.layers.BatchNormalization(**_checked(*args, **options))
        return super().__new__(cls, *args, **options)

    def __init__(self, fused: bool = False, **options: Any) -> None:  # noqa: FBT001, FBT002
        super().__init__(**_checked(fused, **options))


def _checked(fused: object = False, **options: Any) -> dict[str, Any]:  # noqa: FBT002
    if fused is not False:
        raise ValueError(
            f"SyncBatchNormalization's only positional argument is fused=False, not {fused!r}. "
            "Pass the others, such as axis, by name."
        )
    # Keras 3 opens a layer with `synchronized=True` only on TensorFlow.
    return options | {"synchronized": IS_KERAS_2}


@FRAMEWORK.outside_compiler
def _moments(inputs: Any, axes: tuple[int, ...], mask: Any) -> tuple[Any, Any]:
    """The variance has a second call, since a mean of squares would lose its digits."""
    dtype = FRAMEWORK.form(inputs).dtype
    inputs = inputs if dtype == "float64" else FRAMEWORK.cast(inputs, "float32")
    weights = _ops.ones_like(inputs)
    if mask is not None:
        weights *= _ops.expand_dims(FRAMEWORK.cast(mask, FRAMEWORK.form(inputs).dtype), -1)
        inputs = (_ops.switch if IS_KERAS_2 else _ops.where)(weights > 0, inputs, weights)

    def total(*values: Any) -> Any:
        own = _ops.stack([_ops.sum(value, axes, keepdims=True) for value in values])
        return COLLECTIVES.allreduce(own, op=Sum, name="statistics of a batch normalization")

    first = total(inputs, weights)
    count = _ops.maximum(first[1], 1)
    mean = first[0] / count
    variance = total(_ops.square(inputs - mean) * weights)[0] / count
    return FRAMEWORK.cast(mean, dtype), FRAMEWORK.cast(variance, dtype)


_internals.replace_moments(SyncBatchNormalization, _moments)
if IS_KERAS_2:
    _internals.save_synchronized()
else:
    _internals.save_as_base_class(SyncBatchNormalization, "synchronized_over_ranks")
