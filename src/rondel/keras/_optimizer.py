"""Horovod's functions that make a Keras optimizer average its gradients."""

import importlib
from collections.abc import Iterable
from typing import Any, TypeVar

from rondel import _checks
from rondel._collectives.specs import Adasum, Average
from rondel._functional.gradients import Averager
from rondel._runtime.process_sets import ProcessSet, global_process_set
from rondel.keras import _internals
from rondel.keras._backend import COLLECTIVES, IS_KERAS_2, keras

Optimizer = TypeVar("Optimizer")

_version = importlib.import_module(f"rondel.keras._keras{2 if IS_KERAS_2 else 3}")
_version.wrap_loss_scalers()
_Attachment = _version.Keras2 if IS_KERAS_2 else _version.Keras3


def DistributedOptimizer(
    optimizer: Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = None,
    sparse_as_dense: bool = False,  # noqa: FBT001, FBT002
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,  # noqa: FBT001, FBT002
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,  # noqa: FBT001, FBT002
    *,
    bucket_bytes: int | None = None,
) -> Optimizer:
    """Make the optimizer average its gradients before it clips and applies them, and return it.

    A second call replaces the options. `name` and the two devices have no effect.

    compression                   `Compression.fp16` or `bf16` makes gradients travel in 16 bits
    sparse_as_dense               makes `IndexedSlices` dense, where the default gathers them
    gradient_predivide_factor     divides before the sum, and multiplies after it
    op                            `Average` or `Sum`
    backward_passes_per_step      updates, and communicates, only once in so many calls
    average_aggregated_gradients  averages those passes, where the default adds them
    groups                        a number of buckets, or lists of variables that share one
    process_set                   the ranks that train together; any other rank trains alone
    scale_local_gradients         divides by the ranks after `optimizer.register_local_var(v)`
    bucket_bytes                  by default an eighth of the model, from 1 MiB to 25 MiB
    """
    if not _internals.is_optimizer(optimizer):
        raise TypeError(
            f"expected an optimizer of Keras {keras.__version__}, but got {optimizer!r}. For those "
            "of the package tf_keras, set TF_USE_LEGACY_KERAS=1, and for Keras 3's leave it unset."
        )
    if op == Adasum:
        raise ValueError("a Keras optimizer takes op=Average or op=Sum, but not Adasum")
    averager = Averager(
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
    passes = _checks.count("backward_passes_per_step", backward_passes_per_step)
    averages = _checks.flag("average_aggregated_gradients", average_aggregated_gradients)
    inner = _internals.innermost(optimizer)
    _Attachment(inner, averager, passes=passes, averages=averages).attach(optimizer)
    return optimizer


def PartialDistributedOptimizer(
    optimizer: Optimizer, *args: Any, local_layers: Any = None, **options: Any
) -> Optimizer:
    """Return a `DistributedOptimizer` for which the weights of `local_layers` differ by rank."""
    distributed: Any = DistributedOptimizer(optimizer, *args, **options)
    for variable in local_variables_of(local_layers):
        distributed.register_local_var(variable)
    return distributed


def local_variables_of(layers: Any) -> list[Any]:
    listed = list(layers) if isinstance(layers, Iterable) else [] if layers is None else [layers]
    if not all(isinstance(layer, keras.layers.Layer) for layer in listed):
        raise ValueError(f"local_layers must be a layer or a list of layers, not {layers!r}")
    if unbuilt := [layer.name for layer in listed if not layer.built]:
        raise ValueError(f"the local layer {unbuilt[0]} has no weights yet: build the model first")
    return [variable for layer in listed for variable in layer.trainable_weights]


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = None,
    legacy_opts: bool = False,  # noqa: FBT001, FBT002
    **options: Any,
) -> Any:
    """Load a saved model, and make its optimizer, with its state, a `DistributedOptimizer`.

    A file does not hold Rondel's `options`, so pass them again. `legacy_opts` has no effect, since
    the file names its optimizer's class.
    """
    known = {kind.__name__: kind for kind in custom_optimizers or ()} | dict(custom_objects or {})
    model = keras.models.load_model(filepath, custom_objects=known)
    if (optimizer := getattr(model, "optimizer", None)) is None:
        return model
    steps = getattr(_internals.innermost(optimizer), "gradient_accumulation_steps", None)
    if steps and "backward_passes_per_step" not in options:
        raise ValueError(
            f"the saved optimizer updates once in {steps} passes, but the file does not say "
            f"whether it adds or averages them. Pass load_model backward_passes_per_step={steps}, "
            "and average_aggregated_gradients=True unless Rondel's default added them."
        )
    DistributedOptimizer(optimizer, compression=compression, **options)
    return model
