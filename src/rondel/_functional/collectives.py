"""The collectives on nested structures of arrays. Horovod's spellings are thin lines over these."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

from rondel import _checks
from rondel._arrays.adapter import Array
from rondel._collectives import adjoints
from rondel._collectives.specs import Average, Product, Sum
from rondel._core import Kind
from rondel._functional import compression as compressions
from rondel._functional.call import Call
from rondel._functional.framework import Framework
from rondel._runtime.process_sets import ProcessSet, global_process_set, group_rank


class Collectives:
    def __init__(self, framework: Framework) -> None:
        self.framework = framework

    def allreduce(
        self,
        tree: Any,
        *,
        op: int = Average,
        name: str | None = None,
        compression: Any = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        """Return the element-wise reduction of every rank's arrays: by default, the average.

        Arrays of one dtype travel as one operation. Every rank gets the same bits.
        """
        options = _reduction(op, compression, prescale_factor, postscale_factor)
        return self._map(self.call(Kind.ALLREDUCE, name, process_set, **options), tree, compression)

    def reducescatter(
        self,
        tree: Any,
        *,
        op: int = Average,
        name: str | None = None,
        compression: Any = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        """Return this rank's rows of each reduction. If need be, the first ranks get one more."""
        options = _reduction(op, compression, prescale_factor, postscale_factor)
        call = self.call(Kind.REDUCESCATTER, name, process_set, **options)
        return self._map(call, tree, compression)

    def broadcast(
        self,
        tree: Any,
        root_rank: int = 0,
        *,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        """Return the root's arrays. Every rank must pass the same structure, shapes and dtypes."""
        return self._map(self.call(Kind.BROADCAST, name, process_set, root_rank=root_rank), tree)

    def allgather(
        self, tree: Any, *, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> Any:
        """Join all ranks' arrays along the first dimension. A scalar counts as one row."""
        return self._map(self.call(Kind.ALLGATHER, name, process_set), tree)

    def alltoall(
        self, tree: Any, *, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> Any:
        """Send an equal share of each array's rows to each rank, and return the rows that came."""
        return self._map(self.call(Kind.ALLTOALL, name, process_set), tree)

    def broadcast_variables(
        self,
        variables: Iterable[Any],
        root_rank: int,
        process_set: ProcessSet = global_process_set,
        inplace: bool = False,  # noqa: FBT001, FBT002
        *,
        name: str | None = None,
    ) -> None:
        """Give the variables the root's values. `inplace` has no effect."""
        variables = list(variables)
        call = self.call(Kind.BROADCAST, name, process_set, root_rank=root_rank)
        if variables:
            paths = tuple(f"variable {place}" for place in range(len(variables)))
            values = list(map(self.framework.tensor, variables))
            values = self.framework.apply(call.but(paths=paths), values)
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)

    def call(self, kind: Kind, name: str | None, process_set: ProcessSet, **options: Any) -> Call:
        name = self.framework.default_name if name is None else name
        return Call(kind, process_set, name, site=self.framework.site(), **options)

    def _map(self, call: Call, tree: Any, compression: Any = None) -> Any:
        framework = self.framework
        paths, arrays, rebuild = framework.flatten(tree)
        sparse = {i: a for i, a in enumerate(arrays) if framework.is_sparse(a)}
        if call.kind is not Kind.ALLREDUCE:
            arrays, sparse = list(map(framework.densify, arrays)), {}
        results = {index: framework.reduce_sparse(call, one) for index, one in sparse.items()}
        dense = [index for index in range(len(arrays)) if index not in sparse]
        if call.kind in (Kind.REDUCESCATTER, Kind.ALLTOALL):
            for index in dense:
                if not framework.form(arrays[index]).shape:
                    raise ValueError(
                        f"{call.kind.name.lower()} splits the first dimension, but {paths[index]} "
                        "is a scalar, which has none"
                    )
        for indices in filter(None, [dense] if call.keeps_shapes else [[i] for i in dense]):
            own = call.but(paths=tuple(paths[index] for index in indices))
            apply = functools.partial(framework.apply, own)
            reduced = compressions.through(compression, apply, [arrays[i] for i in indices])
            results.update(zip(indices, reduced, strict=True))
        return rebuild([results[index] for index in range(len(arrays))])


def slope(framework: Framework, call: Call, own: Array) -> Array:
    """Return the derivative of a product, a minimum or a maximum by this rank's scaled values.

    Ranks that tie share the gradient.
    """
    adjoints.refuse_adasum(call.op)
    if call.op == Product:
        (everyone,) = framework.apply(call.plain(Kind.ALLGATHER), [own[None]])
        others = [everyone[r] for r in range(call.ranks) if r != group_rank(call.process_set)]
        return functools.reduce(operator.mul, others, own * 0 + 1)
    (extreme,) = framework.apply(call.plain(Kind.ALLREDUCE, op=call.op), [own])
    wins = framework.cast(own == extreme, framework.form(own).dtype)
    return wins / framework.apply(call.plain(Kind.ALLREDUCE, op=Sum), [wins])[0]


def _reduction(op: int, compression: Any, prescale: float, postscale: float) -> dict[str, Any]:
    prescale, postscale = _checks.factors(prescale, postscale)
    wire = compressions.wire_of(compression) or ""
    return {"op": op, "prescale": prescale, "postscale": postscale, "wire": wire}
