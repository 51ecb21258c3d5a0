"""Averages a step's gradients in buckets, for an optimizer or a tape of any of the frameworks."""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rondel import _checks
from rondel._arrays.adapter import Array
from rondel._collectives.labels import Label
from rondel._collectives.specs import Adasum, Average, Max, Sum
from rondel._core import Kind
from rondel._functional import compression as compressions
from rondel._functional import replica as replicas
from rondel._functional.call import Call, entry
from rondel._functional.collectives import Collectives
from rondel._runtime import world
from rondel._runtime.process_sets import ProcessSet, global_process_set, registered
from rondel._training import assignment, host_pool

_MISSING, _SPARSE, _DENSE = range(3)
_REMEDY = (
    "Build the model, and broadcast its variables before the first step, or seed all ranks alike. "
    "If you did, look for a learning rate or a weight that only some ranks change, and average the "
    "metrics that callbacks read. Register variables that differ on purpose as local."
)


class Weight(NamedTuple):
    """`path` is the same on all ranks. `title` may say more, and is only for this rank's errors."""

    path: str
    title: str
    value: Any


class Averager:
    """Holds the options of Horovod's optimizers and tapes, and applies them to gradients."""

    def __init__(
        self,
        collectives: Collectives,
        *,
        compression: Any = None,
        op: int = Average,
        predivide_factor: float = 1.0,
        sparse_as_dense: bool = False,
        groups: Any = None,
        num_groups: int = 0,
        bucket_bytes: int | None = None,
        process_set: ProcessSet = global_process_set,
        scales_local_gradients: bool = True,
    ) -> None:
        self.collectives, self.framework = collectives, collectives.framework
        if not _checks.is_whole(op) or op not in (Average, Sum, Adasum):
            raise ValueError(f"op is {op!r}, but gradients take Average, Sum or Adasum")
        self._factor = assignment.checked_predivide_factor(predivide_factor)
        if self._factor != 1 and op != Average:
            raise ValueError("gradient_predivide_factor needs op=Average")
        if not isinstance(process_set, ProcessSet):
            raise TypeError(f"process_set must be a ProcessSet, not {process_set!r}")
        self._compression, self._wire = compression, compressions.wire_of(compression) or ""
        self._op, self.process_set = op, process_set
        self._densifies = _checks.flag("sparse_as_dense", sparse_as_dense)
        self._scales_local = _checks.flag("scale_local_gradients", scales_local_gradients)
        self._groups = assignment.checked_groups(groups, num_groups, self._id_of_variable)
        self._bucket_bytes = bucket_bytes and _checks.count("bucket_bytes", bucket_bytes)
        self.local: dict[int, Any] = {}
        """The variables that differ between ranks on purpose, by their ids."""

    @property
    def has_peers(self) -> bool:
        world.known()  # Before init(), this raises ValueError as Horovod does.
        membership = registered(self.process_set)
        return membership.group is not None and len(membership.ranks) > 1

    def mark_local(self, variable: Any) -> None:
        if (key := self._id_of_variable(variable)) is None:
            raise TypeError(f"only a variable can be local, not a {type(variable).__name__}")
        self.local[key] = variable

    def is_local(self, variable: Any) -> bool:
        return bool(self.local) and self._id_of_variable(variable) in self.local

    def average(
        self,
        gradients: Sequence[Array | None],
        sources: Sequence[Any],
        *,
        options: Sequence[Weight] = (),
        owner: object = None,
    ) -> list[Array | None]:
        """Return the gradients of variables, after comparing the variables if that is due.

        `options` are compared too. After a join, the `all_variables()` of `owner` are sent.
        """
        if not self.has_peers or _were_averaged(gradients, self.process_set):
            return list(gradients)
        shared = self._shared(sources)
        named = [weight_of(place, sources[index]) for place, index in enumerate(shared)]
        weights = [one for one in named if self.framework.variable(one.value) is not None]
        owners = [self.framework.variable(one.value) for one in weights]
        compared = [*options, *weights]
        replica = self.replica(compared, owner or (owners[0] if owners else None))
        self.compare(replica, compared, _REMEDY)
        replica.follow(self.collectives, [*owners, *filter(None, [owner])])
        results = self.complete(gradients, sources)
        reduced = self.reduce([results[index] for index in shared], named, replica)
        for index in set(range(len(sources))).difference(shared) if self._scales_local else ():
            if results[index] is not None:
                results[index] = self.framework.divide(results[index], self.process_set.size() or 1)
        for index, gradient in zip(shared, reduced, strict=True):
            results[index] = gradient
        return results

    def replica(self, weights: Sequence[Weight], anchor: object) -> replicas.Replica:
        replica = replicas.replica_of(self.process_set, self._entries(weights), anchor)
        replica.pool = replica.pool or host_pool.Claim(self.framework.host_allocator())
        return replica

    def compare(self, replica: replicas.Replica, weights: Sequence[Weight], remedy: str) -> None:
        """Count a step, and compare the weights between the ranks when that is due."""
        titles = [weight.title for weight in weights]
        if weights:
            call = self._call(None, entries=self._entries(weights))
            self.framework.checksums(
                [weight.value for weight in weights],
                replica.begin_step,
                lambda sums: replica.compare(call, titles, sums, remedy),
            )

    def complete(self, gradients: Sequence[Array | None], sources: Sequence[Any]) -> list[Any]:
        """Give this rank zeros for a gradient that only other ranks have, in the same form."""
        framework = self.framework
        results = [
            g if g is None or framework.is_sparse(g) else framework.tensor(g) for g in gradients
        ]
        if self._densifies:
            results = [None if g is None else framework.densify(g) for g in results]
        if not (self.has_peers and framework.decides_at_each_step()):
            return results
        shared = self._shared(sources)
        own = np.array([self._presence(results[index]) for index in shared], np.uint8)
        label = Label("which gradients exist", role="step", remedy=replicas.REMEDY)
        (most,) = self._call(label, op=Max, paths=("one byte for each variable,",)).run([own])
        for place in np.flatnonzero(most != own):
            index, is_sparse = shared[place], bool(most[place] == _SPARSE)
            results[index] = (
                framework.zeros(sources[index], is_sparse=is_sparse)
                if results[index] is None
                else framework.densify(results[index])
            )
        return results

    def reduce(
        self,
        gradients: Sequence[Array | None],
        weights: Sequence[Weight],
        replica: replicas.Replica,
    ) -> list[Array | None]:
        """Reduce the gradients in buckets, beginning with the last, which are ready first."""
        framework, results = self.framework, list(gradients)
        presence = list(map(self._presence, gradients))
        model = [
            self._entry(w.path, g)
            if kind == _DENSE
            else f"{w.path} with {'a sparse' if kind else 'no'} gradient"
            for g, w, kind in zip(gradients, weights, presence, strict=True)
        ]
        order = [index for index in reversed(range(len(weights))) if presence[index] == _DENSE]
        plan = self._plan(gradients, weights, order)
        scaling = {"op": self._op, "prescale": 1 / self._factor, "postscale": self._factor}
        call = self._call(None, wire=self._wire, step=lambda: replica.steps - 1, **scaling)
        signatures = assignment.signatures(model, plan, len(plan))
        for number, (members, entries) in enumerate(zip(plan, signatures, strict=True), start=1):
            label = Label(
                f"gradients, bucket {number}",
                role="gradients",
                optimizer=replica.number,
                bucket=number,
                remedy=replicas.REMEDY,
            )
            framework.send_after([results[i] for later in plan[number : number + 1] for i in later])
            send = functools.partial(
                framework.reduce_gradients,
                call.but(name=label, entries=tuple(entries)),
                variables=[weights[index].value for index in members],
            )
            reduced = compressions.through(self._compression, send, [results[i] for i in members])
            for index, gradient in zip(members, reduced, strict=True):
                results[index] = gradient
        for index in (index for index, kind in enumerate(presence) if kind == _SPARSE):
            name = Label(f"sparse gradient of {weights[index].path}", remedy=replicas.REMEDY)
            results[index] = framework.reduce_sparse(self._call(name, op=self._op), results[index])
        return results

    def _plan(
        self, gradients: Sequence[Array], weights: Sequence[Weight], order: list[int]
    ) -> list[list[int]]:
        forms = [self.framework.form(gradients[index]) for index in order]
        sizes = [form.item_bytes * math.prod(n or 0 for n in form.shape) for form in forms]
        known, total = world.current(), sum(sizes)
        usual = (
            assignment.tuned_bucket_bytes(total, known.tuning.bucket_bytes)
            if known.tuning
            else assignment.default_bucket_bytes(total)
        )
        keys = [self._id_of_variable(weights[index].value) or 0 for index in order]
        plan = assignment.plan(
            sizes,
            [form.dtype for form in forms],
            self._bucket_bytes or known.settings.bucket_bytes or usual,
            assignment.group_numbers(keys, self._groups),
        )
        return [[order[position] for position in positions] for positions in plan]

    def _shared(self, sources: Sequence[Any]) -> list[int]:
        return [index for index, source in enumerate(sources) if not self.is_local(source)]

    def _call(self, name: str | None, **options: Any) -> Call:
        return self.collectives.call(Kind.ALLREDUCE, name, self.process_set, **options)

    def _entries(self, weights: Sequence[Weight]) -> tuple[str, ...]:
        return tuple(self._entry(weight.path, weight.value) for weight in weights)

    def _entry(self, path: str, array: Any) -> str:
        form = self.framework.form(array)
        return entry(path, form.dtype, form.shape)

    def _presence(self, gradient: Array | None) -> int:
        if gradient is None:
            return _MISSING
        return _SPARSE if self.framework.is_sparse(gradient) else _DENSE

    def _id_of_variable(self, value: Any) -> int | None:
        variable = self.framework.variable(value) if hasattr(value, "assign") else None
        return None if variable is None else id(variable)


def weight_of(place: int, variable: Any) -> Weight:
    """Ranks compare places, since Keras's names count the layers that each rank has ever built."""
    if not hasattr(variable, "assign"):
        return Weight(f"source {place}", f"source {place}", variable)
    title = getattr(variable, "path", None) or variable.name
    return Weight(f"variable {place}", title, variable)


_averaged: "weakref.WeakValueDictionary[tuple[int, int | None], Array]" = (
    weakref.WeakValueDictionary()
)


def note_averaged(gradients: Sequence[Array | None], process_set: ProcessSet) -> None:
    """Keep an optimizer from reducing again the very gradients that a tape has reduced."""
    _averaged.update({(id(g), process_set.process_set_id): g for g in gradients if g is not None})


def _were_averaged(gradients: Sequence[Array | None], process_set: ProcessSet) -> bool:
    keys = [(id(g), process_set.process_set_id) for g in gradients if g is not None]
    return bool(keys) and all(key in _averaged for key in keys)
