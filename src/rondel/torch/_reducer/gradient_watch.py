"""Counts what the program writes into gradients, at little cost to a loop that writes nothing.

torch gives each tensor a version, which an operation in place raises. `tensor.data` has a version
of its own, so Rondel wraps that attribute and keeps the aliases that it hands out for a gradient.
Only a checksum shows a write that bypasses torch, as through NumPy.
"""

import contextlib
import functools
import operator
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rondel.torch import _internals
from rondel.torch._reducer.sharded_grad import ShardedGrad, has_values
from rondel.torch._strategy import checksums

_GRAD = operator.attrgetter("grad")
_MISSING = torch.empty(0, device="cpu")
"""Stands for a gradient that is None, so that whole lists can be compared in native code."""
_uses_of_data = 0


class _Reference(weakref.ref):
    __slots__ = ("aliases",)
    aliases: "_Aliases"


class _Aliases:
    """The results of `gradient.data`. They go with the gradient, whose memory they use."""

    def __init__(self, gradient: Tensor) -> None:
        self.tensors: list[tuple[Tensor, _Reference]] = []
        self.assignments = 0
        self._release = weakref.ref(gradient, functools.partial(_clear, self.tensors))

    def writes(self) -> int:
        references = (reference for _, reference in self.tensors)
        direct = sum(_internals.version(alias) for alias, _ in self.tensors)
        return self.assignments + direct + sum(map(_writes_through_data, references))


def _clear(tensors: list, _: object) -> None:
    tensors.clear()


def _writes_through_data(reference: _Reference) -> int:
    return reference.aliases.writes() if hasattr(reference, "aliases") else 0


class GradientWatch:
    """Remembers the parameters' gradients as they are now, and keeps none of them alive."""

    def __init__(self, parameters: Sequence[Tensor], *, with_checksums: bool = False) -> None:
        self.parameters = parameters
        gradients = self._gradients()
        self._references = list(map(_Reference, gradients))
        with _internals.plain_tensors():
            self._versions = list(_internals.versions(gradients))
        self._checksums: list[int] | None = None
        if with_checksums:
            self.take_checksums()
        self._uses_of_data = _uses_of_data
        self._earlier: dict[int, int] = {}
        """The writes into each gradient up to its last assignment, if that was seen."""
        self.has_unseen_assignments = False
        self.has_hidden_writes = False
        """True if a checksum has shown a write that no version shows."""

    def take_checksums(self) -> None:
        with _internals.plain_tensors():
            self._checksums = list(map(_checksum, self._gradients()))

    @contextlib.contextmanager
    def assigning(self, index: int) -> Iterator[None]:
        """Count an assignment, so that the writes before it and after it count too."""
        count = 0 if self.parameters[index].grad is None else self.writes([index])[0]
        yield
        gradient = self.parameters[index].grad
        self._earlier[index], self._references[index] = count + 1, _Reference(gradient)
        with _internals.plain_tensors():
            self._versions[index] = _internals.version(gradient)  # type: ignore[arg-type]

    def kept(self) -> list[bool]:
        """Say for each gradient that exists whether it is the tensor that was there at first."""
        pairs = enumerate(zip(self._gradients(), self._references, strict=True))
        return [
            reference() is now and index not in self._earlier
            for index, (now, reference) in pairs
            if now is not _MISSING
        ]

    def are_gone(self) -> bool:
        """Test whether there were gradients, and all of them have been freed."""
        left = [g for g in map(_Reference.__call__, self._references) if g is not _MISSING]
        return bool(left) and all(gradient is None for gradient in left)

    def is_changed(self) -> bool:
        gradients = self._gradients()
        if self._earlier or not all(
            map(operator.is_, gradients, map(_Reference.__call__, self._references))
        ):
            return True
        with _internals.plain_tensors():
            if list(_internals.versions(gradients)) != self._versions:
                return True
        may_be_hidden = self._checksums is not None or self._uses_of_data != _uses_of_data
        return may_be_hidden and any(self.writes())

    def writes(self, indices: Iterable[int] | None = None) -> list[int]:
        """Count the writes into each gradient. Assigning a new tensor, or None, counts as one."""
        with _internals.plain_tensors():
            return list(
                map(self._writes, range(len(self._versions)) if indices is None else indices)
            )

    def were_cleared(self) -> bool:
        """Detect the `zero_grad()` of a model, which calls no hook, with or without its None."""
        had = [i for i, reference in enumerate(self._references) if reference() is not _MISSING]
        if not had or not all(self.writes(had)):
            return False
        with _internals.plain_tensors():
            return not any(map(has_values, self._gradients()))

    def _gradients(self) -> list[Tensor]:
        return [_MISSING if g is None else g for g in map(_GRAD, self.parameters)]

    def _writes(self, index: int) -> int:
        reference, gradient = self._references[index], self.parameters[index].grad
        if reference() is not (_MISSING if gradient is None else gradient):
            self.has_unseen_assignments |= gradient is not None
            return self._earlier.get(index, 0) + 1
        if gradient is None:
            return 0
        count = self._earlier.get(index, 0) + _internals.version(gradient) - self._versions[index]
        count += _writes_through_data(reference)
        if not count and self._checksums and self._checksums[index] != _checksum(gradient):
            self.has_hidden_writes, count = True, 1
        return count


def _checksum(gradient: Tensor) -> int:
    """A gradient on a GPU has no checksum, since the host would have to wait for it."""
    return (
        0 if gradient.is_cuda or isinstance(gradient, ShardedGrad) else checksums.on_cpu(gradient)
    )


def _aliases_of(tensor: Tensor) -> list[_Aliases]:
    global _uses_of_data
    found = []
    for reference in weakref.getweakrefs(tensor):
        if type(reference) is _Reference:
            if not hasattr(reference, "aliases"):
                reference.aliases = _Aliases(tensor)
            found.append(reference.aliases)
            _uses_of_data += 1
    return found


class _Data(_internals.WrappedAttribute):
    @_internals.not_traced
    def __get__(self, tensor: Tensor | None, _: object = None) -> Any:
        alias = self.plain.__get__(tensor, Tensor)
        if tensor is not None:
            with _internals.plain_tensors():
                for aliases in _aliases_of(_internals.base_of(tensor)) or _aliases_of(tensor):
                    aliases.tensors.append((alias, _Reference(alias)))
        return alias

    @_internals.not_traced
    def __set__(self, tensor: Tensor, value: Tensor) -> None:
        self.plain.__set__(tensor, value)
        for aliases in _aliases_of(tensor):
            aliases.assignments += 1


install = _Data("data").install
