"""The default folder of a job's commits, which has one name in each host's temporary folder."""

import contextlib
import dataclasses
import json
import os
import re
import secrets
import tempfile
from collections.abc import Mapping, MutableMapping
from pathlib import Path

from rondel._elastic.commits.files import make_private
from rondel._elastic.supervisor.pool import Custody
from rondel._reporting import supervision

NAME = re.compile(r"rondel-[0-9a-f]{16}")
_RECORD = "job.json"


@dataclasses.dataclass
class Folder:
    path: Path
    """On the launcher's host, where it also holds the record of a job that has not finished."""
    is_resumed: bool
    places: set[str] = dataclasses.field(default_factory=set)
    """Its paths on other hosts."""
    hosts: set[str] = dataclasses.field(default_factory=set)
    """Those that may have it."""

    @classmethod
    def of(cls, resumed: str | None) -> "Folder":
        new = Path(tempfile.gettempdir(), f"rondel-{secrets.token_hex(8)}")
        return cls(Path(resumed) if resumed else new, resumed is not None)

    def paths(self) -> list[str]:
        return list(dict.fromkeys([str(self.path), *sorted(self.places)]))

    def variables(self) -> dict[str, str]:
        earlier = [f"{path}/commits" for path in self.paths()] if self.is_resumed else []
        return {
            supervision.JOB: f"{self.path.name}/commits",
            supervision.RESUMED: json.dumps(earlier),
        }

    def note_place(self, commits: str) -> None:
        """A rank has said where its host keeps the commits."""
        if (place := Path(commits).parent).name == self.path.name:
            self.places.add(str(place))

    def write_record(self, custody: Mapping[int, Custody]) -> None:
        """A full disk may forbid it. The hosts then look at `path` and in their own folders."""
        commits = [[series, one.number, one.holders] for series, one in custody.items()]
        record = {"places": sorted(self.places), "hosts": sorted(self.hosts), "commits": commits}
        with contextlib.suppress(OSError):
            descriptor, temporary = tempfile.mkstemp(dir=self.path)
            with open(descriptor, "w") as file:
                json.dump(record, file)
            os.replace(temporary, self.path / _RECORD)

    def read_record(self, custody: MutableMapping[int, Custody]) -> None:
        """A launcher that was killed has left none, and the commits do not depend on it."""
        make_private(self.path)  # Another user's record could name any host.
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads((self.path / _RECORD).read_text())
            for place in record["places"]:
                self.note_place(f"{place}/commits")
            self.hosts.update(record["hosts"])
            for series, number, holders in record["commits"]:
                custody[int(series)].note_counted(int(number), holders)
