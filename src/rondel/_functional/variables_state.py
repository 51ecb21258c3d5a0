"""An elastic state that holds variables, which are restored in place.

A commit has them under the key `__variables__`: a dictionary with `version` (1), and with `values`,
a list of each variable's dtype, shape and bytes. If there is random state, each rank's is under
`__seeds__`, also with `version` (1), and with `values`, a dictionary of arrays.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rondel._core import Kind
from rondel._elastic.commits.files import Part
from rondel._elastic.commits.snapshot import Snapshot
from rondel._elastic.state import ObjectState
from rondel._functional import replica
from rondel._functional.call import entry
from rondel._functional.collectives import Collectives
from rondel._functional.gradients import weight_of
from rondel._runtime import world
from rondel._runtime.process_sets import global_process_set

_KEY, _SEEDS, _VERSION = "__variables__", "__seeds__", 1


class VariablesState(ObjectState):
    """A subclass sets `_collectives`, and lists its variables."""

    _collectives: Collectives

    def __init__(self, **kwargs: Any) -> None:
        self._copies: dict[str, Snapshot] = {}
        super().__init__(**kwargs)
        self._save_variables()

    def commit(self) -> None:
        if world.is_initialized() and world.size() > 1:
            self._require_equal(self._trained())
        super().commit()

    def save(self) -> None:
        super().save()  # This goes first: a value that cannot be pickled must change no copy.
        self._save_variables()

    def restore(self) -> None:
        self._assign_all(self._copies)
        super().restore()

    def sync(self) -> None:
        self._collectives.broadcast_variables(self._variables(), 0, name="the state")
        self._save_variables()
        super().sync()

    def _variables(self) -> list[Any]:
        raise NotImplementedError

    def _seeds(self) -> dict[str, np.ndarray]:
        """Return this rank's random state, which `sync` leaves alone."""
        return {}

    def _assign_seeds(self, seeds: dict[str, np.ndarray]) -> None:
        """Go back to what `_seeds` has returned."""

    def _trained(self) -> list[Any]:
        """Return the variables that must be equal on all ranks."""
        return [variable for variable in self._variables() if variable.trainable]

    def _save_variables(self) -> None:
        arrays = (np.asarray(variable.numpy()) for variable in self._variables())
        values = [(a.dtype.name, a.shape, a.reshape(-1).view(np.uint8)) for a in arrays]
        self._copies[_KEY] = Snapshot.of({"version": _VERSION, "values": values})
        if seeds := self._seeds():
            self._copies[_SEEDS] = Snapshot.of({"version": _VERSION, "values": seeds})
            self._generators.add(_SEEDS, self._copies[_SEEDS])

    def _assign_all(self, copies: Part) -> None:
        self._assign(_values_of(copies[_KEY]))
        if _SEEDS in copies:
            self._assign_seeds(_values_of(copies[_SEEDS]))

    def _assign(self, values: Sequence[tuple]) -> None:
        variables = self._variables()
        if len(variables) != len(values):
            raise ValueError(f"it has {len(values)} variables, but the state has {len(variables)}")
        arrays = []
        for place, (variable, (dtype, shape, data)) in enumerate(
            zip(variables, values, strict=True)
        ):
            form, array = self._collectives.framework.form(variable), data.view(dtype)
            # Keras counts steps in 32 bits on some back ends, and in 64 on others.
            are_integers = "int" in dtype and "int" in form.dtype
            fits = form.dtype == dtype or (
                are_integers and (array.astype(form.dtype) == array).all()
            )
            if form.shape != shape or not fits:
                stored_as = entry(weight_of(place, variable).title, dtype, shape)
                raise ValueError(f"it has {stored_as}, not {form.dtype} {list(form.shape)}")
            arrays.append(array.astype(form.dtype, copy=False).reshape(shape))
        for variable, array in zip(variables, arrays, strict=True):
            variable.assign(array)

    def _require_equal(self, variables: Sequence[Any]) -> None:
        titles = [weight_of(place, variable).title for place, variable in enumerate(variables)]
        call = self._collectives.call(Kind.ALLREDUCE, "checksums of the state", global_process_set)

        advice = (
            "so nothing has been committed. Call sync() first, as the decorator `run` does, and "
            "look for code that changes weights on some ranks only"
        )
        replica.require_equal(self._collectives.framework, call, titles, variables, advice)

    def _export(self) -> tuple[dict[str, Snapshot], dict[str, Snapshot]]:
        common, own = super()._export()
        return common | self._copies, own

    def _import(self, common: Part, own: Sequence[Part]) -> None:
        if _KEY not in common:
            raise ValueError("it has no variables, so another kind of state has made it")
        self._assign_all(common)
        self._save_variables()
        super()._import({n: one for n, one in common.items() if n not in (_KEY, _SEEDS)}, own)


def _values_of(snapshot: Snapshot) -> Any:
    if (stored := snapshot.load()).get("version") != _VERSION:
        raise ValueError(f"its variables have version {stored.get('version')}, not {_VERSION}")
    return stored["values"]
