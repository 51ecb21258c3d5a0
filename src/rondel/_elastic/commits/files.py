"""The files of commits, and the folder that holds them on one host.

    commit-NUMBER-LAUNCH.part-INDEX-of-PARTS.HOST

A file is `RONDELCM`; the format's version, the length of the index and a CRC-32 of those two and
the index, each in four bytes, least first; the index; and the blobs, each at a multiple of 64. The
index is JSON: for each name in the state, the size and CRC-32 of its pickle and of its arrays.
The padding is zeros, and the file ends with its last blob, so that every byte is checked.
"""

import contextlib
import json
import mmap
import os
import re
import socket
import stat
import struct
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rondel._elastic.commits.snapshot import Blob, Snapshot
from rondel._errors import RondelError
from rondel._storage.durable import replacing, sync_folder

VERSION = 2
"""Format 1 has the same files, but cuts an optimizer's state only into rows, and no model."""
CHUNK = 1 << 20
JOB_LOCK, RANKS_LOCK = "lock", "ranks.lock"
PENDING = ".pending"
_MAGIC = b"RONDELCM"
_START = struct.Struct("<8sIII")
_ALIGNMENT = 64
_MOST_CACHED = 64 << 20
"""A whole file in the page cache would cost several times the CPU, and push the data set out."""
_NAME = re.compile(r"commit-(\d{1,18})-([0-9a-f]{8})\.part-(\d{1,7})-of-(\d{1,7})\.[\w-]*(\.\w+)?")

Part = Mapping[str, Snapshot]
Index = dict[str, list[list[int]]]


class Commit(NamedTuple):
    number: int
    launch: str
    """A launch that was cut off may have left parts with the same number."""
    parts: int


class Damaged(Exception):
    pass


def blobs_of(part: Part) -> dict[str, list[Blob]]:
    return {name: [np.frombuffer(one.pickled, np.uint8), *one.blobs] for name, one in part.items()}


def index_of(part: Part) -> Index:
    return {
        name: [[len(blob), zlib.crc32(blob.data)] for blob in blobs]
        for name, blobs in blobs_of(part).items()
    }


def chunks(blob: Blob) -> Iterator[Blob]:
    return (blob[start : start + CHUNK] for start in range(0, len(blob), CHUNK))


def encode(index: Index, contents: Iterable[Iterable[Blob]]) -> Iterator[Any]:
    """Yield a file's bytes in pieces. `contents` has the chunks of each blob in the index."""
    text = json.dumps(index).encode()
    yield _START.pack(_MAGIC, VERSION, len(text), _check_of(VERSION, text)) + text
    position = _START.size + len(text)
    for content in contents:
        yield bytes(padding := -position % _ALIGNMENT)
        position += padding
        for chunk in content:
            yield chunk
            position += len(chunk)


def read(path: str, *, verify: bool) -> dict[str, Snapshot]:
    """Map the file, so that the ranks of a host share one copy."""
    data = mapped(path)
    if len(data) < _START.size:
        raise Damaged("it is cut short")
    magic, version, length, check = _START.unpack_from(data.data)
    position = _START.size + length
    text = data[_START.size : position].tobytes()
    if magic != _MAGIC or check != _check_of(version, text):
        raise Damaged("its index does not match its checksum")
    if version > VERSION:
        raise RondelError(
            f"{path} has format version {version}, but this Rondel reads only up to {VERSION}: "
            "upgrade it"
        )
    part = {}
    for name, entries in json.loads(text).items():
        blobs = []
        for size, expected in entries:
            padding = data[position : position + -position % _ALIGNMENT]
            if verify and padding.any():
                raise Damaged(f"the padding in {name!r} has changed")
            position += -position % _ALIGNMENT
            blobs.append(data[position : position + size])
            position += size
            if position > len(data):
                raise Damaged("it is cut short")
            if verify and zlib.crc32(blobs[-1].data) != expected:
                raise Damaged(f"{name!r} does not match its checksum")
        part[name] = Snapshot(blobs[0].tobytes(), blobs[1:])
    if position != len(data):
        raise Damaged(f"it has {len(data)} bytes, but {position} were written")
    return part


def mapped(path: str) -> Blob:
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid():  # Unpickling the file could run that user's code.
            raise Damaged("it belongs to another user")
        if not status.st_size:
            return np.empty(0, np.uint8)
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)


def _check_of(version: int, text: bytes) -> int:
    return zlib.crc32(text, zlib.crc32(struct.pack("<II", version, len(text))))


def refusal(folder: Path, holder: Exception) -> str:
    """Return what a job is told when another job holds this folder of commits."""
    return (
        f"another job is using the state directory {folder.parent}: {holder}. Wait until that job "
        "has ended, or name another --state-dir"
    )


def make_private(folder: Path) -> None:
    """Create the folder if need be. Parents that exist keep their modes."""
    if not folder.parent.exists():
        make_private(folder.parent)
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise PermissionError(f"{folder} is a link, or belongs to another user")
    if status.st_mode & 0o077:
        folder.chmod(0o700)


class CommitFolder:
    """One host's parts of one state's commits. Other hosts may or may not share the folder."""

    def __init__(self, root: Path, series: int) -> None:
        """The folder `root` belongs to Rondel. `series` tells the states of one program apart."""
        self.series, self.folder = series, root / f"state-{series}"
        self._host = re.sub(r"[^\w-]", "_", socket.gethostname())

    def prepare(self) -> None:
        for folder in (self.folder.parent, self.folder):
            make_private(folder)

    def commits(self, suffix: str = "") -> set[Commit]:
        """Return the commits that have a part here or, with `PENDING`, that have never counted."""
        return {commit for commit, _, its, _ in self._files() if its == suffix}

    def mark(self, commit: Commit, *, is_pending: bool) -> None:
        """The mark tells a first commit that was cut off from one that has lost a part since."""
        path = self.folder / (self._name(commit, 0) + PENDING)
        with contextlib.suppress(OSError):
            path.touch(0o600) if is_pending else path.unlink()

    def copies(self, commit: Commit, part: int) -> list[str]:
        return sorted(str(path) for *key, path in self._files() if key == [commit, part, ""])

    def write(self, commit: Commit, part: int, pieces: Iterable[Any]) -> str:
        """The file is there whole or not at all. After an error, some `pieces` may be left."""
        name = self._name(commit, part)
        self.prepare()  # A cleaner of old files may have removed the folder.
        descriptor, temporary = tempfile.mkstemp(prefix=f"{name}.", dir=self.folder)
        with replacing(self.folder / name, Path(temporary)), open(descriptor, "wb") as file:
            cached = 0
            for piece in pieces:
                if (cached := cached + file.write(piece)) >= _MOST_CACHED:
                    os.fdatasync(descriptor)
                    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
                    cached = 0
            file.flush()
            os.fsync(descriptor)
        sync_folder(self.folder)
        return str(self.folder / name)

    def prune(self, below: int, kept: Iterable[Commit]) -> None:
        """Commits with later numbers stay, since another host may be writing them."""
        with contextlib.suppress(OSError):
            for commit, _, suffix, path in self._files():
                is_cut_off = suffix not in ("", PENDING)
                if commit.number < below and (is_cut_off or commit not in kept):
                    path.unlink(missing_ok=True)

    def _name(self, commit: Commit, part: int) -> str:
        return f"commit-{commit.number}-{commit.launch}.part-{part}-of-{commit.parts}.{self._host}"

    def _files(self) -> Iterator[tuple[Commit, int, str, Path]]:
        """Yield each file's commit, part, suffix and path. A whole part has no suffix."""
        for m in filter(None, map(_NAME.fullmatch, os.listdir(self.folder))):
            yield Commit(int(m[1]), m[2], int(m[4])), int(m[3]), m[5] or "", self.folder / m[0]
