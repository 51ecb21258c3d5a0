"""Tells a reducer when the program assigns a tensor to `parameter.grad`.

Wrapping that attribute slows down every use of it. So it is wrapped only until each optimizer's
first update, and for good once a program is seen to assign gradients.
"""

import sys
import weakref

from torch import Tensor

from rondel.torch import _internals
from rondel.torch._reducer import hooks

_wanted_by: "weakref.WeakSet[object]" = weakref.WeakSet()


class _Grad(_internals.WrappedAttribute):
    @_internals.not_traced
    def __set__(self, tensor: Tensor, value: Tensor | None) -> None:
        owner = None if value is None else hooks.owner_of(id(tensor))
        is_rondels = sys._getframe(1).f_globals.get("__name__", "").startswith("rondel.torch.")
        if owner is None or value is None or is_rondels or value is self.plain.__get__(tensor):
            return self.plain.__set__(tensor, value)
        with owner.assigning(tensor, value):
            self.plain.__set__(tensor, value)


_grad = _Grad("grad")


def want(by: object) -> None:
    _wanted_by.add(by)
    _grad.install()


def release(by: object) -> None:
    _wanted_by.discard(by)
    if not _wanted_by:
        _grad.remove()
