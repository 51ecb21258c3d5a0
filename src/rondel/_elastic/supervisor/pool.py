"""The pool decides which hosts the next attempt gets. It looks at no clock and no machine."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence

from rondel.launch.hosts import Host, first_slots


class CommitLocation:
    """The hosts that have the last commit of one state."""

    def __init__(self) -> None:
        self.number = 0
        self.holders: list[str] = []
        """Every part of the commit is on two of these hosts, so any one of them may be lost."""
        self._whole_copies: set[str] = set()

    def note_counted(self, number: int, hosts: Iterable[str]) -> None:
        if number > self.number:
            self.number, self._whole_copies = number, set()
        self.holders = list(hosts)

    def note_whole_copy(self, number: int, name: str) -> None:
        if number > self.number:
            self.note_counted(number, [])
        self._whole_copies.add(name)
        self.holders += [] if name in self.holders else [name]

    def sources_for(self, names: set[str], unverified: set[str]) -> list[str]:
        """Return the further hosts that an attempt on `names` needs, to read the whole commit."""
        if names & self._whole_copies:
            return []
        absent = [name for name in self.holders if name not in names]
        able = [name for name in absent if name not in unverified]
        whole = [name for name in able if name in self._whole_copies]
        return whole[:1] or able[: max(len(absent) - 1, len(absent) == len(self.holders))]


class HostPool:
    def __init__(self, max_slots: float, cooldown: Sequence[float] | None) -> None:
        self._max_slots, self._cooldown = max_slots, cooldown
        self.listed: dict[str, int] = {}
        """This dict holds each host's slots. The hosts that have been listed longest come first."""
        self.unverified: set[str] = set()
        """These hosts must answer a probe before they get ranks."""
        self._blacklist: dict[str, float] = {}
        self._times_blacklisted: Counter[str] = Counter()
        self.last_commits: defaultdict[int, CommitLocation] = defaultdict(CommitLocation)

    def update(self, hosts: Iterable[Host], *, trusted: bool = False) -> None:
        new = dict(hosts)
        self.unverified |= set() if trusted else new.keys() - self.listed.keys()
        self.listed = {name: new[name] for name in self.listed if name in new} | new

    def blacklist(self, name: str, now: float) -> float:
        """Return the host's cool-down in seconds, which doubles each time."""
        seconds = math.inf
        if self._cooldown is not None:
            low, high = self._cooldown
            self._times_blacklisted[name] += 1
            seconds = min(
                low * (2 ** min(self._times_blacklisted[name], 60) + random.random()), high
            )
        self._blacklist[name] = now + seconds
        return seconds

    def end_cooldowns(self, now: float) -> None:
        for name in [name for name, end in self._blacklist.items() if end <= now]:
            del self._blacklist[name]
            self.listed[name] = self.listed.pop(name, 0)  # The host now counts as the newest.
            self.unverified.add(name)

    def blacklisted(self) -> list[str]:
        return [name for name in self.listed if name in self._blacklist]

    def awaited(self) -> list[str]:
        """Return the unverified hosts that would be of use."""
        useful = [
            name for name, slots in self.listed.items() if slots and name not in self._blacklist
        ]
        return [n for n in dict.fromkeys(useful + self.missing_holders()) if n in self.unverified]

    def holders(self) -> set[str]:
        return {name for commit in self.last_commits.values() for name in commit.holders}

    def missing_holders(self) -> list[str]:
        """Return the holders of each commit that has no verified holder."""
        lists = (commit.holders for commit in self.last_commits.values())
        return [name for names in lists if self.unverified.issuperset(names) for name in names]

    def wanted(self) -> list[Host]:
        """Return where the ranks would run if every host could read the commits."""
        unusable = self.unverified | self._blacklist.keys()
        usable = [Host(name, slots) for name, slots in self.listed.items() if name not in unusable]
        return first_slots(usable, self._max_slots)

    def placement(self, ignored_states: Container[int] = ()) -> list[Host]:
        """Return the wanted hosts, and one rank on each further host that must pass a commit on."""
        wanted, sources = self.wanted(), list[str]()
        for state, commit in self.last_commits.items():
            if wanted and state not in ignored_states:
                sources += commit.sources_for({*dict(wanted), *sources}, self.unverified)
        # No host is left out to make room, since that host may be a holder too.
        room = max(self._max_slots - len(sources) - len(wanted), 0)
        extra = dict(first_slots([Host(name, slots - 1) for name, slots in wanted], room))
        return [Host(name, 1 + extra.get(name, 0)) for name in [*dict(wanted), *sources]]
