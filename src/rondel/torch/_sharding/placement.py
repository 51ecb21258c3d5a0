"""Shares out parameters among ranks, so that each has about as many elements to update."""

import heapq
from collections.abc import Sequence

from rondel.torch._state.reshard import Rows

Owners = dict[int, Rows]
"""The rows of one parameter, by the group rank that owns them."""

_LARGE, _SLACK = 1 / 4, 1 / 64  # Both are fractions of a rank's share.
PIECE = 1 << 16
"""A piece of this many elements is worth a copy and a kernel of its own."""


def place(
    tensors: Sequence[tuple[int, int, bool]], loads: list[int], *, spreads: bool = False
) -> list[Owners]:
    """Return the owners of each tensor, and add its elements to the ranks' `loads`.

    A tensor is given as its number of elements, its number of rows, and whether it may be cut.
    With `spreads`, those with several pieces' worth are spread over the ranks in their order, so
    that each bucket has about as much for each rank. The others go whole, largest first, to the
    rank with the least load. Last, the large ones that may be cut fill each rank up to its share.
    """
    share = (sum(loads) + sum(size for size, _, _ in tensors)) / len(loads)
    least = sorted((load, rank) for rank, load in enumerate(loads))
    owners: list[Owners] = [{} for _ in tensors]
    for index, (size, rows, may_cut) in enumerate(tensors):
        if spreads and may_cut and size >= 2 * PIECE and _LARGE * share >= 2 * PIECE:
            pieces = min(len(loads), rows, size // PIECE)
            ranks = [heapq.heappop(least)[1] for _ in range(pieces)]
            counts = {rank: rows // pieces + (n < rows % pieces) for n, rank in enumerate(ranks)}
            start = 0
            for rank in sorted(ranks):
                owners[index][rank] = Rows(start, start := start + counts[rank])
                loads[rank] += counts[rank] * size // rows
                heapq.heappush(least, (loads[rank], rank))
    is_split = [may_cut and size > _LARGE * share for size, _, may_cut in tensors]
    rest = [index for index, its in enumerate(owners) if not its]
    for index in sorted(rest, key=lambda i: (is_split[i], -tensors[i][0])):
        size, rows, _ = tensors[index]
        start, served = 0, []
        while start < rows:
            load, rank = heapq.heappop(least)
            count, room = rows - start, share - load
            if is_split[index] and least and count * size / rows > room + _SLACK * share:
                count = min(count, max(1, round(room * rows / size)))
            owners[index][rank] = Rows(start, start + count)
            start += count
            loads[rank] += count * size // rows
            served.append((loads[rank], rank))
        for entry in served:
            heapq.heappush(least, entry)
    return owners
