"""Compares the ranks' replicas before a commit and at the end of the job, for any framework.

A front end registers a `Replica` for each optimizer that has trained. Only checksums travel.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

from rondel import _core
from rondel._errors import MismatchError


class Fingerprint(NamedTuple):
    """For each tensor of a replica, a number for its dtype, shape and device, and its checksum."""

    forms: list[int]
    checksums: list[int]


class Replica(Protocol):
    title: str
    names: Sequence[str]

    def fingerprints(self, *, at_end: bool) -> list[Fingerprint]:
        """Return the replica's fingerprint, or none if it may differ from the others.

        With `at_end`, one from the end of training may come first. Either may prove it equal.
        """


Fingerprints = dict[Hashable, list[Fingerprint]]

REMEDY = (
    "Call broadcast_parameters(model.state_dict(), root_rank=0) after you build, load or extend "
    "the model, or use distribute(). If you did, look for code that changes weights on some ranks "
    "only. If they differ on purpose, pass them to mark_local() before you wrap the optimizer."
)


def collect(replicas: Mapping[Hashable, Replica], *, at_end: bool) -> Fingerprints:
    found = {key: replica.fingerprints(at_end=at_end) for key, replica in list(replicas.items())}
    return {key: fingerprints for key, fingerprints in found.items() if fingerprints}


def first_difference(
    by_rank: Mapping[int, Fingerprint], *, is_strict: bool = False
) -> tuple[int, str] | None:
    """Return the index of the first tensor that differs, and the ranks that it differs between.

    A tensor that one rank has cast or moved, as for an export, counts only with `is_strict`.
    """
    first = next(iter(by_rank.values()))
    if all(fingerprint == first for fingerprint in by_rank.values()):
        return None
    for index in range(max(len(fingerprint.forms) for fingerprint in by_rank.values())):
        at = slice(index, index + 1)
        if odd := [
            rank
            for rank, (forms, checksums) in by_rank.items()
            if (checksums[at] != first.checksums[at] if forms[at] == first.forms[at] else is_strict)
        ]:
            return index, f"rank {min(by_rank)} and {_core.rank_list(odd)}"
    return None


def require_equal(
    replicas: Mapping[Hashable, Replica], everyone: Mapping[int, Fingerprints], when: str
) -> None:
    """Raise if one of this rank's replicas differs from another rank's."""
    for key, replica in list(replicas.items()):
        by_rank = {rank: found[key] for rank, found in everyone.items() if key in found}
        if len(by_rank) < 2:
            continue
        earliest, latest = (
            first_difference({rank: its[position] for rank, its in by_rank.items()})
            for position in (0, -1)
        )
        if earliest and latest:
            index, who = earliest
            raise MismatchError(
                f"{replica.names[index]} of {replica.title} differs between {who}, {when}. {REMEDY}"
            )
