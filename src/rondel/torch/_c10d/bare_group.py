"""All of a `ProcessGroup` but its calls: its name, its timeout, its works and its end."""

import datetime
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rondel._runtime.process_sets import PrivateSet
from rondel.torch._c10d.buffers import Target
from rondel.torch._c10d.work import Finish, Lane, Work


class BareGroup(dist.ProcessGroup):
    def __init__(self, sets: Sequence[PrivateSet], store: dist.Store, timeout: float) -> None:
        """A second set serves the tensors on GPUs, which then have an order of their own.

        Scripts for Gloo beside NCCL rely on that, as when a thread saves a checkpoint.
        """
        self._members = members = sets[0]
        self._ranks: list[int] = members.membership.ranks
        self._rank = self._ranks.index(members.world.rank)
        super().__init__(self._rank, len(self._ranks))  # type: ignore[call-arg]
        self._lanes, self._store, self._timeout = list(map(Lane, sets)), store, timeout
        self._algorithm = members.world.settings.algorithm
        self._name = self._description = ""
        self._batch: Work | None = None

    # The base class leaves all this to C++ back ends, of which this group has none.

    def getBackendName(self) -> str:
        return "rondel"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    name = _get_backend_name = getBackendName
    _set_group_name, _set_group_desc = setGroupName, setGroupDesc

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), *[torch.device("cuda")] * torch.cuda.is_available()]

    def _get_backend(self, device: torch.device) -> Any:
        abilities = "splitting", "coalescing", "time_estimate", "shrinking"
        return SimpleNamespace(
            name=self.name,
            supports_tensor_alloc=lambda _: False,
            **{f"supports_{ability}": False for ability in abilities},
        )

    def get_group_store(self) -> dist.Store:
        return self._store

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._timeout = timeout.total_seconds() or float("inf")

    def shutdown(self) -> None:
        for lane in self._lanes:
            lane.members.close()

    abort = shutdown

    def is_closed(self) -> bool:
        return self._members.process_set_id is None

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = Work([], [], self._timeout, None)

    def _end_coalescing(self, device: torch.device) -> Any:
        batch, self._batch = self._batch, None
        return batch

    # These methods serve the calls.

    def _lane(self, tensor: Tensor) -> Lane:
        return self._lanes[-1 if tensor.is_cuda else 0]

    def _work(
        self,
        lane: Lane,
        calls: Sequence[int],
        tensors: list[Tensor],
        opts: Any,
        targets: Sequence[Target] = (),
        finish: Finish | None = None,
    ) -> Work:
        copies = [target for target in targets if target.is_copy]

        def finish_all(results: list[Any]) -> None:
            if finish is not None:
                finish(results)
            for target in copies:
                target.store()

        last = finish_all if copies or finish else None
        return self._batched(Work(calls, tensors, self._limit(opts), lane, last))

    def _batched(self, work: Work) -> Work:
        if self._batch is not None:
            self._batch.absorb(work)
        return work

    def _limit(self, opts: Any) -> float:
        seconds = getattr(opts, "timeout", datetime.timedelta.min).total_seconds()
        return seconds if seconds > 0 else self._timeout
