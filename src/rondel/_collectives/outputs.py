"""A collective's result goes into a new array, or into the one that the caller passed as `out`."""

from collections.abc import Sequence
from typing import NoReturn

from rondel import _core
from rondel._arrays.adapter import Array, ArrayAdapter, adapter_of
from rondel._errors import MismatchError


class Output:
    """The core writes into `dense`. `deliver` then makes the caller's result of it."""

    __slots__ = ("_adapter", "_array", "_out", "dense")

    def __init__(
        self,
        adapter: ArrayAdapter,
        array: Array,
        source: Array,
        shape: Sequence[int],
        out: Array | None,
        *,
        any_rows: bool = False,
        shift: int | None = 0,
    ) -> None:
        """`source` is the dense form of the input `array`.

        With `any_rows`, the first dimension of `shape` is only a guess. The core can work in place
        if the output begins `shift` bytes after the input. Any other overlap costs a copy.
        """
        self._adapter, self._array, self._out = adapter, array, out
        if out is None:
            self.dense = adapter.empty(source, shape)
            return
        self.dense = dense = checked(adapter, source, shape, out, any_rows=any_rows)
        distance = adapter.address(dense) - adapter.address(source)
        if distance != shift and -dense.nbytes < distance < source.nbytes:
            self.dense = adapter.empty(dense, None)

    def deliver(self) -> Array:
        if self._out is None:
            return self._adapter.result(self._array, self.dense)
        if self.dense is not self._out:
            self._adapter.store(self._out, self.dense)
        return self._out

    def deliver_rows(self, operation: _core.Handle, ranks: Sequence[int]) -> Array:
        """The rows that came are in `dense`, unless its length was wrong."""
        total, (room, *row) = sum(operation.rows), self.dense.shape
        if total != room:
            if self._out is not None:
                refuse_rows(self.dense, operation.rows, ranks)
            self.dense = self._adapter.empty(self.dense, (total, *row))
            operation.copy_result(self._adapter.address(self.dense))
        return self.deliver()


def checked(
    adapter: ArrayAdapter, source: Array, shape: Sequence[int], out: Array, *, any_rows: bool
) -> Array:
    """Return the dense form of `out`, or raise if it cannot hold the result."""
    if adapter_of(out) is not adapter:
        raise TypeError(f"out must be an array of the input's kind, not a {type(out).__name__}")
    dense = adapter.dense(out, writes=True)
    if (adapter.stream(dense) is None) != (adapter.stream(source) is None):
        raise ValueError("out must be on the input's device")
    wanted = [*dense.shape[:1], *shape[1:]] if any_rows and dense.shape else list(shape)
    if (dense.dtype, list(dense.shape)) != (source.dtype, wanted):
        have, need = (adapter.element(array.dtype)[0] for array in (dense, source))
        raise ValueError(f"out is {have} {list(dense.shape)}, but the result is {need} {wanted}")
    return dense


def refuse_rows(out: Array, rows: Sequence[int], ranks: Sequence[int]) -> NoReturn:
    raise MismatchError(
        f"out has {out.shape[0]} rows, but {sum(rows)} came: {_by_sender(rows, ranks)}."
        "\nGive out as many rows as the ranks send, or leave it out."
    )


def _by_sender(rows: Sequence[int], ranks: Sequence[int]) -> str:
    senders: dict[int, list[int]] = {}
    for count, rank in zip(rows, ranks, strict=True):
        senders.setdefault(count, []).append(rank)
    parts = [f"{count} from {_core.rank_list(who)}" for count, who in senders.items() if count]
    return ", ".join(parts[:6]) or "none"
