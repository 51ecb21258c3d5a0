"""Shares out parameters among ranks, so that each has about as many elements to update."""

import heapq
from collections.abc import Sequence

from rondel.torch._state.reshard import Rows

Owners = dict[int, Rows]
"""The rows of one parameter, by the group rank that owns them."""

_LARGE, _SLACK = 1 / 4, 1 / 64  # Both are fractions of a rank's share.


def place(tensors: Sequence[tuple[int, int, bool]], loads: list[int]) -> list[Owners]:
    """Return the owners of each tensor, and add its elements to the ranks' `loads`.

    A tensor is given as its number of elements, its number of rows, and whether it may be cut.
    Whole tensors go, largest first, to the rank with the least load. Then the large ones that may
    be cut fill each rank up to its share. So there are fewer cuts than ranks.
    """
    share = (sum(loads) + sum(size for size, _, _ in tensors)) / len(loads)
    is_split = [may_cut and size > _LARGE * share for size, _, may_cut in tensors]
    least = sorted((load, rank) for rank, load in enumerate(loads))
    owners: list[Owners] = [{} for _ in tensors]
    for index in sorted(range(len(tensors)), key=lambda i: (is_split[i], -tensors[i][0])):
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
