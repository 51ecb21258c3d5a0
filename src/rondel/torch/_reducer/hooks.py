"""Watches an optimizer's parameters: which there are, and when each gets a gradient."""

import weakref
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from rondel.torch import _internals

_owners: "weakref.WeakValueDictionary[int, Hooks]" = weakref.WeakValueDictionary()


class Listener:
    """The hook of all of an optimizer's parameters. It runs with cold caches, so it does little.

    It passes a gradient to `attend`, unless it has been told that the next few can only be noted.
    """

    __slots__ = ("_attend", "_note", "_quiet", "_stream", "_writers")

    def __init__(self, attend: Callable[[Tensor], None]) -> None:
        self._attend = attend
        self.only_note(0)

    def only_note(
        self,
        count: int,
        note: Callable[[Tensor], object] = id,
        writers: set[int] | None = None,
        stream: Callable[[], int] = int,
    ) -> None:
        """On a GPU, `writers` gets the `stream` on which each of those gradients is made."""
        self._note, self._quiet, self._writers, self._stream = note, count, writers, stream

    @_internals.not_traced
    def hear(self, parameter: Tensor) -> None:
        if self._quiet > 0:
            self._quiet -= 1
            self._note(parameter)
            if self._writers is not None:
                self._writers.add(self._stream())
        else:
            self._attend(parameter)


class Hooks:
    """A parameter's gradient is reduced once, for the newest optimizer that has it.

    Parameters hold their hooks, so `on_gradient` must not hold the optimizer or the model.
    """

    def __init__(self, on_gradient: Callable[[Tensor], None], flush: Callable[[], None]) -> None:
        self.flush = flush
        """Reduces what has not been reduced, for another optimizer that is about to step."""
        self.changes = 0
        """Grows whenever the set of watched parameters does, or shrinks."""
        self._on_gradient = on_gradient
        self._handles: dict[int, RemovableHandle] = {}
        self._known: dict[int, Tensor] = {}
        self._spare: set[int] = set()
        self._others: list[weakref.ref[Hooks]] = []
        weakref.finalize(self, remove_all, self._handles.values())

    def watch(self, parameters: Sequence[Tensor], spare: Sequence[Tensor] = ()) -> None:
        """Takes over parameters that are new to it or have no owner, and lets go of the absent.

        The `spare` ones are not its optimizer's, so it leaves them to any optimizer that has them.
        """
        known = self._known.keys() - (self._spare & set(map(id, parameters)))
        self._known = {id(p): p for p in (*parameters, *spare)}
        self._spare = set(map(id, spare))
        for key in self._handles.keys() - self._known.keys():
            self._release(key)
        others = {}
        for key, parameter in self._known.items():
            owner = _owners.get(key)
            if owner is not None and key in self._spare:
                if owner is not self and key not in known and key in owner._spare:
                    owner._release(key)
                    self._take(parameter)
            elif owner is not None and owner is not self and key in known:
                others[id(owner)] = weakref.ref(owner)
            elif owner is not self and (parameter.is_floating_point() or parameter.is_complex()):
                if owner is not None:
                    owner._release(key)
                self._take(parameter)
        self._others = list(others.values())
        for key in self._handles:
            _internals.attach_hooks_again(self._known[key])

    def owns(self, parameter: Tensor) -> bool:
        return id(parameter) in self._handles

    def others(self) -> list["Hooks"]:
        """Who owns the rest of its parameters."""
        return [owner for reference in self._others if (owner := reference()) is not None]

    def shares(self) -> bool:
        return bool(self._others)

    def _take(self, parameter: Tensor) -> None:
        # A frozen parameter refuses new hooks but keeps old ones, so it is ready for being thawed.
        trains = parameter.requires_grad
        parameter.requires_grad_(True)
        handle = parameter.register_post_accumulate_grad_hook(self._on_gradient)
        parameter.requires_grad_(trains)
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
