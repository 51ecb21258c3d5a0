"""The folder that holds an elastic job's commits: its lock, its record, and its removal.

Without `--state-dir`, the folder has one random name in each host's temporary folder. A job that
does not finish leaves a record of the hosts in the launcher's copy, for `--resume`.
"""

import contextlib
import json
import os
import secrets
import shlex
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from rondel._elastic.commits.files import JOB_LOCK, make_private, refusal
from rondel._elastic.supervisor.host_probe import HostProber
from rondel._elastic.supervisor.options import ElasticOptions
from rondel._elastic.supervisor.pool import HostPool
from rondel._reporting import supervision
from rondel._storage.lock import Held, Lock
from rondel.launch.hosts import abbreviate
from rondel.launch.output import say

_RECORD = "job.json"
_HAS_COMMITS = 86
"""`_REMOVE` exits with this status on a host whose folder has files that match `spared`."""
_REMOVE = f"""
import pathlib, shutil, sys, tempfile
spared, *paths = sys.argv[1:]
paths = [pathlib.Path(path) for path in paths]
paths.append(tempfile.gettempdir() / pathlib.Path(paths[0].name))
kept = [path for path in paths if spared and any(path.glob(spared))]
for path in set(paths) - set(kept):
    shutil.rmtree(path, ignore_errors=True)
sys.exit({_HAS_COMMITS} if kept else 0)
"""


class JobFolder:
    def __init__(self, options: ElasticOptions, pool: HostPool) -> None:
        self._options, self._pool = options, pool
        new = Path(tempfile.gettempdir(), f"rondel-{secrets.token_hex(8)}")
        self._default = Path(options.resume or new)
        self.path = options.state_dir or str(self._default)
        self._remote_paths: set[str] = set()
        self.hosts: set[str] = set()
        """These hosts may have the folder."""

    def lock(self) -> Callable[[], None]:
        """Keep other jobs out, also between two attempts. Return the function that unlocks."""
        lock = Lock((commits := Path(self.path, "commits")) / JOB_LOCK)
        try:
            make_private(commits)
            lock.acquire()
        except Held as held:
            raise ValueError(refusal(commits, held)) from None
        except OSError as error:
            raise ValueError(f"cannot use the state directory {self.path}: {error}") from None
        return lock.release

    def variables(self) -> dict[str, str]:
        """Return the variables that tell the ranks where the commits are, and which is the last."""
        earlier = [f"{path}/commits" for path in self._paths()] if self._options.resume else []
        last = self._pool.last_commits
        return ({supervision.STATE_DIR: self.path} if self._options.state_dir else {}) | {
            supervision.JOB: f"{self._default.name}/commits",
            supervision.RESUMED: json.dumps(earlier),
            supervision.COUNTED: " ".join(f"{state}:{last[state].number}" for state in last),
        }

    def note_path(self, path: Path) -> None:
        """Remember where another host has the folder."""
        if path.name == self._default.name:
            self._remote_paths.add(str(path))

    def read_record(self) -> None:
        """A launcher that was killed has left no record, and the commits do not depend on one."""
        make_private(self._default)  # Another user's record could name any host.
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads((self._default / _RECORD).read_text())
            for path in record["places"]:
                self.note_path(Path(path))
            self.hosts.update(record["hosts"])
            for state, number, holders in record["commits"]:
                self._pool.last_commits[int(state)].note_counted(int(number), holders)

    def leave(self, prober: HostProber, argv: Sequence[str] | None, *, has_succeeded: bool) -> None:
        """Remove a default folder, unless the job needs its commits. If so, say how to resume."""
        is_elsewhere = bool(self._pool.holders() - {socket.gethostname()})
        keeps = not has_succeeded and (is_elsewhere or _holds_commits(self.path))
        where = self.path
        if not self._options.state_dir:
            if keeps := keeps or not self._remove(prober, spares_commits=not has_succeeded):
                self._write_record()
            where = abbreviate(self._paths(), " or ")
        if keeps:
            say(f"the last commit is kept in {where}. To resume:\n  {self._resume_command(argv)}")

    def _paths(self) -> list[str]:
        return list(dict.fromkeys([str(self._default), *sorted(self._remote_paths)]))

    def _remove(self, prober: HostProber, *, spares_commits: bool) -> bool:
        """Return False if a host has a commit after all, of which no message had come."""
        if spares_commits and any(map(_holds_commits, self._paths())):
            return False
        spared = f"commits/{supervision.COMMITS}" if spares_commits else ""
        command = [sys.executable, "-IS", "-c", _REMOVE, spared, *self._paths()]
        failed = prober.run(sorted(self.hosts - {socket.gethostname()}), command)
        if any(result.status == _HAS_COMMITS for result in failed.values()):
            return False
        for path in self._paths():
            shutil.rmtree(path, ignore_errors=True)
        for name in failed:
            held = self._default.name
            say(f"{name} cannot be reached, so its temporary folder may still hold {held}.")
        return True

    def _write_record(self) -> None:
        """A full disk may forbid the record. Each host then tries this path and its own folder."""
        commits = [[state, c.number, c.holders] for state, c in self._pool.last_commits.items()]
        record = {"places": sorted(self._remote_paths), "hosts": sorted(self.hosts)}
        with contextlib.suppress(OSError):
            with tempfile.NamedTemporaryFile("w", dir=self._default, delete=False) as file:
                json.dump(record | {"commits": commits}, file)
            os.replace(file.name, self._default / _RECORD)

    def _resume_command(self, argv: Sequence[str] | None) -> str:
        """Return a line for a shell, given the words after `rondel run`, or else a Python call."""
        state_dir, resume = self._options.state_dir, self._options.resume
        if argv is None:
            return f"rondel.run(..., {'state_dir' if state_dir else 'resume'}={self.path!r})"
        is_on_path = shutil.which("rondel") == sys.argv[0]
        program = ["rondel"] if is_on_path else [sys.executable, "-m", "rondel.cli"]
        added = [] if state_dir or resume else ["--resume", self.path]
        line = shlex.join([*program, "run", *added, *argv])
        with contextlib.suppress(FileNotFoundError):
            return f"cd {shlex.quote(os.getcwd())} && {line}"
        return line


def _holds_commits(folder: str) -> bool:
    return supervision.holds_commits(Path(folder, "commits"))
