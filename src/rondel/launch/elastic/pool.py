"""Which hosts the next launch gets. It looks at no clock and no machine."""

import math
import random
from collections import Counter
from collections.abc import Iterable, Sequence

from rondel.launch.hosts import Host


class Pool:
    def __init__(self, least: int, most: float, cooldown: Sequence[float] | None) -> None:
        self.least, self._most, self._cooldown = least, most, cooldown
        self.listed: dict[str, int] = {}
        """Each host's slots. Those that have been there longest come first."""
        self.doubtful: set[str] = set()
        """These must answer a visit before they get ranks."""
        self._banned_until: dict[str, float] = {}
        self._bans: Counter[str] = Counter()
        self._holders: list[str] = []
        """Of the last commit. All but any one of them have it all, between them."""
        self._whole: set[str] = set()
        """Each of these has it all."""
        self._commit = 0

    def update(self, hosts: Iterable[Host], are_trusted: bool = False) -> None:
        new = dict(hosts)
        self.doubtful |= set() if are_trusted else new.keys() - self.listed.keys()
        self.listed = {name: new[name] for name in self.listed if name in new} | new

    def ban(self, name: str, now: float) -> float:
        """Returns for how many seconds. The time doubles with each ban of the same host."""
        seconds = math.inf
        if self._cooldown is not None:
            low, high = self._cooldown
            self._bans[name] += 1
            seconds = min(low * (2 ** min(self._bans[name], 60) + random.random()), high)
        self._banned_until[name] = now + seconds
        return seconds

    def lift_bans(self, now: float) -> None:
        for name in [name for name, end in self._banned_until.items() if end <= now]:
            del self._banned_until[name]
            self.listed[name] = self.listed.pop(name, 0)  # it is the newest host now
            self.doubtful.add(name)

    def banned(self) -> list[str]:
        return [name for name in self.listed if name in self._banned_until]

    def awaited(self) -> list[str]:
        """The doubtful hosts that would be of use."""
        useful = [n for n, slots in self.listed.items() if slots and n not in self._banned_until]
        if self.lacks_commit():
            useful += [name for name in self._holders if name not in useful]
        return [name for name in useful if name in self.doubtful]

    def note_counted(self, number: int, hosts: Iterable[str]) -> None:
        if number > self._commit:
            self._commit, self._whole = number, set()
        self._holders = list(hosts)

    def note_whole(self, number: int, name: str) -> None:
        if number > self._commit:
            self._commit, self._whole, self._holders = number, set(), []
        self._whole.add(name)
        self._holders += [] if name in self._holders else [name]

    def lacks_commit(self) -> bool:
        """Whether no host that has a part of the last commit can be reached."""
        return bool(self._holders) and self.doubtful.issuperset(self._holders)

    def wanted(self) -> list[Host]:
        """Where the ranks should be, if the commit could be anywhere."""
        unusable = self.doubtful | self._banned_until.keys()
        usable = [Host(*item) for item in self.listed.items() if item[0] not in unusable]
        return _filled(usable, self._most)

    def placement(self) -> list[Host]:
        """That, and one rank on each further host that has to pass the commit on."""
        wanted = self.wanted()
        names = {host.name for host in wanted}
        absent = [name for name in self._holders if name not in names]
        able = [name for name in absent if name not in self.doubtful]
        if names & self._whole or not wanted:
            return wanted
        if whole := [name for name in able if name in self._whole]:
            bridges = whole[:1]
        else:
            bridges = able[: max(len(absent) - 1, len(absent) == len(self._holders))]
        # No host is left out to make room, since that one may be a holder too.
        room = max(self._most - len(bridges) - len(wanted), 0)
        extra = dict(_filled([Host(name, slots - 1) for name, slots in wanted], room))
        kept = [Host(name, 1 + extra.get(name, 0)) for name, _ in wanted]
        return kept + [Host(name, 1) for name in bridges]


def slots_of(hosts: Iterable[Host]) -> int:
    return sum(host.slots for host in hosts)


def _filled(hosts: Sequence[Host], most: float) -> list[Host]:
    used = []
    for name, slots in hosts:
        if taken := int(min(slots, most)):
            used.append(Host(name, taken))
            most -= taken
    return used
