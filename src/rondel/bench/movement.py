"""Times and checks the collectives other than allreduce: Rondel's, MPI's and torch's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import rondel.torch as hvd
from rondel.bench import table
from rondel.bench.job import Job
from rondel.bench.operands import calls_in_a_turn
from rondel.bench.outcome import Outcome
from rondel.bench.sweep import Case
from rondel.bench.table import Figures, Row
from rondel.bench.timing import time_in_turns


@dataclass(frozen=True)
class Operands:
    """One rank's. As in nccl-tests, a size is that of the larger of the two tensors."""

    input: Tensor
    expected: Tensor
    bus_factor: float


def operands(collective: str, count: int, rank: int, size: int) -> Operands:
    """`count` is a multiple of `size`. The values are whole numbers that float32 adds exactly."""
    part, share = count // size, (size - 1) / size

    def of(who: int, start: int = 0, length: int = count) -> Tensor:
        return ((torch.arange(start, start + length) * (2 * who + 1) + who) % 1021).float()

    if collective in ("broadcast", "sendrecv", "barrier"):
        source = {"broadcast": 0, "sendrecv": (rank - 1) % size, "barrier": rank}[collective]
        return Operands(of(rank), of(source), float(collective != "barrier"))
    if collective == "allgather":
        return Operands(of(rank, 0, part), torch.cat([of(r, 0, part) for r in range(size)]), share)
    mine = torch.stack([of(r, rank * part, part) for r in range(size)])
    return Operands(of(rank), mine.flatten() if collective == "alltoall" else mine.sum(0), share)


def run(
    job: Job,
    *,
    collective: str,
    cases: Sequence[Case],
    names: Sequence[str],
    rounds: int,
    warmup: int,
    checks: int,
) -> Outcome:
    if {"gloo", "nccl"} & set(names):
        job.start_torch_distributed()
    job.say(job.describe())
    job.say(
        f"# A time is for one {collective} on the slowest rank: the median of {rounds} turns, "
        f"after {warmup} to warm up.\n# Out of place, Rondel allocates its result in each call; "
        "the others write into buffers made beforehand.\n#\n" + table.heading()
    )
    rows: list[Row] = []
    op = "sum" if collective == "reducescatter" else "none"
    for count in dict.fromkeys(-(-case.count // job.size) * job.size for case in cases):
        case = Case(count, "float", op)
        found = _measure(job, collective, case, names, rounds, warmup, checks)
        in_place = collective in ("broadcast", "sendrecv", "barrier")
        measured = [Row(case, name, *((None, f) if in_place else (f, None))) for name, f in found]
        job.say("\n".join(map(table.line, measured)))
        rows += measured
    return table.conclude(job, rows, {"collective": collective, "rounds": rounds, "warmup": warmup})


def _measure(
    job: Job,
    collective: str,
    case: Case,
    names: Sequence[str],
    rounds: int,
    warmup: int,
    checks: int,
) -> list[tuple[str, Figures]]:
    given, place = operands(collective, case.count, job.rank, job.size), job.device.place
    start, expected, calls = given.input.to(place), given.expected.to(place), calls_in_a_turn(case)
    inputs, outputs = start.repeat(calls, 1), expected.repeat(calls, 1)
    binders = {"auto": _rondel, "mpi": _mpi, "gloo": _torch, "nccl": _torch}
    bound = {
        name: [binders[name](job, collective, *pair) for pair in zip(inputs, outputs, strict=True)]
        for name in names
    }

    def turn(name: str) -> None:
        for call in bound[name]:
            call()

    def count_wrong(name: str) -> int:
        inputs.copy_(start), outputs.fill_(-1)
        defaults = inputs if collective in ("broadcast", "barrier") else outputs
        results = [(call(), default) for call, default in zip(bound[name], defaults, strict=True)]
        return sum(int(((r if torch.is_tensor(r) else d) != expected).sum()) for r, d in results)

    turns = {name: partial(turn, name) for name in names}
    prepare = partial(inputs.copy_, start)
    seconds = time_in_turns(job, turns, rounds=rounds, warmup=warmup, prepare=prepare)
    found = []
    for name in names:
        wrong = (
            job.comm.allreduce(sum(count_wrong(name) for _ in range(checks))) if checks else None
        )
        found.append((name, Figures.of(case.size, given.bus_factor, seconds[name] / calls, wrong)))
    return found


def _rondel(job: Job, collective: str, input: Tensor, output: Tensor) -> Callable[[], Any]:
    def pass_on() -> Tensor:
        if job.size == 1:
            return output.copy_(input)
        sending = hvd.send_async(input, (job.rank + 1) % job.size)
        hvd.recv(output, (job.rank - 1) % job.size)
        hvd.synchronize(sending)
        return output

    calls: dict[str, Callable[[], Any]] = {
        "broadcast": partial(hvd.broadcast_, input, 0),
        "allgather": partial(hvd.allgather, input),
        "reducescatter": partial(hvd.reducescatter, input, op=hvd.Sum),
        "alltoall": partial(hvd.alltoall, input),
        "sendrecv": pass_on,
        "barrier": hvd.barrier,
    }
    return calls[collective]


def _mpi(job: Job, collective: str, input: Tensor, output: Tensor) -> Callable[[], Any]:
    from mpi4py import MPI

    sent, received = (
        (MPI.buffer.fromaddress(t.data_ptr(), t.nbytes), MPI.FLOAT) for t in (input, output)
    )
    ahead, behind = (job.rank + 1) % job.size, (job.rank - 1) % job.size
    calls: dict[str, Callable[[], Any]] = {
        "broadcast": partial(job.comm.Bcast, sent, 0),
        "allgather": partial(job.comm.Allgather, sent, received),
        "reducescatter": partial(job.comm.Reduce_scatter_block, sent, received, MPI.SUM),
        "alltoall": partial(job.comm.Alltoall, sent, received),
        "sendrecv": partial(job.comm.Sendrecv, sent, ahead, 0, received, behind),
        "barrier": job.comm.Barrier,
    }
    return calls[collective]


def _torch(job: Job, collective: str, input: Tensor, output: Tensor) -> Callable[[], Any]:
    def pass_on() -> Tensor:
        if job.size == 1:
            return output.copy_(input)
        sending = dist.P2POp(dist.isend, input, (job.rank + 1) % job.size)
        receiving = dist.P2POp(dist.irecv, output, (job.rank - 1) % job.size)
        for request in dist.batch_isend_irecv([sending, receiving]):
            request.wait()
        return output

    # Newer versions of torch have renamed these two.
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    calls: dict[str, Callable[[], Any]] = {
        "broadcast": partial(dist.broadcast, input, 0),
        "allgather": partial(gather, output, input),
        "reducescatter": partial(scatter, output, input),
        "alltoall": partial(dist.all_to_all_single, output, input),
        "sendrecv": pass_on,
        "barrier": dist.barrier,
    }
    return calls[collective]
