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
    _register_allreduce(benchmarks)
    _register_step(benchmarks)


def _register_allreduce(benchmarks: Any) -> None:
    summary = "each allreduce algorithm, beside the MPI library's own and Gloo's"
    parser = benchmarks.add_parser(
        "allreduce", help=summary, description=f"Time {summary}, with nccl-tests' flags."
    )
    flag = parser.add_argument
    size = {"type": _size, "metavar": "SIZE"}
    flag("-b", "--minbytes", **size, default="4", help="smallest size, with K, M or G" + _DEFAULT)
    flag("-e", "--maxbytes", **size, default="64M", help="largest size" + _DEFAULT)
    _add_count(parser, "-f", "--stepfactor", 2, 4, "factor from one size to the next")
    _add_count(parser, "-n", "--iters", 1, 20, "timed turns of each contender")
    _add_count(parser, "-w", "--warmup_iters", 0, 5, "untimed turns before them")
    _add_count(parser, "-c", "--check", 0, 1, "untimed turns whose results are checked")
    _add_names(parser, ("-d", "--datatype"), tuple(sweep.DATATYPES), "float")
    _add_names(parser, ("-o", "--op"), sweep.OPS, "sum")
    for names in ("-g", "--ngpus"), ("-t", "--nthreads"):
        flag(*names, type=int, choices=[1], help="for each rank; start more ranks for more")
    _add_names(parser, ("--contenders",), (*ALGORITHMS, *sweep.PEERS), "all")
    _add_json(parser)
    parser.set_defaults(run=partial(_allreduce, parser))


def _register_step(benchmarks: Any) -> None:
    summary = "a training step, beside DDP and beside no communication"
    parser = benchmarks.add_parser("step", help=summary, description=f"Time {summary}.")
    _add_count(parser, "-n", "--iters", 1, 15, "timed steps of each contender")
    _add_count(parser, "-w", "--warmup_iters", 0, 3, "untimed steps before them")
    _add_names(parser, ("--workloads",), _WORKLOADS, "all")
    parser.add_argument("--fused", action="store_true", help="use AdamW with fused=True")
    _add_json(parser)
    parser.set_defaults(run=_step)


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


def _add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")


def _size(text: str) -> int:
    try:
        return sweep.parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _allreduce(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if arguments.minbytes > arguments.maxbytes:
        parser.error(
            f"the smallest size (-b, {arguments.minbytes} bytes) is above "
            f"the largest (-e, {arguments.maxbytes} bytes)"
        )
    from rondel.bench import allreduce

    sizes = sweep.sizes(arguments.minbytes, arguments.maxbytes, arguments.stepfactor)
    benchmark = partial(
        allreduce.run,
        cases=sweep.cases(sizes, arguments.datatype, arguments.op),
        names=arguments.contenders,
        rounds=arguments.iters,
        warmup=arguments.warmup_iters,
        checks=arguments.check,
    )
    return _run(benchmark, arguments.json)


def _step(arguments: argparse.Namespace) -> int:
    from rondel.bench import step

    benchmark = partial(
        step.run,
        names=arguments.workloads,
        rounds=arguments.iters,
        warmup=arguments.warmup_iters,
        fused=arguments.fused,
    )
    return _run(benchmark, arguments.json)


def _run(benchmark: Callable[..., Outcome], destination: Path | None) -> int:
    from rondel.bench.job import Job

    try:
        with Job() as job:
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
