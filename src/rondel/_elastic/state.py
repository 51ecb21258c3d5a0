"""State that outlives the loss of a rank, and a change in their number."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rondel._collectives import objects
from rondel._elastic.attributes import Attributes
from rondel._elastic.commits import store
from rondel._elastic.commits.files import Part
from rondel._elastic.commits.snapshot import Frozen, freeze
from rondel._elastic.run import Run, run_fn
from rondel._runtime import world

__all__ = ["ObjectState", "State", "run_fn"]

_ATTRIBUTES = "__attributes__"
_PRIVATE = {"_bcast_object", "_rank", "_reset_callbacks", "_run", "_attributes"}
_PRIVATE |= {"_saved", "_handlers", "_stored"}


class State:
    """A subclass defines `save`, `restore` and `sync`.

    After a relaunch it gets back the attributes that `save` has assigned, and those that are plain
    data. Then its `restore` is called.
    """

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = objects.broadcast_object,
        get_rank: Callable[[], int] = world.rank,
    ) -> None:
        self._bcast_object, self._rank = bcast_object, get_rank
        self._reset_callbacks: list[Callable[[], object]] = []
        self._attributes = Attributes(_PRIVATE)
        self._run = Run()

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """They are called after each relaunch, once the last commit has been restored."""
        callbacks = list(callbacks)
        for callback in callbacks:
            if not callable(callback):
                raise TypeError(f"a reset callback must be a function, not {callback!r}")
        self._reset_callbacks += callbacks

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Every rank calls it. It copies the state, and stores the copy in the background.

        If the hosts have changed, it raises `HostsUpdatedInterrupt`, which `@run` must get.
        """
        self._run.commit(self)

    def check_host_updates(self) -> None:
        """Every rank calls it. It commits, and raises, only if the hosts have changed."""
        self._run.check(self)

    def save(self) -> None:
        """Copies the state, in this rank's memory."""
        raise NotImplementedError(f"{type(self).__name__} must define save()")

    def restore(self) -> None:
        """Goes back to that copy."""
        raise NotImplementedError(f"{type(self).__name__} must define restore()")

    def sync(self) -> None:
        """Gives every rank the state of rank 0."""
        raise NotImplementedError(f"{type(self).__name__} must define sync()")

    def reset(self) -> None:
        """Is called before the reset callbacks."""

    def _saves_by_itself(self) -> bool:
        """Whether a user's class has a part in `save`."""
        return not type(self).save.__module__.startswith("rondel.")

    def _has_own_part(self) -> bool:
        return False

    def _export(self) -> tuple[dict[str, Frozen], dict[str, Frozen]]:
        """After `save`: what counts on rank 0 only, and what counts on every rank."""
        frozen = self._attributes.export(self) if self._saves_by_itself() else None
        return {} if frozen is None else {_ATTRIBUTES: frozen}, {}

    def _import(self, common: Part, own: Sequence[Part]) -> None:
        """Takes a commit as its state, and as its saved copy."""
        if _ATTRIBUTES in common:
            self._attributes.restore(self, common[_ATTRIBUTES])
        if self._saves_by_itself():
            self.restore()

    def _names(self) -> set[str]:
        return set()


class ObjectState(State):
    """Each keyword becomes an attribute, whose value may be anything that can be pickled."""

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = objects.broadcast_object,
        get_rank: Callable[[], int] = world.rank,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._saved: dict[str, Frozen] = {}
        self._take_on(kwargs)
        self._attributes = Attributes(_PRIVATE | self._names() | set(kwargs))
        self._save_objects(kwargs)

    def save(self) -> None:
        self._save_objects(self._saved)

    def restore(self) -> None:
        vars(self).update({name: frozen.thaw() for name, frozen in self._saved.items()})

    def sync(self) -> None:
        if not self._saved:
            return
        self._save_objects(self._saved)
        self._saved = dict(self._bcast_object(self._saved))
        if self._rank() != 0:
            ObjectState.restore(self)

    def _take_on(self, values: Mapping[str, Any]) -> None:
        for name in values:
            if name in _PRIVATE or name in vars(State):
                raise ValueError(f"{name!r} is one of the state's own names: choose another")
        vars(self).update(values)

    def _save_objects(self, names: Iterable[str]) -> None:
        saved = {}
        for name in names:  # into new memory, so that a value that fails costs no earlier copy
            try:
                saved[name] = freeze(getattr(self, name))
            except Exception as error:
                raise TypeError(
                    f"{name!r} cannot be part of the state, since it cannot be pickled: {error}"
                ) from error
        self._saved = saved

    def _export(self) -> tuple[dict[str, Frozen], dict[str, Frozen]]:
        for name in [] if self._saves_by_itself() else self._attributes.added(self):
            store.say(f"state.{name} is not committed, since the state was not made with it.")
        common, own = super()._export()
        return common | self._saved, own

    def _import(self, common: Part, own: Sequence[Part]) -> None:
        stored = set(common) - {_ATTRIBUTES}
        for name in sorted(stored ^ self._names()):
            store.say(
                f"the commit has {name!r}, which the state lacks, so it is left out."
                if name in stored
                else f"the commit lacks {name!r}, so it keeps its first value."
            )
        vars(self).update({name: common[name].thaw() for name in self._saved if name in common})
        self._save_objects(self._saved)
        super()._import(common, own)

    def _names(self) -> set[str]:
        return set(self._saved)
