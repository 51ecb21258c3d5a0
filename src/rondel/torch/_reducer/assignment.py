"""Decides which tensors share a bucket. These are pure functions."""

from collections.abc import Hashable, Mapping, Sequence

MOST_TENSORS = 512
"""A launch looks at each tensor several times, and this many objects stay in the CPU's cache."""


def default_bucket_bytes(total_bytes: int) -> int:
    """Aim at eight buckets, so that most can start early, but keep each large enough to be fast."""
    return min(max(total_bytes // 8, 1 << 20), 25 << 20)


def group_numbers(keys: Sequence[int], groups: Mapping[int, int] | int | None) -> list[int | None]:
    """Return the bucket, if any, that the `groups` option prescribes for each parameter's id."""
    if isinstance(groups, int):
        return [index * groups // len(keys) for index in range(len(keys))]
    return [(groups or {}).get(key) for key in keys]


def plan(
    sizes: Sequence[int],
    kinds: Sequence[Hashable],
    bucket_bytes: int,
    groups: Sequence[int | None] | None = None,
) -> list[list[int]]:
    """Cut tensors, given in the order in which they become ready, into buckets of their indices.

    Only tensors of one kind and one group share a bucket. A bucket outside any group closes as soon
    as it holds `bucket_bytes`. The buckets are listed in the order in which they become complete.
    """
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for index, (size, kind) in enumerate(zip(sizes, kinds, strict=True)):
        group = groups[index] if groups else None
        members, held = filling.pop((kind, group), ([], 0))
        if not members:
            buckets.append(members)
        members.append(index)
        if (group is not None or held + size < bucket_bytes) and len(members) < MOST_TENSORS:
            filling[kind, group] = members, held + size
    return sorted(buckets, key=lambda members: members[-1])
