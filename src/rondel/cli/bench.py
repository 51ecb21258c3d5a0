"""`rondel bench`: the flags of the benchmarks in `rondel.bench`."""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rondel._settings import ALGORITHMS
from rondel.bench import sweep
from rondel.bench.outcome import BenchError, Outcome
from rondel.cli.parser import at_least, some_of, speaks_for_job

_WORKLOADS = ("wide", "transformer", "many")
_DEFAULT = " (default: %(default)s)"


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="time Rondel beside its alternatives",
        description="Time Rondel beside its alternatives, in turns within one job. "
        "Start it with a launcher: mpirun -n 2 rondel bench allreduce",
    )
    benchmarks = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    for collective in sweep.COLLECTIVES:
        _register_collective(benchmarks, collective)
    _register_step(benchmarks)
    _register_memory(benchmarks)
    _register_kernel(benchmarks)
    _register_overhead(benchmarks)


def _register_collective(benchmarks: Any, collective: str) -> None:
    what = "each allreduce algorithm" if collective == "allreduce" else collective
    summary = f"{what}, beside MPI's and Gloo's, or on a GPU NCCL's"
    parser = benchmarks.add_parser(
        collective, help=summary, description=f"Time {summary}, with nccl-tests' flags."
    )
    flag = parser.add_argument
    size = {"type": _size, "metavar": "SIZE"}
    flag("-b", "--minbytes", **size, default="4", help="smallest size, with K, M or G" + _DEFAULT)
    flag("-e", "--maxbytes", **size, default="64M", help="largest size" + _DEFAULT)
    _add_count(parser, "-f", "--stepfactor", 2, 4, "factor from one size to the next")
    _add_count(parser, "-n", "--iters", 1, 20, "timed turns of each contender")
    _add_count(parser, "-w", "--warmup_iters", 0, 5, "untimed turns before them")
    _add_count(parser, "-c", "--check", 0, 1, "untimed turns whose results are checked")
    is_allreduce = collective == "allreduce"
    datatypes, ops = (tuple(sweep.DATATYPES), sweep.OPS) if is_allreduce else (("float",), ("sum",))
    _add_names(parser, ("-d", "--datatype"), datatypes, "float")
    _add_names(parser, ("-o", "--op"), ops, "sum")
    for names in ("-g", "--ngpus"), ("-t", "--nthreads"):
        flag(*names, type=int, choices=[1], help="for each rank; start more ranks for more")
    ours = ALGORITHMS if is_allreduce else ("auto",)
    _add_names(parser, ("--contenders",), (*ours, *sweep.PEERS), "all")
    _add_shared(parser)
    parser.set_defaults(run=partial(_collective, parser, collective, ours))


def _register_step(benchmarks: Any) -> None:
    summary = "a training step, sharded and not, beside DDP and beside no communication"
    parser = benchmarks.add_parser("step", help=summary, description=f"Time {summary}.")
    _add_count(parser, "-n", "--iters", 1, 15, "timed steps of each contender")
    _add_count(parser, "-w", "--warmup_iters", 0, 3, "untimed steps before them")
    _add_names(parser, ("--workloads",), _WORKLOADS, "all")
    parser.add_argument("--fused", action="store_true", help="use AdamW with fused=True")
    _add_shared(parser)
    parser.set_defaults(run=_step)


def _register_memory(benchmarks: Any) -> None:
    summary = "the peak memory of training, sharded and not, beside DDP's"
    parser = benchmarks.add_parser("memory", help=summary, description=f"Measure {summary}.")
    _add_count(parser, "-p", "--millions", 1, 100, "of parameters")
    _add_count(parser, "-n", "--iters", 1, 3, "steps of each contender")
    _add_shared(parser)
    parser.set_defaults(run=_memory)


def _register_kernel(benchmarks: Any) -> None:
    summary = "the kernel that adds two buffers, beside a plain copy"
    parser = benchmarks.add_parser("kernel", help=summary, description=f"Time {summary}.")
    parser.add_argument("--size", type=_size, default="1G", help="of each buffer" + _DEFAULT)
    _add_count(parser, "-n", "--iters", 1, 20, "timed turns of each contender")
    _add_count(parser, "-w", "--warmup_iters", 0, 5, "untimed turns before them")
    _add_shared(parser)
    parser.set_defaults(run=_kernel)


def _register_overhead(benchmarks: Any) -> None:
    summary = "the cost of each parameter tensor, and of being idle"
    parser = benchmarks.add_parser("overhead", help=summary, description=f"Measure {summary}.")
    _add_count(parser, "-p", "--tensors", 10, 20_000, "in the larger model; the other has a tenth")
    _add_count(parser, "-s", "--seconds", 1, 6, "to be idle for, and to wait for")
    _add_count(parser, "-n", "--iters", 1, 11, "timed turns of each contender")
    _add_count(parser, "-w", "--warmup_iters", 0, 4, "untimed turns before them")
    _add_shared(parser)
    parser.set_defaults(run=_overhead)


def _add_count(
    parser: argparse.ArgumentParser, short: str, long: str, least: int, default: int, meaning: str
) -> None:
    parser.add_argument(
        short, long, type=at_least(least), default=default, metavar="N", help=meaning + _DEFAULT
    )


def _add_names(
    parser: argparse.ArgumentParser, flags: tuple[str, ...], known: tuple[str, ...], default: str
) -> None:
    meaning = f"all, or a comma-separated list from: {', '.join(known)}"
    parser.add_argument(
        *flags, type=some_of(*known), default=default, metavar="NAMES", help=meaning + _DEFAULT
    )


def _add_shared(parser: argparse.ArgumentParser) -> None:
    devices = tuple(sweep.PEERS_BY_DEVICE)
    parser.add_argument("--device", choices=devices, default="cpu", help="of the data" + _DEFAULT)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")


def _size(text: str) -> int:
    try:
        return sweep.parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _collective(
    parser: argparse.ArgumentParser,
    collective: str,
    ours: tuple[str, ...],
    arguments: argparse.Namespace,
) -> int:
    if arguments.minbytes > arguments.maxbytes:
        parser.error(
            f"the smallest size (-b, {arguments.minbytes} bytes) is above "
            f"the largest (-e, {arguments.maxbytes} bytes)"
        )
    everyone = (*ours, *sweep.PEERS_BY_DEVICE[arguments.device])
    names = everyone if arguments.contenders == (*ours, *sweep.PEERS) else arguments.contenders
    if unable := [name for name in names if name not in everyone]:
        parser.error(f"{unable[0]} does not run with --device {arguments.device}")
    from rondel.bench import allreduce, movement

    sizes = sweep.sizes(arguments.minbytes, arguments.maxbytes, arguments.stepfactor)
    benchmark = partial(
        allreduce.run
        if collective == "allreduce"
        else partial(movement.run, collective=collective),
        cases=sweep.cases(
            sizes[:1] if collective == "barrier" else sizes, arguments.datatype, arguments.op
        ),
        names=names,
        rounds=arguments.iters,
        warmup=arguments.warmup_iters,
        checks=arguments.check,
    )
    return _run(benchmark, arguments)


def _step(arguments: argparse.Namespace) -> int:
    from rondel.bench import step

    benchmark = partial(
        step.run,
        names=arguments.workloads,
        rounds=arguments.iters,
        warmup=arguments.warmup_iters,
        fused=arguments.fused,
    )
    return _run(benchmark, arguments)


def _memory(arguments: argparse.Namespace) -> int:
    from rondel.bench import memory

    return _run(partial(memory.run, millions=arguments.millions, steps=arguments.iters), arguments)


def _kernel(arguments: argparse.Namespace) -> int:
    from rondel.bench import kernel

    turns = {"rounds": arguments.iters, "warmup": arguments.warmup_iters}
    return _run(partial(kernel.run, size=arguments.size, **turns), arguments)


def _overhead(arguments: argparse.Namespace) -> int:
    from rondel.bench import overhead

    sizes = {"counts": (arguments.tensors // 10, arguments.tensors), "seconds": arguments.seconds}
    turns = {"rounds": arguments.iters, "warmup": arguments.warmup_iters}
    return _run(partial(overhead.run, **sizes, **turns), arguments)


def _run(benchmark: Callable[..., Outcome], arguments: argparse.Namespace) -> int:
    from rondel.bench.job import Job

    destination: Path | None = arguments.json
    try:
        with Job(arguments.device) as job:
            if destination:
                # Find out before minutes of measuring, and without emptying an earlier result.
                job.on_rank_zero(lambda: destination.open("a").close(), "write the --json file")
            outcome = benchmark(job)
            if destination:
                text = json.dumps({**job.facts(), **outcome.figures}, indent=2) + "\n"
                job.on_rank_zero(lambda: destination.write_text(text), "write the --json file")
            if outcome.failure:
                raise BenchError(outcome.failure)
    except BenchError as error:
        if speaks_for_job():
            print(f"rondel bench: error: {error}", file=sys.stderr, flush=True)
        return 1
    return 0
