"""State that outlives the loss of a rank, and a change in their number."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rondel._collectives import objects
from rondel._collectives.labels import EVERY_RANK_MUST_CALL, Label
from rondel._elastic.attributes import Attributes
from rondel._elastic.commits import store
from rondel._elastic.commits.files import Part
from rondel._elastic.commits.snapshot import Snapshot
from rondel._elastic.generators import Generators, is_generator
from rondel._errors import HostsUpdatedInterrupt
from rondel._runtime import replicas, world

_ATTRIBUTES = "__attributes__"
_PRIVATE = {"_bcast_object", "_rank", "_reset_callbacks", "_run", "_attributes"}
_PRIVATE |= {"_saved", "_handlers", "_stored", "_generators"}


@dataclass
class Progress:
    """`@run` notes here what it has done with a state, and `commit()` reads the notes."""

    commits: store.CommitStore | None = None
    """A state has no store before `@run` has begun, or in a job with no state directory."""
    has_begun: bool = False
    is_running: bool = False
    has_stopped: bool = False
    retries: int = 0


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
        self._run = Progress()
        self._generators = Generators()

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Add functions to call after each relaunch, once the last commit has been restored."""
        callbacks = list(callbacks)
        for callback in callbacks:
            if not callable(callback):
                raise TypeError(f"a reset callback must be a function, not {callback!r}")
        self._reset_callbacks += callbacks

    def on_reset(self) -> None:
        """Call `reset()`, and then the registered reset callbacks."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Copy the state, and store the copy in the background. Every rank calls this method.

        If the hosts have changed, the call raises `HostsUpdatedInterrupt`, which `@run` must get.
        If the ranks' weights have drifted apart, it raises `MismatchError`, and stores nothing.
        """
        run = self._run
        run.retries = 0
        _require_equal_replicas()
        if run.commits is None:
            return self._attributes.watch(self, self.save)
        has_part = self._has_own_part()
        pauses, has_parts = run.commits.agree("commit()", has_own_part=has_part, waits=True)
        self._attributes.watch(self, self.save)
        common, own = self._export()
        common |= self._generators.of_all_ranks(common)
        run.commits.write(common, own, has_parts=has_parts)
        if not run.is_running:
            store.wait_until_written()
        elif pauses and run.commits.replicate():
            run.has_stopped = True
            raise HostsUpdatedInterrupt(skip_sync=False)

    def check_host_updates(self) -> None:
        """Commit and raise only if the hosts have changed. Every rank calls this method."""
        commits = self._run.commits if self._run.is_running else None
        if commits is not None and commits.agree("check_host_updates()", waits=False)[0]:
            State.commit(self)  # A subclass's own commit() may do more.

    def save(self) -> None:
        """Copy the state within this rank's memory."""
        raise NotImplementedError(f"{type(self).__name__} must define save()")

    def restore(self) -> None:
        """Go back to the copy that `save` has made."""
        raise NotImplementedError(f"{type(self).__name__} must define restore()")

    def sync(self) -> None:
        """Give every rank the state of rank 0."""
        raise NotImplementedError(f"{type(self).__name__} must define sync()")

    def reset(self) -> None:
        """A subclass may define this method, which runs before the reset callbacks."""

    def _saves_by_itself(self) -> bool:
        """Return whether a user's class has a part in `save`."""
        return not type(self).save.__module__.startswith("rondel.")

    def _has_own_part(self) -> bool:
        return False

    def _export(self) -> tuple[dict[str, Snapshot], dict[str, Snapshot]]:
        """Return what `save` has copied: the part that rank 0 stores, and each rank's own."""
        snapshot = self._attributes.export(self) if self._saves_by_itself() else None
        return {} if snapshot is None else {_ATTRIBUTES: snapshot}, {}

    def _import(self, common: Part, own: Sequence[Part]) -> None:
        """Take a commit as both the state and the saved copy."""
        if _ATTRIBUTES in common:
            self._attributes.restore(self, common[_ATTRIBUTES])
        if self._saves_by_itself():
            self.restore()


def _require_equal_replicas() -> None:
    if (active := world.active) is not None and active.size > 1:
        own = replicas.collect(active.replicas, at_end=False)
        name = Label("commit(), which every rank must call", remedy=EVERY_RANK_MUST_CALL)
        everyone = objects.allgather_among_active(own, name)
        replicas.require_equal(active.replicas, everyone, "so nothing has been committed")


class ObjectState(State):
    """Each keyword becomes an attribute, whose value may be anything that can be pickled."""

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = objects.broadcast_object,
        get_rank: Callable[[], int] = world.rank,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._saved: dict[str, Snapshot] = {}
        self._take_on(kwargs)
        self._attributes = Attributes(_PRIVATE | self._names() | set(kwargs))
        self._save_objects(kwargs)
        for name in (name for name, value in kwargs.items() if is_generator(value)):
            self._generators.add(name, self._saved[name])

    def save(self) -> None:
        self._save_objects(self._saved)

    def restore(self) -> None:
        vars(self).update({name: snapshot.load() for name, snapshot in self._saved.items()})

    def sync(self) -> None:
        if not self._saved:
            return
        self._save_objects(self._saved)
        own = {name: one for name, one in self._saved.items() if is_generator(getattr(self, name))}
        self._saved = dict(self._bcast_object(self._saved)) | own
        if self._rank() != 0:
            vars(self).update({n: one.load() for n, one in self._saved.items() if n not in own})

    def _take_on(self, values: Mapping[str, Any]) -> None:
        for name in values:
            if name in _PRIVATE or name in vars(State):
                raise ValueError(f"{name!r} is one of the state's own names: choose another")
        vars(self).update(values)

    def _save_objects(self, names: Iterable[str]) -> None:
        saved = {}
        for name in names:  # New memory is used, so that a value that fails costs no earlier copy.
            try:
                saved[name] = Snapshot.of(getattr(self, name))
            except Exception as error:
                raise TypeError(
                    f"{name!r} cannot be part of the state, since it cannot be pickled: {error}"
                ) from error
        self._saved = saved

    def _export(self) -> tuple[dict[str, Snapshot], dict[str, Snapshot]]:
        for name in (name for name in self._saved if is_generator(getattr(self, name))):
            self._generators.add(name, self._saved[name])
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
        vars(self).update({name: common[name].load() for name in self._saved if name in common})
        self._save_objects(self._saved)
        super()._import(common, own)

    def _names(self) -> set[str]:
        return set(self._saved)
