"""The buffers of one case of a collective, and the result that they must end with."""

import copy

import torch
from torch import Tensor

import rondel.torch as hvd
from rondel.bench.cases import DATATYPES, Case

# Allreduce's data have a prime period, so that a misplaced chunk does not land on its own copy.
_PERIOD = 65_521
# Allreduce's results stay at or below this number. Every type holds such whole numbers exactly, so
# the order of the additions does not matter, and nothing overflows.
_LARGEST = 120

# One small call is shorter than the spread with which ranks leave a barrier, so a turn makes
# several. Each has buffers of its own: reducing one buffer again and again would overflow.
MOST_CALLS = 16
_BYTES_OF_A_TURN = 256 * 1024


class Operands:
    """One rank's tensors. A turn makes one call on each of `inputs`, with its match in `outputs`.

    As in nccl-tests, a case's size is that of the larger of a call's two tensors.
    """

    def __init__(
        self, case: Case, rank: int, size: int, device: torch.device, collective: str = "allreduce"
    ) -> None:
        self.calls = min(max(_BYTES_OF_A_TURN // case.size, 1), MOST_CALLS)
        # Each rank must send this part of the size. So busbw can be compared with a link's speed,
        # whatever the number of ranks.
        share = (size - 1) / size
        factors = {"allreduce": 2 * share, "broadcast": 1.0, "sendrecv": 1.0, "barrier": 0.0}
        self.bus_factor = factors.get(collective, share)
        dtype = getattr(torch, DATATYPES[case.datatype][0])
        if collective == "allreduce":
            total = self.calls * case.count
            period = min(total, _PERIOD)
            everyone = torch.stack([_contribution(case.op, r, size, period) for r in range(size)])
            reduction = {"avg": "mean", "min": "amin", "max": "amax"}.get(case.op, case.op)
            self._mine, self._expected = (
                pattern.to(device, dtype).repeat(-(-total // period))[:total].view(self.calls, -1)
                for pattern in (everyone[rank], getattr(everyone.double(), reduction)(dim=0))
            )
        else:
            self._mine, self._expected = (
                tensor.to(device).repeat(self.calls, 1)
                for tensor in _input_and_result(collective, case.count, rank, size)
            )
        self._never_a_result = _LARGEST + 1 if collective == "allreduce" else -1
        # Only a floating-point average rounds, at most once for each rank.
        is_inexact = case.op == "avg" and dtype.is_floating_point
        self._tolerance = size * torch.finfo(dtype).eps if is_inexact else 0.0
        self._inputs, self._outputs = self._mine.clone(), self._expected.clone()
        self.inputs, self.outputs = self._inputs.unbind(), self._outputs.unbind()

    def in_shared_memory(self) -> "Operands":
        """Return the same case on tensors from `hvd.empty`. Every rank calls this."""
        twin = copy.copy(self)
        twin._inputs, twin._outputs = (
            hvd.empty(each.shape, each.dtype).copy_(each) for each in (self._inputs, self._outputs)
        )
        twin.inputs, twin.outputs = twin._inputs.unbind(), twin._outputs.unbind()
        return twin

    def refill(self) -> None:
        self._inputs.copy_(self._mine)

    def spoil_outputs(self) -> None:
        """Keep one contender's results from passing for the next one's."""
        self._outputs.fill_(self._never_a_result)

    def count_wrong(self, call: int, result: Tensor) -> int:
        expected = self._expected[call]
        if self._tolerance:
            right = torch.isclose(result, expected, rtol=self._tolerance, atol=0)
        else:
            right = result == expected
        return expected.numel() - int(right.count_nonzero())


def _contribution(op: str, rank: int, size: int, count: int) -> Tensor:
    """Return small whole numbers that differ between ranks, and that any rank can compute."""
    # Where all ranks together would pass _LARGEST, they take turns from element to element.
    if op == "prod":
        low, high, contributors = 1, 3, 4
    elif op in ("sum", "avg"):
        low, high, contributors = 0, max(_LARGEST // size, 1), _LARGEST
    else:
        low, high, contributors = 0, _LARGEST, size
    values = torch.randint(low, high + 1, (count,), generator=torch.Generator().manual_seed(rank))
    return values.where((torch.arange(count) + rank) % size < contributors, low)


def _input_and_result(collective: str, count: int, rank: int, size: int) -> tuple[Tensor, Tensor]:
    """Return whole numbers that float32 adds exactly, for a collective other than allreduce."""
    part = count // size

    def of(who: int, start: int = 0, length: int = count) -> Tensor:
        return ((torch.arange(start, start + length) * (2 * who + 1) + who) % 1021).float()

    sources = {"broadcast": 0, "sendrecv": (rank - 1) % size, "barrier": rank}
    if collective in sources:
        return of(rank), of(sources[collective])
    if collective == "allgather":
        return of(rank, 0, part), torch.cat([of(r, 0, part) for r in range(size)])
    received = torch.stack([of(r, rank * part, part) for r in range(size)])
    return of(rank), received.flatten() if collective == "alltoall" else received.sum(0)
