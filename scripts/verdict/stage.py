"""A stage is one command with a time limit, and what came of it."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from verdict import journal

LOGS = ("build.log", "tests.log", "benchmarks.log")
_MOST_LOG_BYTES = 1 << 19


@dataclass
class Stage:
    name: str
    command: Sequence[str]
    """The word JOURNAL, here or as a value of `variables`, stands for the journal's path."""
    limit: float
    log: str
    cores: int = 1
    _: KW_ONLY
    is_required: bool = True
    """A stage that is not required may run out of time without failing the verdict."""
    variables: Mapping[str, str] = field(default_factory=dict)

    outcome: str = "not run"
    reason: str = ""
    seconds: float = 0.0
    entries: list[dict[str, Any]] = field(default_factory=list)
    """The lines of JSON that the command left in its journal."""

    @property
    def has_failed(self) -> bool:
        return self.outcome == "failed" or (self.is_required and self.outcome != "passed")


class Running:
    """A stage's process and all that descend from it."""

    def __init__(self, stage: Stage, folder: Path, deadline: float) -> None:
        self.stage, self._started = stage, time.monotonic()
        self._deadline = min(deadline, self._started + stage.limit)
        # Launchers move their ranks to other sessions, but the ranks inherit this variable.
        self._mark = f"VERDICT_STAGE_{uuid.uuid4().hex}"
        self._output, self._journal = folder / self._mark, folder / f"{self._mark}.jsonl"
        path = str(self._journal)
        self._command = [path if word == "JOURNAL" else word for word in stage.command]
        variables = {k: path if v == "JOURNAL" else v for k, v in stage.variables.items()}
        with self._output.open("ab") as output:
            # With the shell in front, a missing program is a failure like any other.
            self._process = subprocess.Popen(
                ["sh", "-c", 'exec "$@"', "sh", *self._command],
                env=os.environ | variables | {self._mark: "1", "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def is_over(self) -> bool:
        return self._process.poll() is not None or time.monotonic() >= self._deadline

    def finish(self, results: Path) -> None:
        """Ends whatever still runs, fills in the stage, and adds its output to its log."""
        status, stage = self._process.poll(), self.stage
        self._kill()
        stage.seconds = time.monotonic() - self._started
        stage.entries = journal.read(self._journal)
        cases = journal.cases(stage.entries)
        outcomes = {outcome for outcome, _ in cases.values()}
        if status or "failed" in outcomes:
            stage.outcome = "failed"
            stage.reason = f"status {status}" if status else "a test failed"
        elif status is None:
            stage.outcome, stage.reason = "timed out", ""
        elif cases and "passed" not in outcomes:
            stage.outcome, stage.reason = "not run", "every test was skipped"
        else:
            stage.outcome, stage.reason = "passed", ""

        text = self._output.read_bytes()[-_MOST_LOG_BYTES:].decode(errors="replace")
        if status is None:  # pytest was stopped before it could print its failures
            text += "".join(f"\n--- {case}\n{why}" for case, (_, why) in cases.items() if why)
        with (results / stage.log).open("a") as log:
            log.write(f"===== {stage.name}: {stage.outcome}\n$ {shlex.join(self._command)}\n")
            log.write(f"{text}\n")

    def _kill(self) -> None:
        self._process.kill()
        # A process may fork as it is killed, and one that is stuck in the driver may never go.
        patience = time.monotonic() + 1
        while (marked := self._marked()) and time.monotonic() < patience:
            for pid in marked:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.02)
        self._process.poll()

    def _marked(self) -> list[int]:
        found = []
        for file in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if f"{self._mark}=1".encode() in file.read_bytes().split(b"\0"):
                    found.append(int(file.parent.name))
        return found
