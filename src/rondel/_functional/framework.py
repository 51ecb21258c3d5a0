"""The seam between the shared logic and one framework. `rondel._frameworks` implements it."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rondel import _core
from rondel._arrays.adapter import Array
from rondel._functional.call import Call
from rondel._training.host_pool import Allocator


class Flat(NamedTuple):
    """The arrays of a nested structure, with a name for each and the way back."""

    paths: tuple[str, ...]
    arrays: list[Array]
    rebuild: Callable[[list[Array]], Any]


class Form(NamedTuple):
    """What is known of an array while it is traced. An unknown length is None."""

    dtype: str
    item_bytes: int
    shape: tuple[int | None, ...]


class Framework(abc.ABC):
    default_name: str | None = None
    """The name of a call that the program has not named."""

    @abc.abstractmethod
    def flatten(self, structure: Any) -> Flat: ...

    @abc.abstractmethod
    def tensor(self, value: Any) -> Array:
        """Convert a variable, a NumPy array or a number."""

    @abc.abstractmethod
    def form(self, array: Any) -> Form:
        """Describe an array or a variable."""

    @abc.abstractmethod
    def cast(self, array: Array, dtype: str) -> Array: ...

    @abc.abstractmethod
    def apply(self, call: Call, arrays: Sequence[Array]) -> list[Array]:
        """Return the call's results, with derivatives. Calls run in the program's order."""

    @abc.abstractmethod
    def checksums(
        self, values: Sequence[Any], when: Callable[[], bool], use: Callable[[list[int]], None]
    ) -> None:
        """Call `when` each time the step gets here, and if so `use` with the values' checksums."""

    def site(self) -> str | None:
        """Return the user's line that is being run or traced."""
        return _core.call_site()

    def variable(self, value: Any) -> Any:
        """Return the object that stands for a variable whoever wraps it, or None for a constant."""
        return value

    def reduce_gradients(
        self, call: Call, gradients: Sequence[Array], variables: Sequence[Any]
    ) -> list[Array]:
        return self.apply(call, gradients)

    def send_after(self, gradients: Sequence[Array]) -> None:  # noqa: B027
        """Let the next call wait for these gradients, if that makes the compiled step faster."""

    def host_allocator(self) -> Allocator | None:
        """Return the allocator that the host pool should serve while a replica trains."""
        return None

    def is_exporting(self) -> bool:
        """Return whether the trace is for a file, which can hold no callback."""
        return False

    def decides_at_each_step(self) -> bool:
        """Return whether the program runs now, and so could lack other gradients at each step."""
        return False

    def outside_compiler(self, function: Callable) -> Callable:
        """Keep a compiler that reads Python, as torch's does, from tracing the function."""
        return function

    def zeros(self, like: Any, *, is_sparse: bool) -> Array:
        """Return the gradient that stands in for a missing one, if `decides_at_each_step`."""
        raise NotImplementedError

    def divide(self, array: Array, count: int) -> Array:
        return array / count

    def is_sparse(self, array: Array) -> bool:
        return False

    def densify(self, array: Array) -> Array:
        return array

    def reduce_sparse(self, call: Call, array: Array) -> Array:
        raise TypeError(f"{type(self).__name__} has no sparse gradients")
