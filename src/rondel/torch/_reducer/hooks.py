"""The autograd hooks that tell a reducer when each gradient is ready."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from rondel.torch import _internals
from rondel.torch._strategy.config import Config

_owners: "weakref.WeakValueDictionary[int, ParameterHooks]" = weakref.WeakValueDictionary()
_taken: "weakref.WeakValueDictionary[int, dict]" = weakref.WeakValueDictionary()
"""The ids of the parameters that were given hooks, whose optimizer may have been dropped since.

Each entry lasts as long as the parameter's table of hooks. A weak reference to the parameter itself
would keep torch from swapping its contents in a cast.
"""


class Owner(Protocol):
    """What hooks and backward passes need of the reducer that owns a parameter."""

    config: Config
    hook: "GradientHook"
    no_sync_depth: int
    deferred_hooks: Any

    @property
    def co_reducers(self) -> Iterable["Owner"]: ...
    @property
    def is_in_pass(self) -> bool: ...
    def before_pass(self, outputs: Sequence[Any]) -> None: ...
    def before_accumulation(self, outputs: Sequence[Any]) -> None: ...
    def count_pass(self) -> None: ...
    def launch_after_pass(self) -> None: ...
    def end_pass(self) -> None: ...
    def after_pass(self) -> None: ...
    def before_use(self, parameters: Sequence[Tensor]) -> None: ...
    def make_whole(self) -> None: ...
    def trust_gradients(self) -> None: ...
    def before_other_update(self) -> None: ...
    def note_factors(self, factors: Sequence[float]) -> None: ...
    def assigning(self, parameter: Tensor, gradient: Tensor) -> AbstractContextManager: ...


def owner_of(key: int) -> Owner | None:
    """Return the reducer that averages the gradient of the parameter with this id."""
    return None if (hooks := _owners.get(key)) is None else hooks.owner()


def owners_of(parameters: Iterable[Tensor]) -> tuple[dict[Owner, list[Tensor]], list[Tensor]]:
    """Sort the parameters by their reducers, and return those that have none apart."""
    found: dict[Owner | None, list[Tensor]] = {}
    for parameter in parameters:
        found.setdefault(owner_of(id(parameter)), []).append(parameter)
    owners = sorted(filter(None, found), key=order_of)
    return {owner: found[owner] for owner in owners}, found.get(None, [])


def order_of(owner: Owner) -> tuple[int, int]:
    """Return a key that sorts reducers in the same way on all ranks."""
    return owner.config.process_set.process_set_id or 0, owner.config.number or 0


def any_was_taken(parameters: Iterable[Tensor]) -> bool:
    """Test whether a reducer has had one of the parameters, and has not been closed."""
    return not _taken.data.keys().isdisjoint(map(id, parameters))  # type: ignore[attr-defined]


class GradientHook:
    """The one hook of all of an optimizer's parameters. It runs with cold caches, so does little.

    Most gradients cannot complete a bucket, and take a fast path that only records them.
    """

    __slots__ = ("_fast_count", "_record", "_slow_path", "_stream", "_writers")

    def __init__(self, slow_path: Callable[[Tensor], None]) -> None:
        self._slow_path = slow_path
        self.take_fast_path(0)

    def take_fast_path(
        self,
        count: int,
        record: Callable[[Tensor], object] = id,
        writers: set[int] | None = None,
        stream: Callable[[], int] = int,
    ) -> None:
        """Only `record` the next `count` gradients, and on a GPU add their stream to `writers`."""
        self._fast_count, self._record, self._writers, self._stream = count, record, writers, stream

    @_internals.not_traced
    def on_gradient(self, parameter: Tensor) -> None:
        if self._fast_count > 0:
            self._fast_count -= 1
            self._record(parameter)
            if self._writers is not None:
                self._writers.add(self._stream())
        else:
            self._slow_path(parameter)


class ParameterHooks:
    """Registers one optimizer's hook. A parameter belongs to the newest optimizer that has it.

    Parameters keep their hooks alive, so the callbacks must not hold the optimizer or the model.
    """

    def __init__(self, owner: Owner, on_take: Callable[[Tensor], None]) -> None:
        self.owner = weakref.ref(owner)
        self.other_owners: list[weakref.ref[ParameterHooks]] = []
        """The owners of those parameters that this optimizer shares with newer ones."""
        self.changes = 0
        """Counts the hooks that were added or removed."""
        self._on_gradient, self._on_take = owner.hook.on_gradient, on_take
        self._handles: dict[int, RemovableHandle] = {}
        self._known: dict[int, Tensor] = {}
        self._model_only: set[int] = set()
        weakref.finalize(self, remove_all, self._handles.values())

    def watch(self, parameters: Sequence[Tensor], model_only: Sequence[Tensor] = ()) -> None:
        """Take over the parameters that are new or have no owner, and release those that are gone.

        The `model_only` parameters are only the model's, so any optimizer that has one keeps it.
        """
        known = self._known.keys() - (self._model_only & set(map(id, parameters)))
        self._known = {id(p): p for p in (*parameters, *model_only)}
        self._model_only = set(map(id, model_only))
        for key in self._handles.keys() - self._known.keys():
            self._release(key)
        others = {}
        for key, parameter in self._known.items():
            owner = _owners.get(key)
            if owner is not None and key in self._model_only:
                if owner is not self and key not in known and key in owner._model_only:
                    owner._release(key)
                    self._take(parameter)
            elif owner is not None and owner is not self and key in known:
                others[id(owner)] = weakref.ref(owner)
            elif owner is not self and _can_train(parameter):
                if owner is not None:
                    owner._release(key)
                self._take(parameter)
        self.other_owners = list(others.values())
        for key in self._handles:
            _internals.attach_hooks_again(self._known[key])

    def owns(self, parameter: Tensor) -> bool:
        return id(parameter) in self._handles

    def _take(self, parameter: Tensor) -> None:
        # A frozen parameter refuses new hooks but keeps old ones, so it is ready to be unfrozen.
        requires_grad = parameter.requires_grad
        parameter.requires_grad_()
        handle = parameter.register_post_accumulate_grad_hook(self._on_gradient)
        parameter.requires_grad_(requires_grad)
        self._handles[id(parameter)] = handle
        _owners[id(parameter)] = self
        _taken[id(parameter)] = _internals.hook_tables(parameter)[1]
        self._on_take(parameter)
        self.changes += 1

    def _release(self, key: int) -> None:
        self._handles.pop(key).remove()
        del _owners[key]
        _taken.pop(key, None)
        self.changes += 1


def _can_train(parameter: Tensor) -> bool:
    has_gradients = parameter.is_floating_point() or parameter.is_complex()
    return has_gradients and not parameter.is_inference()


def remove_all(handles: Iterable[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
