"""Splits a data set among the ranks."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np

from rondel import _checks
from rondel._runtime.process_sets import ProcessSet, global_process_set, group_rank, ranks_of

_VERSION = 1
_MOST = 2**32 - 1  # NumPy takes no larger seed.


class ShardSampler:
    """Gives each sample to exactly one rank, so the first ranks may have one more than the others.

    With `pad` the last ranks repeat one, and with `drop_last` the first ranks leave one out.
    Call `set_epoch` before each epoch for a new order.
    """

    def __init__(
        self,
        dataset: Sized,
        shuffle: bool = True,  # noqa: FBT001, FBT002
        seed: int = 0,
        *,
        pad: bool = False,
        drop_last: bool = False,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(
                f"ShardSampler needs a data set with a length, not {type(dataset).__name__}"
            )
        pad, drop_last = _checks.flag("pad", pad), _checks.flag("drop_last", drop_last)
        if pad and drop_last:
            raise ValueError("pass either pad or drop_last, not both")
        self._dataset, self._pad, self._drop_last = dataset, pad, drop_last
        self._shuffle = _checks.flag("shuffle", shuffle)
        self._seed = _checks.count("seed", seed, least=0, most=_MOST)
        self._place, self._ranks = group_rank(process_set), len(ranks_of(process_set))
        self._epoch = 0
        self._start = self._next_start = 0
        """The positions in the epoch at which the last iteration began, and the next one will."""
        self._given = 0
        self._is_prefetched = False

    @property
    def epoch(self) -> int:
        """The epoch that `set_epoch` or `load_state_dict` has chosen."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. If a state of that epoch has just been loaded, go on from there."""
        if _checks.count("epoch", epoch, least=0, most=_MOST) != self._epoch:
            self._epoch, self._next_start = int(epoch), 0
        self._start, self._given = self._next_start, 0

    def __len__(self) -> int:
        return len(self._positions(self._next_start or self._start))

    def __iter__(self) -> Iterator[int]:
        self._start, self._next_start, self._given = self._next_start, 0, 0
        self._is_prefetched = self._has_prefetching_reader()
        length = len(self._dataset)
        # Unlike torch's generators, this one is promised to stay the same in every release.
        random = np.random.RandomState([self._seed, self._epoch])
        order = random.permutation(length) if self._shuffle else range(length)
        for position in self._positions(self._start):
            self._given += 1
            yield int(order[position % length])

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Return the position in the epoch, for any number of ranks. Call this on the first rank.

        `consumed` is how many samples this rank has trained on since its iteration began. It is
        needed with a `DataLoader` that has workers, since those fetch ahead.
        """
        if consumed is None and self._is_prefetched and self._given:
            raise ValueError(
                "the DataLoader's workers fetch ahead, so the sampler cannot know how far training "
                "has got. Pass state_dict the number of samples that this rank has used."
            )
        used = self._given if consumed is None else consumed
        used = _checks.count("consumed", used, least=0, most=self._given)
        position = min(self._start + used * self._ranks, len(self._dataset))
        return {"version": _VERSION, "epoch": self._epoch, "position": position} | self._order()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration give what was left of the state's epoch."""
        if not isinstance(state, Mapping) or state.get("version") != _VERSION:
            raise ValueError(
                f"this is no ShardSampler's state of version {_VERSION}: {state!r:.200}"
            )
        for key, own in self._order().items():
            if state.get(key) != own:
                raise ValueError(
                    f"the state's {key} is {state.get(key)!r}, but this sampler's is {own}"
                )
        position = _checks.count(
            "the state's position", state.get("position"), least=0, most=len(self._dataset)
        )
        self._epoch = _checks.count("the state's epoch", state.get("epoch"), least=0, most=_MOST)
        self._start, self._next_start, self._given = position, position, 0

    def _has_prefetching_reader(self) -> bool:
        return False

    def _order(self) -> dict[str, Any]:
        return {"length": len(self._dataset), "shuffle": self._shuffle, "seed": self._seed}

    def _positions(self, start: int) -> range:
        end = len(self._dataset)
        if self._pad:
            end += (start - end) % self._ranks
        elif self._drop_last:
            end -= (end - start) % self._ranks
        return range(start + self._place, end, self._ranks)
