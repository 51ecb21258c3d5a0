"""Collectives as a primitive of JAX, with its rules for derivatives, batching and compilation."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from rondel import _core
from rondel._arrays import views
from rondel._arrays.adapter import Array
from rondel._arrays.views import View
from rondel._collectives.specs import Average, Sum
from rondel._core import Kind
from rondel._errors import RondelError
from rondel._frameworks import jax_internals
from rondel._functional.call import Call
from rondel._functional.collectives import Collectives, slope
from rondel._functional.framework import Flat, Form, Framework
from rondel._interface import lifecycle
from rondel._runtime import compiled, world
from rondel._training import host_pool

_core.skip_frames_in(f"{Path(jax.__file__).parent}/")

_collective = Primitive("rondel_collective")
_checksums = Primitive("rondel_checksums")
_collective.multiple_results = _checksums.multiple_results = True


class Jax(Framework):
    # With a name, a compiled call never pairs with one that the program makes on NumPy's arrays.
    default_name = "jax"
    broadcasts = 0
    """How many broadcasts the program has made or traced."""

    def flatten(self, structure: Any) -> Flat:
        pairs, definition = jax.tree_util.tree_flatten_with_path(structure)
        paths = tuple(jax.tree_util.keystr(path) or "array" for path, _ in pairs)
        arrays = []
        for path, (_, leaf) in zip(paths, pairs, strict=True):
            if not isinstance(leaf, np.ndarray | np.generic | complex | float | int) and not (
                hasattr(leaf, "shape") and hasattr(leaf, "dtype")
            ):
                raise TypeError(
                    f"{path} is a {type(leaf).__name__}, and no array or number. Leave it out of "
                    "the tree, or send it with broadcast_object."
                )
            arrays.append(self.tensor(leaf))
        # A random key travels as its bits.
        keys = {i: jax.random.key_impl(leaf) for i, (_, leaf) in enumerate(pairs) if _is_key(leaf)}

        def rebuild(results: list[Array]) -> Any:
            return definition.unflatten(
                jax.random.wrap_key_data(one, impl=keys[index]) if index in keys else one
                for index, one in enumerate(results)
            )

        return Flat(paths, arrays, rebuild)

    def tensor(self, value: Any) -> Array:
        if hasattr(value, "assign"):  # This is one of Keras's variables.
            value = value.value
        if _is_key(value):
            return jax.random.key_data(value)
        if isinstance(value, np.ndarray | np.integer) and value.dtype.kind in "iu":
            narrow = jax.dtypes.canonicalize_dtype(value.dtype)
            if (value.astype(narrow) != value).any():
                raise OverflowError(
                    f"JAX would cut these {value.dtype} values to {narrow}. Set jax_enable_x64, "
                    "or send them with broadcast_object."
                )
        return jnp.asarray(value)

    def form(self, array: Any) -> Form:
        dtype = jnp.dtype(array.dtype)
        return Form(dtype.name, dtype.itemsize, tuple(array.shape))

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype)

    def apply(self, call: Call, arrays: Sequence[Array]) -> list[Array]:
        self.broadcasts += call.kind is Kind.BROADCAST
        if call.kind is Kind.ALLGATHER:
            arrays = [jnp.atleast_1d(arrays[0])]
            # A trace must know the result's shape before the ranks have met.
            is_traced = jax_internals.is_tracing() or jax_internals.is_tracer(arrays[0])
            call = call.but(equal_rows=is_traced and call.total_rows is None)
        return _collective.bind(*arrays, call=call)

    def checksums(
        self, values: Sequence[Any], when: Callable[[], bool], use: Callable[[list[int]], None]
    ) -> None:
        arrays = jax.lax.stop_gradient(list(map(self.tensor, values)))
        _checksums.bind(*arrays, when=when, use=use, site=self.site())

    def host_allocator(self) -> host_pool.Allocator | None:
        """XLA allocates a step's temporary arrays anew for each run, as one block."""
        return host_pool.JAX if jax.default_backend() == "cpu" else None

    def send_after(self, gradients: Sequence[Array]) -> None:
        """XLA copies a weight if its update might run before the backward pass has read it.

        Once the next bucket's gradients exist, the pass is done with this bucket's weights.
        """
        if gradients and jax_internals.is_tracing():
            self.checksums(gradients, lambda: False, lambda _: None)


FRAMEWORK = Jax()
COLLECTIVES = Collectives(FRAMEWORK)


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _new(shape: tuple[int, ...], dtype: Any) -> Array:
    """The result of a compiled function shares its memory with no other array."""
    return jax.lax.empty(shape, dtype)


def _allocate(like: View, shape: tuple[int, ...]) -> View:
    (device,) = like.array.devices()
    with jax.default_device(device), jax.disable_jit(disable=False):
        return _view(_new(shape, like.array.dtype))


@functools.cache
def _element(dtype: np.dtype) -> tuple[str, int]:
    return dtype.name, dtype.itemsize


def _view(array: Any, stream: int | None = None) -> View:
    """`array` is an array of JAX's, or one of XLA's buffers with its stream."""
    return View(array, array.__dlpack__(), _element(array.dtype), _allocate, stream)


def _ready_views(arrays: Sequence[Array]) -> list[View]:
    jax_internals.finish_steps()
    return [_view(jnp.asarray(array).block_until_ready()) for array in arrays]


@_collective.def_impl
def _run_now(*arrays: Array, call: Call) -> list[Array]:
    ready = _ready_views(arrays)
    with compiled.callback(call.site):
        return views.finish(call.run(ready))


@_collective.def_effectful_abstract_eval
def _result_shapes(*arrays: Any, call: Call) -> tuple[list[Any], set]:
    shapes = [
        array.shape if call.keeps_shapes else (call.result_rows(array.shape[0]), *array.shape[1:])
        for array in arrays
    ]
    results = map(jax.core.ShapedArray, shapes, (array.dtype for array in arrays))
    return list(results), {jax_internals.EFFECT}


def _plan_collective(count: int, call: Call) -> tuple[jax_internals.Callback, dict[int, int]]:
    def run(stream: int | None, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        outs = [_view(buffer, stream) for buffer in results]
        with compiled.callback(call.site):
            call.run(outs if call.keeps_shapes else [_view(inputs[0], stream)], outs)

    return run, {index: index for index in range(count) if call.keeps_shapes}


def _among(call: Call, arrays: Sequence[Array], indices: list[int]) -> dict[int, Array]:
    """Make the call on some of its arrays."""
    paths = tuple(call.paths[index] for index in indices) if call.paths else ()
    chosen = [arrays[index] for index in indices]
    results = _collective.bind(*chosen, call=call.but(paths=paths)) if indices else []
    return dict(zip(indices, results, strict=True))


def _jvp(arrays: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> tuple[list, list]:
    results = _collective.bind(*arrays, call=call)
    moving = [index for index, one in enumerate(tangents) if type(one) is not ad.Zero]
    if call.op not in (Average, Sum):
        tangents = list(tangents)
        for index in moving:
            tangents[index] *= slope(FRAMEWORK, call, arrays[index] * call.prescale)
        call = call.but(op=Sum)
    moved = _among(call, tangents, moving)
    zeros = (ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [moved.get(index, zero) for index, zero in enumerate(zeros)]


def _transpose(cotangents: Sequence[Any], *arrays: Any, call: Call) -> list[Array | None]:
    """Every rank makes the adjoint call, even one whose own loss does not use the result."""
    linear = [index for index, array in enumerate(arrays) if ad.is_undefined_primal(array)]
    incoming = list(map(ad.instantiate_zeros, cotangents))
    call = call.but(name=f"gradient of {call.name}")  # It must never pair with a forward call.
    adjoint, factor = call, 1.0
    if call.kind is Kind.BROADCAST:
        adjoint = call.plain(Kind.ALLREDUCE, paths=call.paths)
    elif call.kind is Kind.ALLGATHER:
        adjoint = call.plain(Kind.REDUCESCATTER)
    elif call.kind is Kind.REDUCESCATTER:
        adjoint = call.plain(Kind.ALLGATHER, total_rows=arrays[0].aval.shape[0])
        factor = call.prescale * call.postscale / (call.ranks if call.op == Average else 1)
    results = _among(adjoint, incoming, linear)
    if call.kind is Kind.BROADCAST and world.rank() != call.root_rank:
        # The selection keeps the results in the graph, which a second derivative needs.
        results = {index: jnp.where(False, one, 0) for index, one in results.items()}  # noqa: FBT003
    elif factor != 1:
        results = {index: one * factor for index, one in results.items()}
    return [results.get(index) for index in range(len(arrays))]


def _batch(arrays: Sequence[Array], axes: Sequence[Any], *, call: Call) -> tuple[list, Sequence]:
    if call.keeps_shapes:
        # The ranks may map over different axes.
        fronts = [
            x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(arrays, axes, strict=True)
        ]
        return _collective.bind(*fronts, call=call), [axis and 0 for axis in axes]
    return _collective.bind(jnp.moveaxis(arrays[0], axes[0], 1), call=call), [1]


jax_internals.register_callback(_collective, _plan_collective)
ad.primitive_jvps[_collective] = _jvp
ad.primitive_transposes[_collective] = _transpose
batching.primitive_batchers[_collective] = _batch


def _take_checksums(
    read: Callable[[], list[View]], *, when: Callable[[], bool], use: Callable, site: str | None
) -> list:
    if when():
        sums = list(map(views.checksum, read()))
        with compiled.callback(site):
            use(sums)
    return []


def _plan_checksums(count: int, **parameters: Any) -> tuple[jax_internals.Callback, dict]:
    def run(stream: int | None, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        _take_checksums(lambda: [_view(buffer, stream) for buffer in inputs], **parameters)

    return run, {}


@_checksums.def_impl
def _checksums_now(*arrays: Array, **parameters: Any) -> list:
    jax_internals.finish_steps()
    return _take_checksums(lambda: _ready_views(arrays), **parameters)


_checksums.def_effectful_abstract_eval(lambda *_, **__: ([], {jax_internals.EFFECT}))
jax_internals.register_callback(_checksums, _plan_checksums)
batching.primitive_batchers[_checksums] = lambda arrays, _, **parameters: (
    _checksums.bind(*arrays, **parameters),
    [],
)


def _finish_before_leaving() -> RondelError | None:
    try:
        jax_internals.finish_steps()
    except jax.errors.JaxRuntimeError as error:
        return compiled.cause_of(error) or RondelError(str(error))
    return None


compiled.barriers.append(jax_internals.finish_steps)
lifecycle.before_leaving.append(_finish_before_leaving)
