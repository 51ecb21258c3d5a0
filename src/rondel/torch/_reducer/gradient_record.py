"""Remembers how the reducer left an optimizer's gradients.

The program may clear, replace or change gradients without telling the optimizer. The record finds
that out from the tensors.
"""

import zlib
from collections.abc import Sequence

from torch import Tensor

from rondel.torch import _internals
from rondel.torch._reducer import grad_setter
from rondel.torch._reducer.gradient_watch import GradientWatch
from rondel.torch._reducer.local_guard import Guard, origin_of, release
from rondel.torch._strategy.config import Config

CLIPPED = (
    "changed by the gradients' own values, as clipping does, before the ranks had averaged them. "
    "Call optimizer.synchronize() first."
)


class GradientRecord:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.local: GradientWatch | None = None
        """The gradients that a local pass has left, or the program has assigned, until reduced."""
        self.results: GradientWatch | None = None
        """The gradients as they were last reduced, until the next pass."""
        self.factors: list[float] = []
        """The numbers by which local gradients were scaled after a look: see `local_guard`."""
        self._guard = Guard()
        self._has_hidden_writes = False
        """True once the program has written past torch. From then on, each step has checksums."""
        self._has_assigned = False
        grad_setter.want(self)

    def note_local(self, parameters: Sequence[Tensor], *, with_checksums: bool) -> None:
        self.forget_local()
        with_checksums |= self._has_hidden_writes
        self.local = GradientWatch(parameters, with_checksums=with_checksums)
        for parameter in parameters:
            self._guard.take(parameter.grad)

    def note_results(self, parameters: Sequence[Tensor], *, with_checksums: bool) -> None:
        self.forget_results()
        self._guard.close()  # Until now it has also followed copies of cleared gradients.
        self._guard = Guard()
        with_checksums |= self._has_hidden_writes
        self.results = GradientWatch(parameters, with_checksums=with_checksums)

    def note_assignment(self) -> None:
        """Follow assignments from now on, since the program makes them."""
        self._has_assigned = True
        grad_setter.want(self)

    def guard(self, gradient: Tensor) -> None:
        self._guard.take(gradient)

    def after_update(self) -> None:
        if not self._has_assigned:
            grad_setter.release(self)

    def release_local(self) -> None:
        """Give the local gradients their plain class back, before Rondel works on them."""
        for parameter in self.local.parameters if self.local else ():
            release(parameter.grad)

    def forget_local(self) -> None:
        if self.local is not None:
            self.release_local()
            self._has_hidden_writes |= self.local.has_hidden_writes
            self.local = None

    def forget_results(self) -> None:
        if self.results is not None:
            self._has_hidden_writes |= self.results.has_hidden_writes
            if self.results.has_unseen_assignments:
                self.note_assignment()
            self.results = None

    def holds_results(self) -> bool:
        """Test whether some gradient is still the tensor that was reduced."""
        return self.results is not None and any(self.results.kept())

    def require_linear_use(self) -> None:
        """Raise if a local gradient has been clipped, unless it has been cleared since."""
        for parameter in self.local.parameters if self.local else ():
            origin = origin_of(gradient := parameter.grad)
            if origin is None or gradient is None or not (origin.is_tainted or origin.factors):
                continue
            with _internals.plain_tensors():
                if not gradient.to_dense().any():
                    continue
            if origin.is_tainted:
                name = self._config.names.get(id(parameter), "a parameter")
                raise RuntimeError(f"the gradient of {name} was {CLIPPED}")
            self.factors += origin.factors
            origin.factors = ()

    def checksum_of_factors(self) -> int:
        """Return 0 if no gradient was scaled. A factor of 1 is the same as none."""
        factors = [factor for factor in self.factors if factor != 1]
        return zlib.crc32(repr(factors).encode()) + 1 if factors else 0
