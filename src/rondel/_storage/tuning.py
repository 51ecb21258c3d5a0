"""A tuning holds what `rondel tune` has measured, for one layout of ranks. Its file is JSON.

The checksum is of the values, so the file's line ends and spacing may change, but no digit.
"""

import json
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rondel import _core
from rondel._errors import RondelError

VERSION = 1
MOST_BYTES = 1 << 20
_REMEDY = "Run `rondel tune` again, with the job's hosts and flags, or unset RONDEL_TUNING."


class Layout(NamedTuple):
    ranks_on_hosts: list[int]
    servers: int
    transport: str

    def __str__(self) -> str:
        counts, hosts = self.ranks_on_hosts, len(self.ranks_on_hosts)
        if len(set(counts)) == 1:
            ranks = f"{counts[0]} rank{'s' * (counts[0] > 1)}{' each' * (hosts > 1)}"
        else:
            ranks = f"{', '.join(map(str, counts[:16]))}{', ...' * (hosts > 16)} ranks"
        servers = f" and {self.servers} servers" if self.servers else ""
        return f"{hosts} host{'s' * (hosts > 1)} with {ranks}{servers}, over {self.transport}"


class Link(NamedTuple):
    latency_seconds: float
    bytes_a_second: float

    def costs(self) -> tuple[float, float, float]:
        """A further message at the same time costs part of a latency, as in the assumed costs."""
        return self.latency_seconds, 0.2 * self.latency_seconds, 1 / self.bytes_a_second


class Tuning(NamedTuple):
    layout: Layout
    within_hosts: Link | None
    between_hosts: Link | None
    allreduce: list[tuple[int, str]]
    """Each algorithm has been the fastest from so many bytes on."""
    bucket_bytes: int

    def apply(self, engine: _core.Engine) -> None:
        links = zip((self.within_hosts, self.between_hosts), _core.ASSUMED_COSTS, strict=True)
        within, between = (link.costs() if link else assumed for link, assumed in links)
        names = _core.allreduce_algorithms()
        winners = [(least, names.index(name)) for least, name in self.allreduce]
        engine.set_tuning(within, between, sum(self.layout.ranks_on_hosts), winners)

    def text(self) -> str:
        fields: dict[str, Any] = {"version": VERSION}
        for name, value in self._asdict().items():
            fields[name] = value._asdict() if isinstance(value, Layout | Link) else value
        fields["checksum"] = _checksum(fields)
        lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
        return "{\n" + ",\n".join(lines) + "\n}\n"


def write(path: Path, text: str) -> None:
    """Replace a file only once the new one is whole. A device or a pipe is simply written."""
    if path.exists() and not path.is_file():
        path.write_text(text)
        return
    path = path.resolve()
    new = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        new.write_text(text)
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)


def read(path: str, layout: Layout) -> Tuning:
    """Raise `RondelError` unless the file is whole, and was made for this layout."""
    try:
        with open(path, "rb") as file:
            tuning = parse(file.read(MOST_BYTES + 1))
        if tuning.layout != layout:
            raise ValueError(f"it was made for {tuning.layout}, but this job has {layout}")
    except OSError as error:
        cause = f"rank 0 cannot read it ({error.strerror})"
        raise RondelError(f"cannot use the tuning file {path}: {cause}. {_REMEDY}") from None
    except ValueError as error:
        raise RondelError(f"cannot use the tuning file {path}: {error}. {_REMEDY}") from None
    return tuning


def parse(data: bytes) -> Tuning:
    if len(data) > MOST_BYTES:
        raise ValueError(f"it has more than the {MOST_BYTES:,} bytes that a tuning may have")
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is damaged, or is no JSON ({error})") from None
    if not isinstance(fields, dict) or type(fields.get("version")) is not int:
        raise ValueError("it has no version, so it is damaged, or `rondel tune` did not write it")
    if fields["version"] > VERSION:
        raise ValueError(f"it has version {fields['version']}, and this Rondel reads {VERSION}")
    if fields.pop("checksum", None) != _checksum(fields):
        raise ValueError("it is damaged, or has been edited: its checksum does not fit its values")
    try:
        return _checked(fields)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"its values are not those of a tuning ({error})") from None


def _checked(fields: dict[str, Any]) -> Tuning:
    layout = Layout(**fields["layout"])
    links = [fields[name] and Link(**fields[name]) for name in ("within_hosts", "between_hosts")]
    winners = [(least, name) for least, name in fields["allreduce"]]
    counts: Sequence[Any] = [*layout.ranks_on_hosts, fields["bucket_bytes"]]
    if not all(type(n) is int and 0 < n < 2**62 for n in [*counts, *(n + 1 for n, _ in winners)]):
        raise ValueError("a count is out of range")
    if not all(1e-12 < value < 1e18 for link in links if link for value in link):
        raise ValueError("a latency or a bandwidth is out of range")
    for name in {name for _, name in winners}.difference(_core.allreduce_algorithms()):
        raise ValueError(f"there is no algorithm {name!r}")
    return Tuning(layout, links[0], links[1], sorted(winners), fields["bucket_bytes"])


def _checksum(fields: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(fields, sort_keys=True).encode()):08x}"
