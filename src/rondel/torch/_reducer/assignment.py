"""Which gradients travel together. A bucket is a list of tensors, not a buffer."""

from collections.abc import Hashable, Sequence

MOST_TENSORS = 512
"""So that their objects stay in cache through the several looks that a launch takes at each."""


def default_bucket_bytes(total_bytes: int) -> int:
    """About eight buckets, so that most can start early; but each large enough to be efficient."""
    return min(max(total_bytes // 8, 1 << 20), 25 << 20)


def plan(sizes: Sequence[int], kinds: Sequence[Hashable], bucket_bytes: int) -> list[list[int]]:
    """Cuts tensors, given in the order in which they become ready, into buckets of their indices.

    Only tensors of one kind share a bucket. A bucket closes as soon as it holds `bucket_bytes`, and
    buckets are listed in the order in which they become complete.
    """
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for index, (size, kind) in enumerate(zip(sizes, kinds, strict=True)):
        members, held = filling.pop(kind, ([], 0))
        if not members:
            buckets.append(members)
        members.append(index)
        if held + size < bucket_bytes and len(members) < MOST_TENSORS:
            filling[kind] = members, held + size
    return sorted(buckets, key=lambda members: members[-1])
