"""Stores one commit in the background, on each part's own host and on the next.

Its threads use MPI directly, on a communicator of their own, so that the program's collectives
and the watchdog's view of them stay as they are.
"""

import errno
import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rondel._bootstrap.mpi import Comm
from rondel._elastic.commits import files
from rondel._elastic.commits.files import Commit, Part, Store
from rondel._elastic.commits.snapshot import Blob

_WORTH_COMPARING = 64 << 10


class Copy(NamedTuple):
    part: int
    source: int
    target: int


def copies(hosts: Sequence[int], parts: int) -> list[Copy]:
    """Which rank stores each part's second copy. `hosts` has each rank's, numbered from 0."""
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
    """It never keeps a failed job from ending."""

    def __init__(self, work: Callable[[], object]) -> None:
        super().__init__(name="rondel-commit", daemon=True)
        self._work: Callable[[], object] | None = work
        self.error: BaseException | None = None
        self.start()

    def run(self) -> None:
        work, self._work = self._work, None
        try:
            assert work is not None
            work()
        except BaseException as error:
            self.error = error


class Writer:
    def __init__(self, store: Store, comm: Comm | None, rank: int, hosts: Sequence[int]) -> None:
        self._store, self._comm, self._rank, self._hosts = store, comm, rank, hosts

    def write(self, commit: Commit, common: Part, own: Part) -> list[int]:
        """Every rank calls it. Returns the error number of each rank's disk: all 0 if it counts."""
        mine = {0: common} if self._rank == 0 else {}
        if commit.parts > 1:
            mine[1 + self._rank] = own
        indexes = {number: files.index_of(part) for number, part in mine.items()}
        problems = [0]

        def store(number: int, pieces: Iterator[Any]) -> None:
            try:
                self._store.write(commit, number, pieces)
            except OSError as error:
                problems.append(error.errno or errno.EIO)
                for _ in pieces:  # the sender must get to its end
                    pass

        def send(copy: Copy) -> Task:
            return Task(lambda: self._send(copy, indexes[copy.part], mine[copy.part]))

        def receive(copy: Copy) -> Task:
            like = {} if copy.part else common
            return Task(lambda: store(copy.part, self._received(copy, like)))

        plan = copies(self._hosts, commit.parts)
        tasks = [send(copy) for copy in plan if copy.source == self._rank]
        tasks += [receive(copy) for copy in plan if copy.target == self._rank]
        for number, part in mine.items():
            store(number, files.encode(indexes[number], map(files.chunks, _flat(part))))
        for task in tasks:
            task.join()
            if task.error is not None:
                raise task.error
        everyone = np.full(len(self._hosts), problems[-1], np.int32)
        if self._comm is not None:
            _wait(self._comm.Iallgather(everyone[:1].copy(), everyone), 0.01)
        return everyone.tolist()

    def _send(self, copy: Copy, index: files.Index, part: Part) -> None:
        link = _Link(self._comm, copy.target, copy, sends=True)
        link.send_object(index)
        for blob in itertools.compress(_flat(part), link.receive_object()):
            for chunk in files.chunks(blob):
                link.send(chunk)

    def _received(self, copy: Copy, like: Part) -> Iterator[Any]:
        """The file's bytes. What this replica holds of rank 0's state need not travel."""
        link = _Link(self._comm, copy.source, copy, sends=False)
        index: files.Index = link.receive_object()
        blobs, own_index = files.blobs_of(like), files.index_of(like)
        entries, at_hand = [], []
        for name, listed in index.items():
            for place, entry in enumerate(listed):
                is_same = own_index.get(name, [])[place : place + 1] == [entry]
                entries.append(entry)
                at_hand.append(
                    blobs[name][place] if is_same and entry[0] >= _WORTH_COMPARING else None
                )
        link.send_object([blob is None for blob in at_hand])
        buffer = np.empty(files.CHUNK, np.uint8)

        def arriving(size: int) -> Iterator[Blob]:
            for start in range(0, size, files.CHUNK):
                yield link.receive(buffer[: min(files.CHUNK, size - start)])

        contents = (
            arriving(size) if blob is None else files.chunks(blob)
            for (size, _), blob in zip(entries, at_hand, strict=True)
        )
        return files.encode(index, contents)


class _Link:
    """One copy's messages. Two ranks may be sending each other two parts at once."""

    def __init__(self, comm: Any, peer: int, copy: Copy, sends: bool) -> None:
        self._comm, self._peer = comm, peer
        self._out, self._in = (2 * bool(copy.part) + way for way in (sends, not sends))

    def send(self, chunk: Blob) -> None:
        _wait(self._comm.Isend(chunk, self._peer, self._out))

    def receive(self, chunk: Blob) -> Blob:
        _wait(self._comm.Irecv(chunk, self._peer, self._in))
        return chunk

    def send_object(self, value: object) -> None:
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        self.send(np.array([len(text)], np.int64))
        self.send(text)

    def receive_object(self) -> Any:
        (length,) = self.receive(np.empty(1, np.int64))
        return json.loads(self.receive(np.empty(length, np.uint8)).tobytes())


def _flat(part: Part) -> list[Blob]:
    return [blob for blobs in files.blobs_of(part).values() for blob in blobs]


def _wait(request: Any, longest: float = 0.002) -> None:
    """MPI's own wait would spin, on a core that training needs."""
    pause = 5e-5
    while not request.Test():
        time.sleep(pause)
        pause = min(1.5 * pause, longest)
