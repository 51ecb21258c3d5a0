"""A random generator in a state is each rank's own, so that ranks keep drawing their own numbers.

`sync()` leaves it alone. A commit holds those of all ranks, under the key `NAME.ranks`. A rank that
the commit does not know keeps its own generator, unless that began as the first rank's did.
"""

import hashlib
import random

import numpy as np

from rondel._collectives.objects import allgather_object
from rondel._elastic.commits.files import Part
from rondel._elastic.commits.snapshot import Snapshot
from rondel._runtime import world

_KINDS = np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random
_SUFFIX = ".ranks"


def is_generator(value: object) -> bool:
    return isinstance(value, _KINDS)


class Generators:
    def __init__(self) -> None:
        self._first: dict[str, tuple[Snapshot, bytes]] = {}
        """Each generator as it was when the state took it on, with a digest of that."""

    def add(self, name: str, snapshot: Snapshot) -> None:
        if name not in self._first:
            own = Snapshot(snapshot.pickled, [blob.copy() for blob in snapshot.blobs])
            digest = hashlib.sha256(b"".join([own.pickled, *map(bytes, own.blobs)])).digest()
            self._first[name] = own, digest

    def of_all_ranks(self, common: Part) -> dict[str, Snapshot]:
        """Return the entries to add to a commit. Every rank calls this."""
        if not (names := sorted(self._first.keys() & common.keys())):
            return {}
        everyone = allgather_object([common[name] for name in names], "generators of the state")
        return {
            name + _SUFFIX: Snapshot.of(
                (self._first[name][1], [(s.pickled, list(s.blobs)) for s in by_rank])
            )
            for name, by_rank in zip(names, zip(*everyone, strict=True), strict=True)
        }

    def of_this_rank(self, common: Part) -> dict[str, Snapshot]:
        """Return the commit with this rank's generators in place of the first rank's."""
        chosen = {name: one for name, one in common.items() if not name.endswith(_SUFFIX)}
        for name in (name for name in chosen if name + _SUFFIX in common):
            digest, by_rank = common[name + _SUFFIX].load()
            if world.rank() < len(by_rank):
                chosen[name] = Snapshot(*by_rank[world.rank()])
            elif name in self._first and self._first[name][1] != digest:
                chosen[name] = self._first[name][0]
        return chosen
