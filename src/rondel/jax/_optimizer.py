"""An optax transformation that averages the gradients before another one sees them."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import optax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from rondel import _core
from rondel._core import Kind
from rondel._errors import MismatchError
from rondel._frameworks import jax_internals
from rondel._frameworks.jax import COLLECTIVES, FRAMEWORK
from rondel._functional.gradients import Averager, Weight
from rondel._functional.replica import Replica, difference
from rondel._runtime.process_sets import ProcessSet, global_process_set

_core.skip_frames_in(f"{Path(optax.__file__).parent}/")

_SAMPLED = 16
"""Without the parameters, the ranks compare so many elements of each update."""
_REMEDY = (
    "Start from broadcast_parameters() of the parameters and of the optimizer's state. If you did, "
    "look for a learning rate or a weight that only some ranks change."
)


def DistributedOptimizer(
    transformation: Any,
    *,
    compression: Any = None,
    bucket_bytes: int | None = None,
    process_set: ProcessSet = global_process_set,
) -> optax.GradientTransformationExtraArgs:
    """Return a transformation that gives `transformation` the average of all ranks' gradients.

    The state is that of `transformation`, so its checkpoints open without Rondel. The extra
    arguments `value`, `grad`, `value_fn`, `obj_fn` and `grad_fn` are averaged too.

    compression   `Compression.fp16` or `bf16` makes the gradients travel in 16 bits
    bucket_bytes  by default an eighth of the model, from 1 MiB to 25 MiB
    process_set   the ranks that train together; any other rank trains alone
    """
    if not all(callable(getattr(transformation, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"expected an optax transformation, such as optax.adam(1e-3), not {transformation!r}"
        )
    averager = Averager(
        COLLECTIVES, compression=compression, bucket_bytes=bucket_bytes, process_set=process_set
    )
    if isinstance(transformation, optax.GradientTransformation):
        transformation = optax.with_extra_args_support(transformation)

    start = _Start(process_set)
    # An optimizer that a traced function makes is another object after each trace.
    anchor = None if jax_internals.is_tracing() else averager

    def init(params: Any) -> Any:
        start.note(params)
        return transformation.init(params)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if not averager.has_peers:
            return transformation.update(updates, state, params, **extra)
        if params is None:
            start.compare()
            replica = averager.replica(_samples(updates), anchor)
        else:
            replica = averager.replica(weights := _weights(params, "params"), anchor)
            averager.compare(replica, weights, _REMEDY)
        mean = functools.partial(_mean, averager, replica)
        own, updates = updates, mean(updates)
        for key in sorted(extra):
            is_same = key == "grad" and extra[key] is own
            extra[key] = updates if is_same else _shared(key, extra[key], mean, process_set)
        updates, state = transformation.update(updates, state, params, **extra)
        if params is None:
            averager.compare(replica, _samples(updates), _REMEDY)
        return updates, state

    return optax.GradientTransformationExtraArgs(init, update)


class _Start:
    """An update that is given no parameters cannot compare them, so it compares those of `init`."""

    def __init__(self, process_set: ProcessSet) -> None:
        self._process_set = process_set
        self._paths: list[str] = []
        self._sums: list[int] = []
        self._broadcasts = 0

    def note(self, params: Any) -> None:
        leaves = jax.tree.leaves(params)
        is_concrete = not (jax_internals.is_tracing() or any(map(jax_internals.is_tracer, leaves)))
        if is_concrete and all(isinstance(leaf, jax.Array) for leaf in leaves):
            weights, self._sums = _weights(params, "params"), []
            self._paths, self._broadcasts = [w.path for w in weights], FRAMEWORK.broadcasts
            FRAMEWORK.checksums([w.value for w in weights], lambda: True, self._sums.extend)

    def compare(self) -> None:
        if self._sums and self._broadcasts == FRAMEWORK.broadcasts:
            FRAMEWORK.checksums([], lambda: bool(self._sums), self._require_equal)

    def _require_equal(self, _: object) -> None:
        call = COLLECTIVES.call(Kind.ALLREDUCE, "checksums of the first weights", self._process_set)
        if found := difference(call, self._paths, self._sums):
            raise MismatchError(
                f"{found}, as init() got it. Start from broadcast_parameters(). If the ranks have "
                "loaded equal weights since, pass params to update(), which then compares those."
            )
        self._sums = []


def _has_values(leaf: Any) -> bool:
    """A tree may hold other things than arrays, and an integer's gradient has no values."""
    is_array = isinstance(leaf, float) or hasattr(leaf, "dtype")
    return is_array and getattr(leaf, "dtype", None) != jax.dtypes.float0


def _weights(tree: Any, root: str) -> list[Weight]:
    paths = [(root + jax.tree_util.keystr(p), leaf) for p, leaf in jax.tree.leaves_with_path(tree)]
    return [Weight(path, path, FRAMEWORK.tensor(leaf)) for path, leaf in paths if _has_values(leaf)]


def _samples(updates: Any) -> list[Weight]:
    """A callback that read all of an update would keep XLA from fusing it with its use."""
    return [w._replace(value=w.value.ravel()[:_SAMPLED]) for w in _weights(updates, "updates")]


def _mean(averager: Averager, replica: Replica, tree: Any) -> Any:
    weights = _weights(tree, "grads")
    means = iter(averager.reduce([weight.value for weight in weights], weights, replica))
    return jax.tree.map(lambda leaf: next(means) if _has_values(leaf) else leaf, tree)


def _shared(key: str, given: Any, mean: Callable[[Any], Any], process_set: ProcessSet) -> Any:
    """Turn an extra argument that optax defines into what one process would have passed."""
    if given is None:
        return None
    if key == "value":
        return COLLECTIVES.allreduce(given, process_set=process_set)
    if key == "grad":
        return mean(given)
    if key == "grad_fn":
        return functools.wraps(given)(lambda *args, **kwargs: mean(given(*args, **kwargs)))
    if key not in ("value_fn", "obj_fn"):
        return given

    @functools.wraps(given)  # optax reads the signature, to pass on further arguments.
    def mean_value(params: Any, *args: Any, **kwargs: Any) -> Any:
        leaves, definition = jax.tree.flatten(params)
        params = definition.unflatten(_replicated.bind(*leaves, process_set=process_set))
        return COLLECTIVES.allreduce(given(params, *args, **kwargs), process_set=process_set)

    return mean_value


# This primitive marks arrays that all ranks hold. It is the identity, but its transpose averages.
# So a line search that differentiates the mean loss gets that loss's whole gradient.
_replicated = Primitive("rondel_replicated")
_replicated.multiple_results = True
_replicated.def_impl(lambda *arrays, process_set: list(arrays))
_replicated.def_abstract_eval(lambda *arrays, process_set: list(arrays))
mlir.register_lowering(_replicated, lambda _, *arrays, process_set: list(arrays))
ad.deflinear2(
    _replicated,
    lambda cotangents, *_, process_set: COLLECTIVES.allreduce(
        list(map(ad.instantiate_zeros, cotangents)), process_set=process_set
    ),
)
batching.primitive_batchers[_replicated] = lambda arrays, axes, process_set: (
    _replicated.bind(*arrays, process_set=process_set),
    axes,
)
