"""How a benchmark ends."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Outcome:
    """The figures of a benchmark that ran to its end, and what was wrong with its results."""

    figures: dict[str, Any]
    failure: str | None


class BenchError(Exception):
    """A failure that every rank raises together, so that one of them can report it."""
