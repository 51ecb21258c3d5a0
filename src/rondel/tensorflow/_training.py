"""Horovod's two ways to average TensorFlow's gradients: around a tape, or in an optimizer."""

from typing import Any

import tensorflow as tf

from rondel import keras
from rondel._collectives.specs import Average
from rondel._errors import RondelError
from rondel._frameworks.tensorflow import COLLECTIVES, NO_SESSIONS
from rondel._functional.gradients import Averager, note_averaged
from rondel._runtime.process_sets import ProcessSet, global_process_set
from rondel.keras._optimizer import local_variables_of


class DistributedGradientTape:
    """Wraps a `tf.GradientTape`, so that `gradient` returns the average over the ranks.

    The options are those of `DistributedOptimizer`, and `op` may be `Adasum` too.
    """

    def __init__(
        self,
        gradtape: tf.GradientTape,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Any = None,
        sparse_as_dense: bool = False,
        op: int = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: Any = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
        *,
        bucket_bytes: int | None = None,
    ) -> None:
        if isinstance(gradtape, DistributedGradientTape):
            gradtape = gradtape._tape
        if not isinstance(gradtape, tf.GradientTape):
            raise TypeError(f"expected a tf.GradientTape, but got {gradtape!r}")
        self._tape: tf.GradientTape = gradtape
        self._averager = Averager(
            COLLECTIVES,
            compression=compression,
            op=op,
            predivide_factor=gradient_predivide_factor,
            sparse_as_dense=sparse_as_dense,
            groups=groups,
            num_groups=num_groups,
            bucket_bytes=bucket_bytes,
            process_set=process_set,
            scales_local_gradients=scale_local_gradients,
        )

    def __enter__(self) -> "DistributedGradientTape":
        self._tape.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._tape.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tape, name)

    def register_local_source(self, source: Any) -> None:
        """Leave out a variable that differs between the ranks on purpose."""
        self._averager.mark_local(source)

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        *,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        """Return the gradients, averaged over the ranks. `use_generic_names` has no effect."""
        flat = tf.nest.flatten(sources)
        own = self._tape.gradient(target, flat, output_gradients, unconnected_gradients)
        means = self._averager.average(own, flat)
        note_averaged(means, self._averager.process_set)
        return tf.nest.pack_sequence_as(sources, means)

    def get_local_and_global_gradients(
        self, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> tuple[list, list]:
        """Return pairs of a variable and its gradient: first the local ones, then the others."""
        flat, is_local = tf.nest.flatten(sources), self._averager.is_local
        pairs = list(zip(flat, self.gradient(target, flat, *args, **kwargs), strict=True))
        return [p for p in pairs if is_local(p[0])], [p for p in pairs if not is_local(p[0])]


def PartialDistributedGradientTape(
    gradtape: tf.GradientTape, *args: Any, local_layers: Any = None, **options: Any
) -> DistributedGradientTape:
    """Return a `DistributedGradientTape` for which the weights of `local_layers` differ by rank."""
    tape = DistributedGradientTape(gradtape, *args, **options)
    for variable in local_variables_of(local_layers):
        tape.register_local_source(variable)
    return tape


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = None,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    *,
    bucket_bytes: int | None = None,
) -> Any:
    """Call `rondel.keras.DistributedOptimizer`, whose arguments come in another order."""
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        raise RondelError(f"{type(optimizer).__name__} needs one of Keras's instead. {NO_SESSIONS}")
    return keras.DistributedOptimizer(
        optimizer,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        backward_passes_per_step=backward_passes_per_step,
        average_aggregated_gradients=average_aggregated_gradients,
        num_groups=num_groups,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
        bucket_bytes=bucket_bytes,
    )
