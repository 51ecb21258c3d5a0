"""`rondel bench`: the flags of the benchmarks in `rondel.bench`."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rondel._bootstrap import launchers
from rondel._settings import ALGORITHMS
from rondel.bench import sweep
from rondel.bench.outcome import BenchError, Outcome
from rondel.cli import bench_alone
from rondel.cli.parser import (
    DEFAULT,
    add_count,
    add_names,
    add_sizes,
    at_least,
    size_in_bytes,
    speaks_for_job,
)

_WORKLOADS = ("wide", "transformer", "many")
_TARGETS = ("kernel", "call", "resnet50", "gpt2", "many", "wide", "transformer")
_METHODS: tuple[str, ...]
_METHODS = ("none", "fp16", "bf16", "int8", "qsgd", "terngrad", "sign", "top_k", "dgc", "random_k")
_METHODS += ("power_sgd", "local_sgd", "diloco", "sma", "pairs", "overlap_forward")


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="time Rondel beside its alternatives",
        description="Time Rondel beside its alternatives, in turns within one job. "
        "A benchmark starts its own ranks on this host, unless a launcher has started it, as in "
        "`rondel run -np 8 -H a:4,b:4 rondel bench allreduce`. `sweep` launches them all.",
    )
    benchmarks = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    for collective in sweep.COLLECTIVES:
        _register_collective(benchmarks, collective)
    _register_step(benchmarks)
    _register_memory(benchmarks)
    _register_kernel(benchmarks)
    _register_targets(benchmarks)
    _register_overhead(benchmarks)
    _register_commit(benchmarks)
    _register_slow_links(benchmarks)
    bench_alone.register(benchmarks)


def _register_collective(benchmarks: Any, collective: str) -> None:
    what = "each allreduce algorithm" if collective == "allreduce" else collective
    summary = f"{what}, beside MPI's and Gloo's, or on a GPU NCCL's"
    parser = benchmarks.add_parser(
        collective, help=summary, description=f"Time {summary}, with nccl-tests' flags."
    )
    flag = parser.add_argument
    add_sizes(parser)
    add_count(parser, "-n", "--iters", 1, 20, "timed turns of each contender")
    add_count(parser, "-w", "--warmup_iters", 0, 5, "untimed turns before them")
    add_count(parser, "-c", "--check", 0, 1, "untimed turns whose results are checked")
    is_allreduce = collective == "allreduce"
    datatypes, ops = (tuple(sweep.DATATYPES), sweep.OPS) if is_allreduce else (("float",), ("sum",))
    add_names(parser, ("-d", "--datatype"), datatypes, "float")
    add_names(parser, ("-o", "--op"), ops, "sum")
    for names in ("-g", "--ngpus"), ("-t", "--nthreads"):
        flag(*names, type=int, choices=[1], help="for each rank; start more ranks for more")
    ours = ALGORITHMS if is_allreduce else ("auto",)
    add_names(parser, ("--contenders",), (*ours, *sweep.PEERS), "all")
    _add_shared(parser)
    parser.set_defaults(run=partial(_collective, parser, collective, ours))


def _register_step(benchmarks: Any) -> None:
    summary = "a training step, sharded and not, beside DDP and beside no communication"
    parser = benchmarks.add_parser("step", help=summary, description=f"Time {summary}.")
    add_count(parser, "-n", "--iters", 1, 15, "timed steps of each contender")
    add_count(parser, "-w", "--warmup_iters", 0, 3, "untimed steps before them")
    add_names(parser, ("--workloads",), _WORKLOADS, "all")
    parser.add_argument("--fused", action="store_true", help="use AdamW with fused=True")
    _add_shared(parser)
    parser.set_defaults(run=_step)


def _register_memory(benchmarks: Any) -> None:
    summary = "the peak memory of training, sharded and not, beside DDP's"
    parser = benchmarks.add_parser("memory", help=summary, description=f"Measure {summary}.")
    add_count(parser, "-p", "--millions", 1, 100, "of parameters")
    add_count(parser, "-n", "--iters", 1, 3, "steps of each contender")
    _add_shared(parser)
    parser.set_defaults(run=_memory)


def _register_kernel(benchmarks: Any) -> None:
    summary = "the kernel that adds two buffers, beside a plain copy"
    parser = benchmarks.add_parser("kernel", help=summary, description=f"Time {summary}.")
    parser.add_argument("--size", type=size_in_bytes, default="1G", help="of each buffer" + DEFAULT)
    add_count(parser, "-n", "--iters", 1, 20, "timed turns of each contender")
    add_count(parser, "-w", "--warmup_iters", 0, 5, "untimed turns before them")
    _add_shared(parser, ranks=1)
    parser.set_defaults(run=_kernel)


def _register_targets(benchmarks: Any) -> None:
    summary = "the kernel, a small allreduce and training steps against their targets on a GPU"
    parser = benchmarks.add_parser("targets", help=summary, description=f"Judge {summary}.")
    flag = parser.add_argument
    add_names(parser, ("--parts",), _TARGETS, "all")
    add_count(parser, "-n", "--iters", 1, 21, "timed turns of each contender")
    add_count(parser, "-w", "--warmup_iters", 0, 4, "untimed turns before them")
    flag("--tiny", action="store_true", help="try the code on tiny sizes, and judge nothing")
    flag("--journal", type=Path, metavar="FILE", help="append each figure as a line of JSON")
    _add_shared(parser)
    parser.set_defaults(run=_targets)


def _register_overhead(benchmarks: Any) -> None:
    summary = "the cost of each parameter tensor, of being idle, and of a timeline"
    parser = benchmarks.add_parser("overhead", help=summary, description=f"Measure {summary}.")
    add_count(parser, "-p", "--tensors", 10, 20_000, "in the larger model; the other has a tenth")
    add_count(parser, "-s", "--seconds", 1, 6, "to be idle for, and to wait for")
    add_count(parser, "-n", "--iters", 1, 11, "timed turns of each contender")
    add_count(parser, "-w", "--warmup_iters", 0, 4, "untimed turns before them")
    _add_shared(parser)
    parser.set_defaults(run=_overhead)


def _register_commit(benchmarks: Any) -> None:
    summary = "an elastic commit, beside a plain copy of the state"
    parser = benchmarks.add_parser("commit", help=summary, description=f"Time {summary}.")
    add_count(parser, "-p", "--millions", 1, 100, "of parameters")
    add_count(parser, "-n", "--iters", 1, 5, "timed turns")
    add_count(parser, "-w", "--warmup_iters", 0, 1, "untimed turns before them")
    _add_shared(parser)
    parser.set_defaults(run=_commit)


def _register_slow_links(benchmarks: Any) -> None:
    summary = "a step with each option for slow links, beside DDP and its hooks"
    parser = benchmarks.add_parser("slow-step", help=summary, description=f"Time {summary}.")
    add_names(parser, ("--contenders",), (*_METHODS, "ddp", "ddp_fp16", "ddp_power_sgd"), "all")
    parser.add_argument("--workload", choices=_WORKLOADS, default="transformer", help=DEFAULT)
    add_count(parser, "-n", "--iters", 1, 5, "timed turns of each contender")
    add_count(parser, "-w", "--warmup_iters", 0, 1, "untimed turns before them")
    _add_shared(parser)
    parser.set_defaults(run=_slow_step)

    summary = "traffic, accuracy and time of a whole run with each option for slow links"
    parser = benchmarks.add_parser("digits", help=summary, description=f"Measure the {summary}.")
    add_names(parser, ("--contenders",), _METHODS, "all")
    add_count(parser, "-e", "--epochs", 1, 30, "of each run")
    add_count(parser, "-n", "--iters", 1, 3, "runs of each contender, with different seeds")
    _add_shared(parser)
    parser.set_defaults(run=_digits)


def _add_shared(parser: argparse.ArgumentParser, ranks: int = 2) -> None:
    to_start = f"ranks to start, if no launcher has (default: {ranks})"
    parser.add_argument("-np", "--num-proc", type=at_least(1), metavar="N", help=to_start)
    parser.set_defaults(default_ranks=ranks)
    devices = tuple(sweep.PEERS_BY_DEVICE)
    parser.add_argument("--device", choices=devices, default="cpu", help="of the data" + DEFAULT)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")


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


def _targets(arguments: argparse.Namespace) -> int:
    from rondel.bench import targets

    what = {"parts": arguments.parts, "tiny": arguments.tiny, "journal": arguments.journal}
    turns = {"rounds": arguments.iters, "warmup": arguments.warmup_iters}
    return _run(partial(targets.run, **what, **turns), arguments)


def _overhead(arguments: argparse.Namespace) -> int:
    from rondel.bench import overhead

    sizes = {"counts": (arguments.tensors // 10, arguments.tensors), "seconds": arguments.seconds}
    turns = {"rounds": arguments.iters, "warmup": arguments.warmup_iters}
    return _run(partial(overhead.run, **sizes, **turns), arguments)


def _commit(arguments: argparse.Namespace) -> int:
    from rondel.bench import commit

    turns = {"rounds": arguments.iters, "warmup": arguments.warmup_iters}
    return _run(partial(commit.run, millions=arguments.millions, **turns), arguments)


def _slow_step(arguments: argparse.Namespace) -> int:
    from rondel.bench import slow_step

    what = {"workload": arguments.workload, "names": arguments.contenders}
    turns = {"rounds": arguments.iters, "warmup": arguments.warmup_iters}
    return _run(partial(slow_step.run, **what, **turns), arguments)


def _digits(arguments: argparse.Namespace) -> int:
    from rondel.bench import digits

    sizes = {"epochs": arguments.epochs, "seeds": arguments.iters}
    return _run(partial(digits.run, names=arguments.contenders, **sizes), arguments)


def _run(benchmark: Callable[..., Outcome], arguments: argparse.Namespace) -> int:
    ranks = arguments.num_proc or arguments.default_ranks
    if ranks > 1 and not launchers.is_launched(os.environ):
        rondel = [sys.executable, "-m", "rondel.cli"]
        os.execv(sys.executable, [*rondel, "run", "-np", str(ranks), *rondel, *arguments.words])
    from rondel.bench.job import Job

    destination: Path | None = arguments.json
    try:
        with Job(arguments.device) as job:
            if arguments.num_proc not in (None, job.size):
                raise BenchError(f"-np is {ranks}, but the launcher has started {job.size} ranks")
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
