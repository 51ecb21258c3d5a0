"""Times and checks allreduce: Rondel's algorithms, and MPI's and Gloo's, or NCCL's."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch

from rondel.bench import table
from rondel.bench.contenders import Call, Contender, contender
from rondel.bench.job import Job
from rondel.bench.operands import MOST_CALLS, Operands
from rondel.bench.outcome import Outcome
from rondel.bench.sweep import Case
from rondel.bench.table import Figures, Row
from rondel.bench.timing import time_in_turns


def run(
    job: Job, *, cases: Sequence[Case], names: Sequence[str], rounds: int, warmup: int, checks: int
) -> Outcome:
    contenders = {name: contender(name, job) for name in names}
    job.say(job.describe())
    job.say(
        f"# A time is for one call on the slowest rank: the median of {rounds} turns, after "
        f"{warmup} to warm up.\n"
        f"# A turn is one call, or up to {MOST_CALLS} small ones. "
        f"#wrong counts elements on all ranks, in {checks} more."
    )
    for note in dict.fromkeys(each.note for each in contenders.values()):
        job.say(f"# {note}")
    job.say("#\n" + table.heading())

    rows: list[Row] = []
    for case in cases:
        measured = _measure(job, case, contenders, rounds=rounds, warmup=warmup, checks=checks)
        job.say("\n".join(map(table.line, measured)))
        rows += measured
    return table.conclude(
        job, rows, {"collective": "allreduce", "rounds": rounds, "warmup": warmup}
    )


def _measure(
    job: Job,
    case: Case,
    contenders: Mapping[str, Contender],
    *,
    rounds: int,
    warmup: int,
    checks: int,
) -> list[Row]:
    operands = Operands(case, job.rank, job.size, job.device.place)
    bus_factor = 2 * (job.size - 1) / job.size
    able = {name: each for name, each in contenders.items() if each.supports(case)}

    def figures(calls: dict[str, list[Call]], results: Sequence[torch.Tensor]) -> dict:
        turns = {name: partial(_take_turn, bound) for name, bound in calls.items()}
        seconds = time_in_turns(job, turns, rounds=rounds, warmup=warmup, prepare=operands.refill)
        found = {}
        for name, bound in calls.items():
            wrong = sum(_count_wrong(operands, bound, results) for _ in range(checks))
            total = job.comm.allreduce(wrong) if checks else None
            found[name] = Figures.of(case.size, bus_factor, seconds[name] / operands.calls, total)
        return found

    pairs = list(zip(operands.inputs, operands.outputs, strict=True))
    out_of_place = figures(
        {name: [each.out_of_place(case, *pair) for pair in pairs] for name, each in able.items()},
        operands.outputs,
    )
    in_place = figures(
        {name: [each.in_place(case, t) for t in operands.inputs] for name, each in able.items()},
        operands.inputs,
    )
    return [Row(case, name, out_of_place.get(name), in_place.get(name)) for name in contenders]


def _take_turn(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def _count_wrong(operands: Operands, calls: Sequence[Call], results: Sequence[torch.Tensor]) -> int:
    operands.refill()
    operands.spoil_outputs()
    returned = [call() for call in calls]
    # In place, only the caller's own tensor counts, whatever the call returns.
    if results is operands.outputs:
        pairs = zip(returned, results, strict=True)
        results = [new if isinstance(new, torch.Tensor) else given for new, given in pairs]
    return sum(operands.count_wrong(call, result) for call, result in enumerate(results))
