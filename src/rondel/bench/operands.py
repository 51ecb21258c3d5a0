"""The buffers of one allreduce case, and the result that they must end with."""

import torch

from rondel.bench.sweep import DATATYPES, Case

# The data repeat with a prime period, so that a misplaced chunk does not land on its own copy.
_PERIOD = 65_521
# Results stay at or below this. Every type holds such whole numbers exactly, so the order of the
# additions does not matter, and nothing overflows.
_LARGEST = 120
_NEVER_A_RESULT = _LARGEST + 1

# One small call is shorter than the spread with which ranks leave a barrier, so a turn makes
# several. Each has buffers of its own: reducing one buffer again and again would overflow.
MOST_CALLS = 16
_BYTES_OF_A_TURN = 256 * 1024


def calls_in_a_turn(case: Case) -> int:
    return min(max(_BYTES_OF_A_TURN // case.size, 1), MOST_CALLS)


class Operands:
    """A turn reduces each of `inputs` once: into its fellow in `outputs`, or in place."""

    def __init__(self, case: Case, rank: int, size: int, device: torch.device) -> None:
        self.calls = calls_in_a_turn(case)
        dtype = getattr(torch, DATATYPES[case.datatype][0])
        total = self.calls * case.count
        period = min(total, _PERIOD)

        def spread(pattern: torch.Tensor) -> torch.Tensor:
            repeated = pattern.to(device, dtype).repeat(-(-total // period))
            return repeated[:total].view(self.calls, case.count)

        everyone = torch.stack([_contribution(case.op, r, size, period) for r in range(size)])
        self._mine = spread(everyone[rank])
        self._expected = spread(_reduce(case.op, everyone))
        # Only a floating-point average rounds, at most once for each rank.
        rounds = case.op == "avg" and dtype.is_floating_point
        self._tolerance = size * torch.finfo(dtype).eps if rounds else 0.0
        self._inputs = self._mine.clone()
        self._outputs = self._mine.clone()
        self.inputs = self._inputs.unbind()
        self.outputs = self._outputs.unbind()

    def refill(self) -> None:
        self._inputs.copy_(self._mine)

    def spoil_outputs(self) -> None:
        """Keeps one contender's results from passing for the next one's."""
        self._outputs.fill_(_NEVER_A_RESULT)

    def count_wrong(self, call: int, result: torch.Tensor) -> int:
        expected = self._expected[call]
        if self._tolerance:
            right = torch.isclose(result, expected, rtol=self._tolerance, atol=0)
        else:
            right = result == expected
        return expected.numel() - int(right.count_nonzero())


def _contribution(op: str, rank: int, size: int, count: int) -> torch.Tensor:
    """Small whole numbers that differ between ranks, and that any rank can compute."""
    # Where all ranks together would pass _LARGEST, they take turns from element to element.
    if op == "prod":
        low, high, contributors = 1, 3, 4
    elif op in ("sum", "avg"):
        low, high, contributors = 0, max(_LARGEST // size, 1), _LARGEST
    else:
        low, high, contributors = 0, _LARGEST, size
    values = torch.randint(low, high + 1, (count,), generator=torch.Generator().manual_seed(rank))
    return values.where((torch.arange(count) + rank) % size < contributors, low)


def _reduce(op: str, everyone: torch.Tensor) -> torch.Tensor:
    reduction = {"avg": "mean", "min": "amin", "max": "amax"}.get(op, op)
    return getattr(everyone.double(), reduction)(dim=0)
