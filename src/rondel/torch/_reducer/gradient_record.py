"""Remembers how the reducer left an optimizer's gradients.

The program may clear, replace or change gradients without telling the optimizer. The record finds
that out from the tensors.
"""

from collections.abc import Sequence

from torch import Tensor

from rondel.torch._reducer.gradient_watch import GradientWatch
from rondel.torch._reducer.local_guard import LocalGradients
from rondel.torch._strategy.config import Config


class GradientRecord:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.local: LocalGradients | None = None
        """The gradients that a local pass has left, until they are reduced."""
        self.results: GradientWatch | None = None
        """The gradients as they were last reduced, until the next pass."""
        self._has_hidden_writes = False
        """True once the program has written past torch. From then on, each step has checksums."""

    def note_local(self, parameters: Sequence[Tensor], *, with_checksums: bool) -> None:
        self.forget_local()
        with_checksums |= self._has_hidden_writes
        self.local = LocalGradients(parameters, with_checksums=with_checksums)

    def note_results(self, parameters: Sequence[Tensor], *, with_checksums: bool) -> None:
        self.forget_results()
        with_checksums |= self._has_hidden_writes
        self.results = GradientWatch(parameters, with_checksums=with_checksums)

    def release_local(self) -> None:
        """Give the local gradients their plain class back, before Rondel works on them."""
        if self.local is not None:
            self.local.release()

    def forget_local(self) -> None:
        if self.local is not None:
            self.local.release()
            self._has_hidden_writes |= self.local.watch.has_hidden_writes
            self.local = None

    def forget_results(self) -> None:
        if self.results is not None:
            self._has_hidden_writes |= self.results.has_hidden_writes
            self.results = None

    def holds_results(self) -> bool:
        """Test whether some gradient is still the tensor that was reduced."""
        return self.results is not None and any(self.results.kept())

    def require_linear_use(self) -> None:
        if self.local is not None and (parameter := self.local.first_misused()) is not None:
            raise RuntimeError(
                f"the gradient of {self._config.names.get(id(parameter), 'a parameter')} was "
                "changed by the gradients' own values, as clipping does, before the ranks had "
                "averaged them. Call optimizer.synchronize() first."
            )
