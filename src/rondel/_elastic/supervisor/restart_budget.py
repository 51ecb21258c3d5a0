"""Tells a job that is unlucky from one that will never finish."""

from collections import Counter

from rondel._elastic.supervisor.exit_cause import ExitCause

_MAX_WITHOUT_PROGRESS = {ExitCause.CRASHED: 3, ExitCause.KILLED: 100}
_MAX_ALIKE = {ExitCause.CRASHED: 10, ExitCause.KILLED: 100}
"""A loop that starts its epoch again commits on its way to the same fault, as if progressing."""


class RestartBudget:
    def __init__(self) -> None:
        self._without_progress: Counter[ExitCause] = Counter()
        self._alike: Counter[ExitCause] = Counter()
        self._commits = 0

    def spend(self, cause: ExitCause, commits: int) -> str:
        """Count an attempt that failed after so many commits. Return any reason to give up."""
        if commits > 1:  # A program may commit once at its start, and get no further.
            self._without_progress.clear()
        if abs(commits - self._commits) > 1:
            self._alike.clear()
        self._commits = commits
        self._without_progress[cause] += 1
        self._alike[cause] += 1
        if self._without_progress[cause] >= _MAX_WITHOUT_PROGRESS[cause]:
            return f"That is {self._without_progress[cause]} failures with no progress between"
        if self._alike[cause] >= _MAX_ALIKE[cause]:
            return f"That is {self._alike[cause]} failures, each as soon after its launch"
        return ""
