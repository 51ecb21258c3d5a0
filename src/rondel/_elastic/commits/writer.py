"""This module stores one commit in the background, on each part's own host and on the next.

The threads here use a bootstrap of their own and not the core, so that the program's collectives
and the watchdog's view of them stay as they are.
"""

import errno
import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rondel._bootstrap.protocol import Bootstrap, Request
from rondel._elastic.commits import files
from rondel._elastic.commits.files import Commit, CommitFolder, Part
from rondel._elastic.commits.snapshot import Blob

_WORTH_COMPARING = 64 << 10


class Copy(NamedTuple):
    part: int
    source: int
    target: int


def copies(hosts: Sequence[int], parts: int) -> list[Copy]:
    """Plan which rank stores each part's second copy. `hosts` has each rank's host, from 0."""
    members: list[list[int]] = [[] for _ in range(max(hosts) + 1)]
    for rank, host in enumerate(hosts):
        members[host].append(rank)
    found = []
    for part in range(parts if len(members) > 1 else 0):
        source = max(part - 1, 0)
        own, following = members[hosts[source]], members[(hosts[source] + 1) % len(members)]
        found.append(Copy(part, source, following[own.index(source) % len(following)]))
    return found


class Task(threading.Thread):
    """A background thread that keeps its error, and never keeps a failed job from ending."""

    def __init__(self, work: Callable[[], object]) -> None:
        super().__init__(target=work, name="rondel-commit", daemon=True)
        self.error: BaseException | None = None
        self.start()

    def run(self) -> None:
        try:
            super().run()
        except BaseException as error:
            self.error = error


def write(
    disk: CommitFolder,
    peers: Bootstrap,
    hosts: Sequence[int],
    commit: Commit,
    common: Part,
    own: Part,
) -> list[int]:
    """Return the error number of each rank's disk. Every rank calls this function."""
    mine = {0: common} if peers.rank == 0 else {}
    if commit.parts > 1:
        mine[1 + peers.rank] = own
    indexes = {number: files.index_of(part) for number, part in mine.items()}
    problems = [0]

    def store(number: int, pieces: Iterator[Any]) -> None:
        try:
            disk.write(commit, number, pieces)
        except OSError as error:
            problems.append(error.errno or errno.EIO)
            for _ in pieces:  # The sender must get to its end.
                pass

    def receive(copy: Copy) -> None:
        store(copy.part, _receive(_Stream(peers, copy), {} if copy.part else common))

    def send(copy: Copy) -> None:
        stream = _Stream(peers, copy)
        stream.send_object(indexes[copy.part])
        for blob in itertools.compress(_flat(mine[copy.part]), stream.receive_object()):
            for chunk in files.chunks(blob):
                stream.send(chunk)

    plan = copies(hosts, commit.parts)
    tasks = [Task(partial(send, copy)) for copy in plan if copy.source == peers.rank]
    tasks += [Task(partial(receive, copy)) for copy in plan if copy.target == peers.rank]
    for number, part in mine.items():
        store(number, files.encode(indexes[number], map(files.chunks, _flat(part))))
    for task in tasks:
        task.join()
        if task.error is not None:
            raise task.error
    everyone = np.full(peers.size, problems[-1], np.int32)
    _wait(peers.start_allgather(everyone[:1].copy(), everyone), longest=0.01)
    return everyone.tolist()


class _Stream:
    """The messages of one copy. Two ranks may be sending each other two parts at once."""

    def __init__(self, peers: Bootstrap, copy: Copy) -> None:
        sends = peers.rank == copy.source
        self._peers, self._peer = peers, copy.target if sends else copy.source
        self._out, self._in = (2 * bool(copy.part) + way for way in (sends, not sends))

    def send(self, chunk: Blob) -> None:
        _wait(self._peers.send(chunk, self._peer, self._out))

    def receive(self, chunk: Blob) -> Blob:
        _wait(self._peers.receive(chunk, self._peer, self._in))
        return chunk

    def send_object(self, value: object) -> None:
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        self.send(np.array([len(text)], np.int64))
        self.send(text)

    def receive_object(self) -> Any:
        (length,) = self.receive(np.empty(1, np.int64))
        return json.loads(self.receive(np.empty(length, np.uint8)).tobytes())


def _receive(stream: _Stream, like: Part) -> Iterator[Any]:
    """Return the file's bytes. A large blob that `like` holds too need not travel."""
    index: files.Index = stream.receive_object()
    blobs, own_index = files.blobs_of(like), files.index_of(like)
    sizes, at_hand = [], []
    for name, entries in index.items():
        for i, entry in enumerate(entries):
            is_same = own_index.get(name, [])[i : i + 1] == [entry]
            sizes.append(entry[0])
            at_hand.append(blobs[name][i] if is_same and entry[0] >= _WORTH_COMPARING else None)
    stream.send_object([blob is None for blob in at_hand])
    buffer = np.empty(files.CHUNK, np.uint8)

    def content(size: int, blob: Blob | None) -> Iterator[Blob]:
        if blob is not None:
            return files.chunks(blob)
        return (stream.receive(buffer[: size - start]) for start in range(0, size, files.CHUNK))

    return files.encode(index, map(content, sizes, at_hand))


def _flat(part: Part) -> list[Blob]:
    return [blob for blobs in files.blobs_of(part).values() for blob in blobs]


def _wait(is_done: Request, longest: float = 0.002) -> None:
    """Sleep between polls, since spinning would take a core that training needs."""
    pause = 5e-5
    while not is_done():
        time.sleep(pause)
        pause = min(1.5 * pause, longest)
