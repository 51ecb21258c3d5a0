"""Rondel's collective is timed and checked beside MPI's and Gloo's, or on a GPU beside NCCL's."""

from collections.abc import Sequence
from functools import partial

import torch

from rondel.bench.cases import SHARED, Case
from rondel.bench.collectives import table
from rondel.bench.collectives.contenders import make_contender
from rondel.bench.collectives.operands import MOST_CALLS, Operands
from rondel.bench.collectives.table import Measurement, TableRow
from rondel.bench.job import BenchJob
from rondel.bench.outcome import Outcome
from rondel.bench.timing import Turn, call_each, time_in_turns


def run(
    job: BenchJob,
    *,
    collective: str,
    cases: Sequence[Case],
    contenders: Sequence[str],
    iters: int,
    warmup: int,
    check: int,
) -> Outcome:
    """Print each case's rows as soon as they are known. `check` counts the checked turns."""
    libraries = {name: make_contender(name, collective, job) for name in contenders}
    job.introduce(
        f"A time is for one {collective} on the slowest rank: the median of {iters} turns, after "
        f"{warmup} to warm up.",
        f"A turn is one call, or up to {MOST_CALLS} small ones. "
        f"#wrong counts elements on all ranks, in {check} more.",
        *dict.fromkeys(library.note for library in libraries.values()),
    )
    job.say("#\n" + table.heading())

    def measure(
        case: Case, operands: dict[str, Operands], calls: dict[str, list[Turn]], *, in_place: bool
    ) -> dict[str, Measurement]:
        turns = {name: partial(call_each, bound) for name, bound in calls.items()}
        seconds = time_in_turns(
            job, turns, iters=iters, warmup=warmup, prepare=lambda name: operands[name].refill()
        )
        measured = {}
        for name, bound in calls.items():
            its = operands[name]
            wrong = sum(_count_wrong(its, bound, in_place=in_place) for _ in range(check))
            total = sum(job.comm.allgather(wrong)) if check else None
            time = seconds[name] / its.calls
            algbw = case.size / time / 1e9
            measured[name] = Measurement(time * 1e6, algbw, algbw * its.bus_factor, total)
        return measured

    def measure_both_forms(case: Case) -> tuple[dict[str, Measurement], dict[str, Measurement]]:
        """Return the out-of-place and the in-place figures. Only allreduce has both."""
        usual = Operands(case, job.rank, job.size, job.device.place, collective)
        operands = {n: usual.in_shared_memory() if n == SHARED else usual for n in libraries}
        pairs = {n: list(zip(o.inputs, o.outputs, strict=True)) for n, o in operands.items()}
        if collective != "allreduce":
            calls = {
                name: [library.bind(collective, tensor, output) for tensor, output in pairs[name]]
                for name, library in libraries.items()
            }
            # As in nccl-tests, sendrecv goes in the in-place columns, though it has an output.
            only = measure(case, operands, calls, in_place=collective in ("broadcast", "barrier"))
            return ({}, only) if collective in ("broadcast", "barrier", "sendrecv") else (only, {})
        able = [(name, library) for name, library in libraries.items() if library.supports(case)]
        calls = {n: [each.allreduce(case, t, out) for t, out in pairs[n]] for n, each in able}
        out_of_place = measure(case, operands, calls, in_place=False)
        calls = {n: [each.allreduce(case, t, t) for t, _ in pairs[n]] for n, each in able}
        return out_of_place, measure(case, operands, calls, in_place=True)

    if collective != "allreduce":
        # The other collectives need a count that the ranks can divide equally.
        counts = dict.fromkeys(-(-case.count // job.size) * job.size for case in cases)
        op = "sum" if collective == "reducescatter" else "none"
        cases = [Case(count, "float", op) for count in counts]
    rows: list[TableRow] = []
    for case in cases:
        out_of_place, in_place = measure_both_forms(case)
        for name in contenders:
            rows.append(TableRow(case, name, out_of_place.get(name), in_place.get(name)))
            job.say(str(rows[-1]))
    if ratios := table.ratios(rows):
        job.say(ratios)
    figures = {"collective": collective, "rounds": iters, "warmup": warmup}
    culprits = ", ".join(dict.fromkeys(row.contender for row in rows if row.is_wrong))
    failure = f"wrong results from {culprits}" if culprits else None
    return Outcome(figures | {"rows": [row.record() for row in rows]}, failure)


def _count_wrong(operands: Operands, calls: Sequence[Turn], *, in_place: bool) -> int:
    operands.refill()
    operands.spoil_outputs()
    pairs = zip([call() for call in calls], operands.outputs, strict=True)
    outputs = [new if isinstance(new, torch.Tensor) else given for new, given in pairs]
    # In place, only the caller's own tensor counts, whatever the call returns.
    results = operands.inputs if in_place else outputs
    return sum(operands.count_wrong(call, result) for call, result in enumerate(results))
