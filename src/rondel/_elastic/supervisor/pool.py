"""Which hosts the next launch gets. It looks at no clock and no machine."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence

from rondel.launch.hosts import Host


class Custody:
    """Where the last commit of a state is."""

    def __init__(self) -> None:
        self.number = 0
        self.holders: list[str] = []
        """All but any one of these have it all, between them."""
        self._whole: set[str] = set()
        """Each of these has it all."""

    def note_counted(self, number: int, hosts: Iterable[str]) -> None:
        if number > self.number:
            self.number, self._whole = number, set()
        self.holders = list(hosts)

    def note_whole(self, number: int, name: str) -> None:
        if number > self.number:
            self.number, self._whole, self.holders = number, set(), []
        self._whole.add(name)
        self.holders += [] if name in self.holders else [name]

    def bridges(self, names: set[str], doubtful: set[str]) -> list[str]:
        """The further hosts that a launch on these needs."""
        absent = [name for name in self.holders if name not in names]
        able = [name for name in absent if name not in doubtful]
        if names & self._whole:
            return []
        whole = [name for name in able if name in self._whole]
        return whole[:1] or able[: max(len(absent) - 1, len(absent) == len(self.holders))]


class Pool:
    def __init__(self, least: int, most: float, cooldown: Sequence[float] | None) -> None:
        self.least, self._most, self._cooldown = least, most, cooldown
        self.listed: dict[str, int] = {}
        """Each host's slots. Those that have been there longest come first."""
        self.doubtful: set[str] = set()
        """These must answer a visit before they get ranks."""
        self._banned_until: dict[str, float] = {}
        self._bans: Counter[str] = Counter()
        self.custody: defaultdict[int, Custody] = defaultdict(Custody)
        """For each state of the program."""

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
        useful += [name for name in self.missing_holders() if name not in useful]
        return [name for name in useful if name in self.doubtful]

    def missing_holders(self) -> list[str]:
        """Those of each commit that has no holder that answers."""
        lists = (one.holders for one in self.custody.values())
        return [name for names in lists if self.doubtful.issuperset(names) for name in names]

    def wanted(self) -> list[Host]:
        """Where the ranks should be, if the commit could be anywhere."""
        unusable = self.doubtful | self._banned_until.keys()
        usable = [Host(*item) for item in self.listed.items() if item[0] not in unusable]
        return _filled(usable, self._most)

    def placement(self, ignoring: Container[int] = ()) -> list[Host]:
        """That, and one rank on each further host that has to pass a state's commit on."""
        wanted, bridges = self.wanted(), list[str]()
        for series, one in self.custody.items():
            if wanted and series not in ignoring:
                bridges += one.bridges({*dict(wanted), *bridges}, self.doubtful)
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
