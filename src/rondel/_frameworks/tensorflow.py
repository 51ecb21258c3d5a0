"""Collectives as operations of TensorFlow, with their gradients.

In a `tf.function` a collective is a `py_function`, and `_in_order` keeps the program's order among
those. Gradients are the exception: a tape may order its work differently on each rank, and the
backward graph of a function has no order at all. So each call returns a tag as it runs, and its
gradient's calls are named after that tag.
"""

import collections
import contextlib
import functools
import itertools
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from rondel import _core
from rondel._arrays import views
from rondel._arrays.adapter import Array
from rondel._arrays.views import View
from rondel._collectives import adjoints
from rondel._collectives.specs import Average, Sum
from rondel._core import Kind
from rondel._errors import MismatchError, RondelError
from rondel._frameworks import tensorflow_internals as internals
from rondel._functional import replica
from rondel._functional.call import Call
from rondel._functional.collectives import Collectives, slope
from rondel._functional.framework import Flat, Form, Framework
from rondel._runtime import compiled, world
from rondel._runtime.process_sets import ProcessSet, group_rank, ranks_of

_PACKAGES = Path(tf.__file__).parents[1]
_LIBRARIES = [f"{_PACKAGES / name}/" for name in ("tensorflow", "keras", "tf_keras")]
_LIBRARIES.append(contextlib.__file__)
_NOT_THE_USERS = (*_LIBRARIES, f"{Path(__file__).parents[1]}/")
for _folder in _LIBRARIES:
    _core.skip_frames_in(_folder)
internals.keep_autograph_out()

NO_SESSIONS = (
    "TensorFlow 1's sessions and graphs are not supported. Leave eager execution on, and use "
    "tf.function, DistributedGradientTape and broadcast_variables."
)


class FailedPreconditionError(MismatchError, tf.errors.FailedPreconditionError):
    """Horovod's programs catch TensorFlow's class, and Rondel's catch `MismatchError`."""

    def __init__(self, message: str) -> None:
        tf.errors.FailedPreconditionError.__init__(self, None, None, message)

    def __reduce__(self) -> tuple:
        return type(self), (self.message,)


class InvalidArgumentError(ValueError, tf.errors.InvalidArgumentError):
    def __init__(self, message: str) -> None:
        tf.errors.InvalidArgumentError.__init__(self, None, None, message)

    def __reduce__(self) -> tuple:
        return type(self), (self.message,)


@contextlib.contextmanager
def as_tensorflows_errors() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError:
        raise
    except (MismatchError, ValueError) as error:
        kind = FailedPreconditionError if isinstance(error, MismatchError) else InvalidArgumentError
        raise kind(str(error)).with_traceback(error.__traceback__) from None


class TensorFlow(Framework):
    def flatten(self, structure: Any) -> Flat:
        leaves = tf.nest.flatten(structure)
        paths = ("tensor",) if len(leaves) == 1 else (f"tensor {i}" for i in range(len(leaves)))
        arrays = [leaf if self.is_sparse(leaf) else self.tensor(leaf) for leaf in leaves]
        return Flat(tuple(paths), arrays, functools.partial(tf.nest.pack_sequence_as, structure))

    def tensor(self, value: Any) -> Array:
        variable = self.variable(value)
        return tf.convert_to_tensor(value if variable is None else variable)

    def variable(self, value: Any) -> Any:
        if isinstance(value, tf.Variable):
            return value
        return value.value if hasattr(value, "assign") else None  # Keras 3 wraps its variables.

    def form(self, array: Any) -> Form:
        dtype, shape = tf.as_dtype(array.dtype), tf.TensorShape(array.shape)
        return Form(dtype.name, dtype.size, (None,) if shape.rank is None else tuple(shape))

    def cast(self, array: Array, dtype: str) -> Array:
        return tf.cast(array, dtype)

    def site(self) -> str | None:
        if tf.executing_eagerly():
            return _core.call_site()
        # An operation's traceback shows the user's source, where Python's shows AutoGraph's.
        frames = [f for f in tf.no_op().traceback if not f.filename.startswith(_NOT_THE_USERS)]
        return f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else None

    def apply(self, call: Call, arrays: Sequence[Array]) -> list[Array]:
        return self.apply_with_rows(call, arrays)[: len(arrays)]

    def apply_with_rows(
        self, call: Call, arrays: Sequence[Array], splits: Any = None
    ) -> list[Array]:
        """An allgather's or an alltoall's result is followed by the rows from each rank."""
        _require_callbacks()
        for array in arrays:
            if not (array.dtype.is_numeric or array.dtype.is_bool):
                raise TypeError(
                    f"a tensor of {array.dtype.name} cannot be sent. Use broadcast_object."
                )
        extra = [] if splits is None else [tf.convert_to_tensor(splits, dtype_hint=tf.int32)]

        @tf.custom_gradient
        def collective(*inputs: Array) -> tuple[list[Array], Callable]:
            *results, tag = _run(call, inputs, extra)
            return results, lambda *incoming: _gradients(call, tag, inputs, results, incoming)

        return list(collective(*arrays))

    def checksums(
        self, values: Sequence[Any], when: Callable[[], bool], use: Callable[[list[int]], None]
    ) -> None:
        _require_callbacks()
        site = self.site()

        def compare(*tensors: Array) -> bool:
            with compiled.callback(site):
                use([views.checksum(_view(tensor)) for tensor in tensors])
            return True

        def read_and_compare() -> None:
            tensors = [tf.stop_gradient(self.tensor(value)) for value in values]
            _in_order(lambda: [tf.py_function(compare, tensors, tf.bool)])

        if not tf.executing_eagerly():
            (is_due,) = _in_order(lambda: [tf.numpy_function(when, [], tf.bool)])
            tf.cond(tf.reshape(is_due, []), read_and_compare, lambda: None)
        elif when():
            with as_tensorflows_errors():
                compare(*map(self.tensor, values))

    def is_exporting(self) -> bool:
        return internals.is_saving_a_model()

    def decides_at_each_step(self) -> bool:
        return tf.executing_eagerly()

    def zeros(self, like: Any, *, is_sparse: bool) -> Array:
        if not is_sparse:
            return tf.zeros(like.shape, like.dtype)
        values = tf.zeros([0, *like.shape[1:]], like.dtype)
        return tf.IndexedSlices(values, tf.zeros([0], tf.int32), tf.constant(list(like.shape)))

    def divide(self, array: Array, count: int) -> Array:
        if not self.is_sparse(array):
            return array / tf.cast(count, array.dtype)
        return tf.IndexedSlices(self.divide(array.values, count), array.indices, array.dense_shape)

    def is_sparse(self, array: Array) -> bool:
        return isinstance(array, tf.IndexedSlices)

    def densify(self, array: Array) -> Array:
        return tf.convert_to_tensor(array)

    def reduce_sparse(self, call: Call, array: Array) -> Array:
        """The sum of slices is all ranks' slices."""
        if call.op not in (Average, Sum) or (call.prescale, call.postscale) != (1, 1):
            raise NotImplementedError(
                "IndexedSlices take only Average or Sum, with no scale factors. Make them dense "
                "first, with tf.convert_to_tensor or sparse_as_dense=True."
            )
        gather = call.plain(Kind.ALLGATHER)
        (values,) = self.apply(gather, [array.values])
        (indices,) = self.apply(gather, [tf.cast(array.indices, tf.int64)])
        total = tf.IndexedSlices(values, tf.cast(indices, array.indices.dtype), array.dense_shape)
        return self.divide(total, call.ranks) if call.op == Average else total


FRAMEWORK = TensorFlow()
COLLECTIVES = Collectives(FRAMEWORK)

_counts: "weakref.WeakKeyDictionary[world.World, collections.Counter]" = weakref.WeakKeyDictionary()
"""How many calls each process set has made, other than for gradients."""


class _Backward(threading.local):
    """While a call's gradient is made, this has the call's tag, and counts the gradient's calls."""

    parent: tuple[Array, Iterator[int]] | None = None


_backward = _Backward()


def _tagged(call: Call, parent: int | None, index: int) -> tuple[Call, int]:
    if parent is not None:
        name = f"gradient of call {parent}, part {index}"
        return call.but(name=name), 2**62 + zlib.crc32(name.encode())
    counts = _counts.setdefault(world.current(), collections.Counter())
    counts[ranks := tuple(ranks_of(call.process_set))] += 1
    return call, counts[ranks]


def _restart_numbers(process_set: ProcessSet) -> None:
    """Ranks that have joined have missed calls."""
    _counts.get(world.current(), collections.Counter()).pop(tuple(ranks_of(process_set)), None)


replica.after_join.append(_restart_numbers)


def _require_callbacks() -> None:
    if tf.executing_eagerly():
        return
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise RondelError(NO_SESSIONS)
    if internals.is_compiling_with_xla():
        raise NotImplementedError(  # AutoGraph would replace a class that it does not know.
            "jit_compile=True is not supported around Rondel's calls, since TensorFlow's XLA "
            "cannot call back. Pass jit_compile=False, or compile only an inner function that "
            "returns the gradients, and reduce them outside it."
        )


@functools.cache
def _token() -> tf.Variable:
    with tf.init_scope(), tf.device("CPU:0"):
        return internals.new_variable(0, trainable=False, dtype=tf.int64, name="rondel_order")


def _in_order(make: Callable[[], list[Array]]) -> list[Array]:
    """Trace operations so that they run after Rondel's earlier ones, and before its later ones.

    TensorFlow orders a nested function, a branch or a loop only by the variables that it writes,
    so every call writes one. A backward graph ignores that too, so the calls are also chained.
    """
    graph = tf.compat.v1.get_default_graph()
    # The backward graph of a loop cannot take on a variable.
    tokens = [] if _backward.parent or internals.is_in_gradient_of_control_flow() else [_token()]
    earlier = getattr(graph, "rondel_latest_calls", [])
    with tf.control_dependencies([*earlier, *(t.assign(0, read_value=False) for t in tokens)]):
        results = make()
    graph.rondel_latest_calls = [results[-1].op]
    with tf.control_dependencies(graph.rondel_latest_calls):
        for token in tokens:
            token.assign(0, read_value=False)
    return results


def _view(tensor: Array) -> View:
    # TensorFlow waits for its stream before it gives a tensor out.
    capsule, dtype = tf.experimental.dlpack.to_dlpack(tensor), tensor.dtype
    view = View(tensor, capsule, (dtype.name, dtype.size), _allocate)
    if view.ordinal is not None:
        view.ordinal = _ordinal_of(tensor.backing_device)
    return view


@functools.cache
def _ordinal_of(device: str) -> int:
    """TensorFlow numbers only the GPUs that `set_visible_devices` has left it."""
    visible = tf.config.get_visible_devices("GPU")[tf.DeviceSpec.from_string(device).device_index]
    return int(visible.name.rpartition(":")[2])


def _allocate(like: View, shape: tuple[int, ...]) -> View:
    # In a callback, a device's whole name may have a job that eager operations do not know.
    with tf.device(like.array.backing_device.rpartition("/")[2]):
        return _view(tf.raw_ops.Empty(shape=tf.constant(shape, tf.int32), dtype=like.array.dtype))


def _run(call: Call, inputs: Sequence[Array], splits: Sequence[Array]) -> list[Array]:
    """Return the results, then the rows from each rank if the call has any, and then its tag."""
    has_rows, is_traced = call.kind in (Kind.ALLGATHER, Kind.ALLTOALL), not tf.executing_eagerly()
    parent = _backward.parent
    parents, index = ([parent[0]], next(parent[1])) if parent else ([], 0)
    count = len(inputs)

    def on_host(*tensors: Array) -> list[Array]:
        arrays, rows = list(map(_view, tensors[:count])), list[int]()
        own_splits = tensors[count].numpy() if splits else None
        named, tag = _tagged(call, int(tensors[-1]) if parents else None, index)
        with compiled.callback(call.site):
            results = views.finish(named.run(arrays, splits=own_splits, rows=rows))
        return [*results, *[tf.constant(rows, tf.int32)] * has_rows, tf.constant(tag, tf.int64)]

    operands = [*inputs, *splits, *parents]
    if not is_traced:
        with as_tensorflows_errors():
            return on_host(*operands)
    dtypes = [*(tensor.dtype for tensor in inputs), *[tf.int32] * has_rows, tf.int64]
    name = f"Rondel{call.kind.name.title()}"
    results = _in_order(lambda: tf.py_function(on_host, operands, dtypes, name=name))
    results[-1].set_shape([])
    for result, tensor in zip(results, inputs, strict=False):
        shape = tensor.shape
        if not call.keeps_shapes and shape.rank is not None:
            is_known = call.kind is Kind.REDUCESCATTER and shape[0] is not None
            shape = [call.result_rows(shape[0]) if is_known else None, *tuple(shape)[1:]]
        result.set_shape(shape)
    if has_rows:
        results[-2].set_shape([call.ranks])
    return results


def _gradients(
    call: Call, tag: Array, inputs: Sequence[Array], results: list[Array], incoming: Sequence[Array]
) -> list[Array | None]:
    moving = [i for i, x in enumerate(inputs) if x.dtype.is_floating or x.dtype.is_complex]
    if not moving:
        return [None] * len(inputs)
    filled = [
        tf.zeros_like(results[i]) if incoming[i] is None else tf.convert_to_tensor(incoming[i])
        for i in moving
    ]
    call = call.but(step=None, paths=tuple(call.paths[i] for i in moving) if call.paths else ())
    outer, _backward.parent = _backward.parent, (tag, itertools.count(1))
    try:
        outgoing = _adjoint(call, [inputs[i] for i in moving], filled, results[-1])
    finally:
        _backward.parent = outer
    by_index = dict(zip(moving, outgoing, strict=True))
    return [by_index.get(index) for index in range(len(inputs))]


def _adjoint(call: Call, inputs: list[Array], incoming: list[Array], rows: Array) -> list[Array]:
    apply, first = FRAMEWORK.apply, inputs[0]
    if call.kind is Kind.BROADCAST:
        totals = apply(call.plain(Kind.ALLREDUCE, op=adjoints.fan_in(), paths=call.paths), incoming)
        is_root = world.rank() == call.root_rank
        return totals if is_root else [tf.where(is_root, t, tf.zeros_like(t)) for t in totals]
    if call.kind is Kind.ALLGATHER:
        (total,) = apply(call.plain(Kind.ALLREDUCE, op=adjoints.fan_in()), incoming)
        own = group_rank(call.process_set)
        start = tf.reduce_sum(rows[:own])
        return [tf.reshape(total[start : start + rows[own]], tf.shape(first))]
    if call.kind is Kind.ALLTOALL:
        back = FRAMEWORK.apply_with_rows(call, incoming, rows)[0]
        # Splits may leave the last rows out.
        return [tf.concat([back, tf.zeros_like(first[tf.shape(back)[0] :], back.dtype)], 0)]
    op = call.op if (is_linear := adjoints.is_linear(call.op)) else Sum
    if call.kind is Kind.ALLREDUCE:
        totals = apply(call.but(op=op), incoming)
    else:
        factor = adjoints.scatter_factor(op, call.prescale, call.postscale, call.process_set)
        totals = [apply(call.plain(Kind.ALLGATHER), incoming)[0] * factor]
    if is_linear:
        return totals
    slopes = [slope(FRAMEWORK, call, own * call.prescale) for own in inputs]
    return [total * own for total, own in zip(totals, slopes, strict=True)]
