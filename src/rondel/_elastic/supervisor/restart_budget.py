"""Tells a job that is unlucky from one that will never finish."""

from collections import Counter

from rondel._elastic.supervisor.exit_cause import Cause

_MOST_WITH_NO_PROGRESS = {Cause.CRASHED: 3, Cause.KILLED: 100}
_MOST_ALIKE = {Cause.CRASHED: 10, Cause.KILLED: 100}
"""A loop that starts its epoch again commits on its way to the same fault, as if progressing."""


class Strikes:
    def __init__(self) -> None:
        self._idle: Counter[Cause] = Counter()
        self._alike: Counter[Cause] = Counter()
        self._commits = 0

    def add(self, cause: Cause, commits: int) -> str:
        """For a launch that has failed after so many commits. Returns why to give up, if at all."""
        if commits > 1:  # a program may commit once at its start, and get no further
            self._idle.clear()
        if abs(commits - self._commits) > 1:
            self._alike.clear()
        self._commits = commits
        self._idle[cause] += 1
        self._alike[cause] += 1
        if self._idle[cause] >= _MOST_WITH_NO_PROGRESS[cause]:
            return f"That is {self._idle[cause]} failures with no progress between"
        if self._alike[cause] >= _MOST_ALIKE[cause]:
            return f"That is {self._alike[cause]} failures, each as soon after its launch"
        return ""
