"""This module brings every part of a commit to every host. Training stands still meanwhile."""

import contextlib
import mmap
import os
import socket
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rondel import _core
from rondel._collectives.objects import allgather_object
from rondel._elastic.commits import files
from rondel._elastic.commits.files import Commit, CommitFolder
from rondel._errors import RondelError
from rondel._interface import collectives
from rondel._reporting import notices, supervision
from rondel._runtime import world as _world

_NAME = "spreading a commit"


class Replica(NamedTuple):
    paths: list[str]
    """Each part has a path on this host."""
    is_on_a_disk: bool
    """Some host has the whole commit on its disk."""


class Missing(Exception):
    """No host has a sound copy of some part."""


def relays(have: Sequence[int], lack: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield senders and receivers in order. The ranks that have a part double each round."""
    have, lack = list(have), list(lack)
    while lack:
        yield from zip(have, lack, strict=False)
        have, lack = have + lack[: len(have)], lack[len(have) :]


@contextlib.contextmanager
def everywhere(disk: CommitFolder, commit: Commit) -> Iterator[Replica]:
    """All ranks enter the block. A host with a full disk keeps parts in memory until it ends."""
    world = _world.current()
    leaders = [rank for rank, host in enumerate(world.hosts) if world.hosts.index(host) == rank]
    is_leader = world.rank in leaders
    paths, refusal = [], ""
    try:
        paths = [_sound_copy(disk, commit, part) for part in range(commit.parts) if is_leader]
    except RondelError as error:
        refusal = str(error)
    own = [os.path.getsize(path) if path else 0 for path in paths]
    sizes, refusals = zip(*allgather_object((own, refusal), _NAME), strict=True)
    for refusal in filter(None, refusals):
        raise RondelError(refusal)
    holders = [[r for r in leaders if sizes[r][part]] for part in range(commit.parts)]
    if not all(holders):
        raise Missing(f"no host has a sound copy of its part {holders.index([])}")

    with contextlib.ExitStack() as in_memory:
        is_stored = is_leader
        for part, have in enumerate(holders):
            for source, target in relays(have, [rank for rank in leaders if rank not in have]):
                if world.rank == source:
                    collectives.send(files.mapped(paths[part]), target, _NAME)
                elif world.rank == target:
                    size = sizes[have[0]][part]
                    paths[part], is_on_disk = _receive(disk, commit, part, size, source, in_memory)
                    is_stored &= is_on_disk
        if is_stored:
            supervision.tell("holds", f"{disk.series}:{commit.number}")
        answers = allgather_object((paths, is_stored), _NAME)
        yield Replica(answers[leaders[world.hosts[world.rank]]][0], any(a[1] for a in answers))
        allgather_object(None, _NAME)  # The host's other ranks have opened the files by now.


def _sound_copy(disk: CommitFolder, commit: Commit, part: int) -> str:
    for path in disk.copies(commit, part):
        try:
            files.read(path, verify=True)
        except (files.Damaged, OSError) as error:
            notices.show(f"Rondel: {path} on {socket.gethostname()} is damaged: {error}.")
        else:
            return path
    return ""


def _receive(
    disk: CommitFolder,
    commit: Commit,
    part: int,
    size: int,
    source: int,
    kept: contextlib.ExitStack,
) -> tuple[str, bool]:
    with contextlib.ExitStack() as memory:
        descriptor = _core.memfd_create("commit")
        memory.callback(os.close, descriptor)
        os.ftruncate(descriptor, size)
        data = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
        collectives.recv(data, source, _NAME)
        try:
            return disk.write(commit, part, files.chunks(data)), True
        except OSError as error:
            where = f"{disk.folder} on {socket.gethostname()}"
            notices.show(f"Rondel: cannot copy commit {commit.number} to {where}: {error}")
            kept.enter_context(memory.pop_all())
            return f"/proc/{os.getpid()}/fd/{descriptor}", False
