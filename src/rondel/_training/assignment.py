"""Decides which tensors share a bucket. These are pure functions."""

import hashlib
import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from rondel import _checks

Groups = dict[int, int] | int | None
"""The option `groups` is a number of buckets, or the bucket for each parameter's id."""

MOST_TENSORS = 512
"""A launch looks at each tensor several times, and this many objects stay in the CPU's cache."""


def default_bucket_bytes(total_bytes: int) -> int:
    """Aim at eight buckets, so that most can start early, but keep each large enough to be fast."""
    return min(max(total_bytes // 8, 1 << 20), 25 << 20)


def tuned_bucket_bytes(total_bytes: int, tuned: int) -> int:
    """Follow a tuning, but keep two buckets: with one, nothing would overlap the backward pass."""
    return min(tuned, max(default_bucket_bytes(total_bytes), total_bytes // 2))


def checked_predivide_factor(given: float) -> float:
    if not (_checks.is_real(given) and math.isfinite(given) and given > 0):
        raise ValueError(f"gradient_predivide_factor must be above 0, but is {given!r}")
    return float(given)


def checked_groups(given: Any, num_groups: int, id_of: Callable[[Any], int | None]) -> Groups:
    """Check Horovod's two options. `id_of` gives None for anything but a parameter."""
    if num_groups != 0:
        warnings.warn("num_groups is deprecated: pass groups", DeprecationWarning, stacklevel=4)
        given = num_groups if given is None else given
    if given is None:
        return None
    if not isinstance(given, list | tuple):
        return _checks.count("groups, unless it is a list of lists of parameters,", given)
    numbers: dict[int, int] = {}
    for number, group in enumerate(given):
        is_list = isinstance(group, Iterable) and id_of(group) is None
        members: Iterable[Any] = group if is_list else [None]
        for parameter in members:
            if (key := id_of(parameter)) is None:
                raise ValueError(
                    f"groups must hold lists of parameters, but number {number} is none"
                )
            if key in numbers:
                raise ValueError(f"a parameter of shape {list(parameter.shape)} is twice in groups")
            numbers[key] = number
    return numbers


def signatures(model: Sequence[str], layout: object, count: int) -> list[list[str]]:
    """Return for each of `count` buckets the lines that the ranks must agree on.

    The first bucket lists the whole model, so that an error can name the first parameter that
    differs. The others hold its digest, so that none runs unless all can.
    """
    digest = hashlib.sha256(repr((model, layout)).encode()).hexdigest()[:16]
    return [[*(() if number else model), f"layout {digest}"] for number in range(count)]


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
