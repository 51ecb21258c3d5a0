"""A handler saves, restores and broadcasts one kind of value in a `TorchState`."""

from collections.abc import Sequence
from typing import Any

import torch

from rondel._collectives.objects import broadcast_object
from rondel._elastic.attributes import Attributes
from rondel._elastic.commits import store
from rondel._elastic.commits.snapshot import Snapshot
from rondel._runtime import world
from rondel._runtime.process_sets import global_process_set, ranks_of
from rondel.torch import functions
from rondel.torch._comm import broadcast
from rondel.torch._comm.tensors import parameters_of
from rondel.torch._state import local
from rondel.torch.elastic import _codec, _models, _optimizers

_codec.register()


class StateHandler:
    """A subclass defines `save`, `restore` and `sync` for its `value`.

    After a relaunch the handler gets back the attributes that `save` has assigned, and those that
    are plain data. Then its `restore` is called.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define save()")

    def restore(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define restore()")

    def sync(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define sync()")

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class CommitAdapter:
    """Moves a handler's saved copy into a commit, and back."""

    def __init__(self, handler: Any) -> None:
        self._handler = handler
        self._attributes = Attributes({"value", "_copy", "_own"})
        self._attributes.mark(handler)
        self._is_builtin = isinstance(handler, _SnapshotHandler)
        self._has_custom_save = not type(handler).save.__module__.startswith("rondel.")

    def save(self) -> None:
        self._attributes.watch(self._handler, self._handler.save)

    def has_own_part(self) -> bool:
        return self._is_builtin and self._handler._has_own_part()

    def export(self, name: str) -> tuple[dict[str, Snapshot], dict[str, Snapshot]]:
        common, own = {}, {}
        if self._is_builtin:
            common[name] = self._handler._copy
            own = {} if self._handler._own is None else {name: self._handler._own}
        if self._has_custom_save:
            attributes = self._attributes.export(self._handler)
            common[self._attributes_key(name)] = attributes or Snapshot.of(None)
        return common, own

    def load(self, name: str, common: Any, own: Sequence[Any]) -> None:
        if self._is_builtin:
            self._handler._load(common[name], [part[name] for part in own if name in part])
            _SnapshotHandler.save(self._handler)
        attributes = common.get(self._attributes_key(name))
        if self._has_custom_save and attributes is not None:
            if attributes.load(in_place=True) is not None:
                self._attributes.restore(self._handler, attributes)
            self._handler.restore()

    def _attributes_key(self, name: str) -> str:
        return f"{name}.attributes" if self._is_builtin else name


class _SnapshotHandler(StateHandler):
    """Saves into a snapshot, which a commit stores as it is. Each save reuses the memory."""

    _copy: Snapshot
    _own: Snapshot | None = None
    """The snapshot of whatever differs from rank to rank on purpose."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        _SnapshotHandler.save(self)

    def save(self) -> None:
        is_free = store.is_idle() and hasattr(self, "_copy")
        common, own = self._export()
        self._copy = Snapshot.of(common, self._copy if is_free else None)
        self._own = None if own is None else Snapshot.of(own, self._own if is_free else None)

    def restore(self) -> None:
        self._load(self._copy, [] if self._own is None else [self._own])

    def sync(self) -> None:
        sent = broadcast_object(Snapshot.of(self._export()[0]), name="state")
        if world.rank() != 0:
            self._load(sent, [])

    def _export(self) -> tuple[Any, Any]:
        return self.value.state_dict(), None

    def _load(self, common: Snapshot, own: Sequence[Snapshot]) -> None:
        self.value.load_state_dict(common.load())

    def _has_own_part(self) -> bool:
        return False


class StateDictHandler(_SnapshotHandler):
    """Handles anything with `state_dict` and `load_state_dict`, such as a scheduler or a scaler."""


def _refuse_local(tensors: list[torch.Tensor]) -> None:
    if any(map(local.is_local, tensors)):
        raise ValueError(
            "tensors that were given to mark_local(), or that DDP is told to ignore, cannot be "
            "elastic state, since they would have no owner once the number of ranks changes"
        )


class ModelStateHandler(_SnapshotHandler):
    def __init__(self, value: Any) -> None:
        local.learn_ignored(value)
        _refuse_local([*value.parameters(), *value.buffers()])
        super().__init__(value)

    def sync(self) -> None:
        _models.sync(self.value)

    def _export(self) -> tuple[Any, Any]:
        return _models.export(self.value)

    def _load(self, common: Snapshot, own: Sequence[Snapshot]) -> None:
        by_rank = [snapshot.load(in_place=True) for snapshot in own]
        _models.restore(self.value, common.load(in_place=True), by_rank)

    def _has_own_part(self) -> bool:
        return self._own is not None


class OptimizerStateHandler(_SnapshotHandler):
    def __init__(self, value: Any) -> None:
        _refuse_local(parameters_of(value))
        if _optimizers.has_own_part(value) and len(ranks_of(value.process_set)) != world.size():
            raise ValueError(
                "an optimizer that shards, compresses or averages within a process set cannot be "
                "elastic state, since the set has no meaning once the number of ranks changes"
            )
        super().__init__(value)

    def sync(self) -> None:
        if not self._has_own_part():
            return functions.broadcast_optimizer_state(self.value, 0)
        functions.broadcast_optimizer_state(self.value, 0, process_set=self.value.process_set)
        _SnapshotHandler.save(self)  # This rank's own part may have come from rank 0 just now.

    def _export(self) -> tuple[Any, Any]:
        return _optimizers.export(self.value)

    def _load(self, common: Snapshot, own: Sequence[Snapshot]) -> None:
        by_rank = [snapshot.load(in_place=True) for snapshot in own]
        is_own_copy = any(snapshot is self._own for snapshot in own)
        _optimizers.restore(
            self.value, common.load(in_place=True), by_rank, is_own_copy=is_own_copy
        )

    def _has_own_part(self) -> bool:
        return _optimizers.has_own_part(self.value)


class SamplerStateHandler(_SnapshotHandler):
    def sync(self) -> None:
        self._load(broadcast_object(Snapshot.of(self.value.state_dict()), name="sampler"), [])

    def _load(self, common: Snapshot, own: Sequence[Snapshot]) -> None:
        super()._load(common, own)
        self.value._is_resuming = True


class ParameterHandler(_SnapshotHandler):
    """Restores a parameter in place, so that it stays the tensor that the optimizer has."""

    def sync(self) -> None:
        broadcast.broadcast_tensors("state", [("parameter", self.value)], 0, global_process_set)

    def _export(self) -> tuple[Any, Any]:
        return self.value.detach(), None

    def _load(self, common: Snapshot, own: Sequence[Snapshot]) -> None:
        self.value.detach().copy_(common.load(in_place=True))


class GeneratorHandler(_SnapshotHandler):
    def sync(self) -> None:
        """Do nothing, since a generator is each rank's own."""

    def _export(self) -> tuple[Any, Any]:
        return self.value.get_state(), None

    def _load(self, common: Snapshot, own: Sequence[Snapshot]) -> None:
        self.value.set_state(common.load())
