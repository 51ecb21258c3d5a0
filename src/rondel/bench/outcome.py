"""The figures or the error with which a benchmark ends."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Outcome:
    """The figures of a benchmark that ran to its end, and what was wrong with its results."""

    figures: dict[str, Any]
    failure: str | None = None


class BenchError(Exception):
    """A failure that every rank raises together, so that one rank can report it."""


def times_of(figures: dict[str, Any]) -> dict[str, dict[int, float]]:
    """Return a collective's microseconds by contender and size, preferring the in-place form."""
    times: dict[str, dict[int, float]] = {}
    for row in figures["rows"]:
        if timed := row["in_place"] or row["out_of_place"]:
            times.setdefault(row["contender"], {})[row["size"]] = timed["time_us"]
    return times
