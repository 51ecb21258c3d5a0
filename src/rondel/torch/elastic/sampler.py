"""Splits what is left of an epoch among however many ranks there are."""

import operator
import random
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from torch.utils.data import Sampler

from rondel import _checks
from rondel._runtime import world

__all__ = ["ElasticSampler"]


class ElasticSampler(Sampler[int]):
    """A sampler that goes on within its epoch when the number of ranks changes.

    Put it in a `TorchState`. Call `record_batch` after a step, and `set_epoch` between epochs.
    What is left of the epoch is padded from its own start, so that all ranks get equally many.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:  # noqa: FBT001, FBT002
        if not isinstance(dataset, Sized):
            raise TypeError(
                f"ElasticSampler needs a data set with a length, not {type(dataset).__name__}"
            )
        if not _checks.is_whole(seed):
            raise ValueError(f"seed must be a whole number, but is {seed!r}")
        self.dataset, self.shuffle, self.seed = dataset, _checks.flag("shuffle", shuffle), int(seed)
        self.epoch = self.processed_num = 0
        self._is_resuming = False
        """True if a state has restored the sampler, and the epoch has not gone on yet."""
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Start an epoch. An epoch that a commit has just brought back goes on where it was."""
        if not (self._is_resuming and epoch == self.epoch):
            self.epoch, self.processed_num = operator.index(epoch), 0
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Record that every rank has trained on `batch_size` more of its samples."""
        if operator.index(batch_size) < 0:
            raise ValueError(f"batch_size must be 0 or more, but is {batch_size}")
        self._is_resuming = False
        self.processed_num += operator.index(batch_size) * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        """Return the epoch, and the number of samples that all ranks have recorded in it."""
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from that position, with the ranks that there are now."""
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Split the samples that have not been recorded among the ranks that there are now."""
        self.num_replicas, self.rank = world.size(), world.rank()
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        self.remaining_indices = order[self.processed_num :]
        self.num_samples = -(-len(self.remaining_indices) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def __iter__(self) -> Iterator[int]:
        left = self.remaining_indices
        self._is_resuming &= bool(left)  # A finished epoch has no batch left to record.
        positions = range(self.rank, self.total_size, self.num_replicas)
        self.indices = [left[position % len(left)] for position in positions]
        return iter(self.indices)

    def __len__(self) -> int:
        return self.num_samples
