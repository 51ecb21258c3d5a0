"""The autograd hooks that tell a reducer when each gradient is ready."""

import weakref
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from rondel.torch import _internals

_owners: "weakref.WeakValueDictionary[int, ParameterHooks]" = weakref.WeakValueDictionary()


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

    def __init__(
        self, on_gradient: Callable[[Tensor], None], reduce_local: Callable[[], None]
    ) -> None:
        self.reduce_local = reduce_local
        """Reduces this owner's local gradients, for another optimizer that is about to use them."""
        self.other_owners: list[weakref.ref[ParameterHooks]] = []
        """The owners of those parameters that this optimizer shares with newer ones."""
        self.changes = 0
        """Counts the hooks that were added or removed."""
        self._on_gradient = on_gradient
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
            elif owner is not self and (parameter.is_floating_point() or parameter.is_complex()):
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
        self.changes += 1

    def _release(self, key: int) -> None:
        self._handles.pop(key).remove()
        del _owners[key]
        self.changes += 1


def remove_all(handles: Iterable[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
