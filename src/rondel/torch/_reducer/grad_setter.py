"""Tells a reducer when the program assigns to `parameter.grad`, and a follower when it reads that.

Wrapping that attribute slows down every use of it. So it is wrapped only until each optimizer's
first update, for good once a program is seen to assign gradients, and while there are followers.
"""

import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from rondel.torch import _internals
from rondel.torch._reducer import hooks


class Follower(Protocol):
    def before_read(self) -> None:
        """The program is about to get hold of a gradient."""

    def before_clear(self, parameter: Tensor) -> None: ...


_lock = threading.RLock()
_wanted_by: "weakref.WeakSet[object]" = weakref.WeakSet()
_followers: dict[Follower, dict[int, Tensor]] = {}
"""The parameters of each follower by their ids. Threads replace this dict, and never change it."""


class _Grad(_internals.WrappedAttribute):
    @_internals.not_traced
    def __get__(self, tensor: Any, _: object = None) -> Any:
        gradient = self.plain.__get__(tensor, Tensor)
        if _followers and gradient is not None:
            caller = sys._getframe(1)
            module = caller.f_globals.get("__name__", "")
            if not module.startswith("rondel.torch."):
                clears = caller.f_code.co_name == "zero_grad" and module.startswith("torch.")
                _tell_followers(tensor, clears=clears, reads=not clears)
        return gradient

    @_internals.not_traced
    def __set__(self, tensor: Tensor, value: Tensor | None) -> None:
        is_rondels = sys._getframe(1).f_globals.get("__name__", "").startswith("rondel.torch.")
        if is_rondels or (value is not None and value is self.plain.__get__(tensor)):
            return self.plain.__set__(tensor, value)
        _tell_followers(tensor, clears=True, reads=value is not None)
        if value is None or (owner := hooks.owner_of(id(tensor))) is None:
            return self.plain.__set__(tensor, value)
        with owner.assigning(tensor, value):
            self.plain.__set__(tensor, value)


def _tell_followers(tensor: Tensor, *, clears: bool, reads: bool) -> None:
    for follower, parameters in _followers.items():
        if clears and id(tensor) in parameters:
            follower.before_clear(tensor)
        if reads and id(tensor) in parameters:
            follower.before_read()


_attributes = _Grad("grad"), _Grad("_grad")
"""torch has two names for the gradient."""


def want(by: object) -> None:
    with _lock:
        _wanted_by.add(by)
        for attribute in _attributes:
            attribute.install()


def release(by: object) -> None:
    with _lock:
        _wanted_by.discard(by)
        for attribute in () if _wanted_by else _attributes:
            attribute.remove()


def follow(follower: Follower, parameters: Sequence[Tensor]) -> None:
    global _followers
    with _lock:
        _followers = _followers | {follower: {id(p): p for p in parameters}}
        want(follower)


def unfollow(follower: Follower) -> None:
    global _followers
    with _lock:
        _followers = {other: its for other, its in _followers.items() if other is not follower}
        release(follower)
