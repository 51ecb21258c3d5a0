"""`rondel bench` has the flags of the benchmarks in `rondel.bench`.

Each benchmark is a function, which is imported only when it runs. Its keyword-only parameters get
the flags of the same names.
"""

import argparse
import inspect
import json
import os
import pkgutil
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rondel._bootstrap import launchers
from rondel._settings import ALGORITHMS
from rondel.bench import cases
from rondel.bench.cases import COLLECTIVES, PEERS, PEERS_BY_DEVICE, SHARED, SLOW_LINK_OPTIONS
from rondel.bench.outcome import BenchError, Outcome
from rondel.cli import extras
from rondel.cli.parser import DEFAULT, add_count, add_names, at_least, size_in_bytes, speaks_for_job

_WORKLOADS = ("wide", "transformer", "many")
_TARGETS = ("kernel", "call", "resnet50", "gpt2", "many", "wide", "transformer")
_MOST_SIMULATED_RANKS = 4096
_NETWORKS = "10,25,8", "200,2,8", "10,25,1"


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="time Rondel beside its alternatives",
        description="Time Rondel beside its alternatives, in turns within one job. "
        "A benchmark starts its own ranks on this host, unless a launcher has started it, as in "
        "`rondel run -np 8 -H a:4,b:4 rondel bench allreduce`. `sweep` launches them all.",
    )
    benchmarks = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    for collective in COLLECTIVES:
        _register_collective(benchmarks, collective)
    summary = "time a small allreduce that is named, scaled, asynchronous and so on"
    _add_turns(_add_job(benchmarks, "calls", "collectives.calls:run", summary), iters=51, warmup=5)
    _register_training(benchmarks)
    _register_gpu(benchmarks)
    _register_standalone(benchmarks)


def _register_collective(benchmarks: Any, collective: str) -> None:
    is_allreduce = collective == "allreduce"
    what = "each allreduce algorithm" if is_allreduce else collective
    summary = f"time {what}, beside MPI's and Gloo's, or on a GPU NCCL's, with nccl-tests' flags"
    parser = _add_job(benchmarks, collective, "collectives.measure:run", summary)
    if is_allreduce:
        meaning = "add DeepSpeed's allreduce through shared memory, which it compiles first"
        parser.add_argument("--deepspeed", action="store_true", help=meaning)
    parser.set_defaults(deepspeed=False)
    parser.set_defaults(collective=collective, prepare=_prepare_collective)
    _add_sizes_and_contenders(parser, (*ALGORITHMS, SHARED) if is_allreduce else ("auto", SHARED))
    _add_turns(parser, iters=20, warmup=5)
    add_count(parser, "-c", "--check", 0, 1, "untimed turns whose results are checked")
    datatypes, ops = (tuple(cases.DATATYPES), cases.OPS) if is_allreduce else (("float",), ("sum",))
    add_names(parser, "-d", "--datatype", known=datatypes, default="float")
    add_names(parser, "-o", "--op", known=ops, default="sum")
    for short, long in ("-g", "--ngpus"), ("-t", "--nthreads"):
        parser.add_argument(
            short, long, type=int, choices=[1], help="for each rank; add ranks instead"
        )


def _register_training(benchmarks: Any) -> None:
    summary = "time a training step, sharded and not, beside DDP and beside no communication"
    parser = _add_job(benchmarks, "step", "training.step:run", summary)
    _add_turns(parser, iters=15, warmup=3)
    add_names(parser, "--workloads", known=_WORKLOADS)
    parser.add_argument("--fused", action="store_true", help="use AdamW with fused=True")

    summary = "time a step at each stage of sharding, beside DDP, FSDP2 and DeepSpeed"
    parser = _add_job(benchmarks, "stages", "training.stages:run", summary)
    _add_turns(parser, iters=15, warmup=3)
    add_names(parser, "--workloads", known=_WORKLOADS)
    known = "stage1", "stage2", "stage3", "ddp", "fsdp2", "fsdp2_resident"
    add_names(parser, "--contenders", known=known)
    parser.add_argument("--deepspeed", action="store_true", help="add DeepSpeed's stage 2")
    parser.add_argument("--fused", action="store_true", help="use AdamW with fused=True")

    summary = "time a step with each option for slow links, beside DDP and its hooks"
    parser = _add_job(benchmarks, "slow-step", "training.step:run_slow", summary)
    _add_turns(parser, iters=5, warmup=1)
    add_names(
        parser, "--contenders", known=(*SLOW_LINK_OPTIONS, "ddp", "ddp_fp16", "ddp_power_sgd")
    )
    parser.add_argument("--workload", choices=_WORKLOADS, default="transformer", help=DEFAULT)

    summary = "measure the traffic, accuracy and time of a run with each option for slow links"
    parser = _add_job(benchmarks, "digits", "training.digits:run", summary)
    parser.set_defaults(needs=("tabulate", "sklearn", "torch"))
    add_names(parser, "--contenders", known=SLOW_LINK_OPTIONS)
    add_count(parser, "-e", "--epochs", 1, 30, "of each run")
    add_count(parser, "-n", "--iters", 1, 3, "runs of each contender, with different seeds")

    summary = "measure the peak memory of training, sharded and not, beside DDP's"
    parser = _add_job(benchmarks, "memory", "training.memory:run", summary)
    add_count(parser, "-p", "--millions", 1, 100, "of parameters")
    add_count(parser, "-n", "--iters", 1, 3, "steps of each contender")

    summary = "measure the cost of each parameter tensor, of being idle, and of a timeline"
    parser = _add_job(benchmarks, "overhead", "training.overhead:run", summary)
    _add_turns(parser, iters=11, warmup=4)
    add_count(parser, "-p", "--tensors", 10, 20_000, "in the larger model; the other has a tenth")
    add_count(parser, "-s", "--seconds", 1, 6, "to be idle for, and to wait for")

    summary = "time an elastic commit, beside a plain copy of the state"
    parser = _add_job(benchmarks, "commit", "training.commit:run", summary)
    _add_turns(parser, iters=5, warmup=1)
    add_count(parser, "-p", "--millions", 1, 100, "of parameters")


def _register_gpu(benchmarks: Any) -> None:
    summary = "time the kernel that adds two buffers, beside a plain copy"
    parser = _add_job(benchmarks, "kernel", "gpu.kernel:run", summary, ranks=1)
    _add_turns(parser, iters=20, warmup=5)
    parser.add_argument("--size", type=size_in_bytes, default="1G", help="of each buffer" + DEFAULT)

    summary = "judge the kernel, a small allreduce and training steps by their targets on a GPU"
    parser = _add_job(benchmarks, "targets", "gpu.targets:run", summary)
    _add_turns(parser, iters=21, warmup=4)
    add_names(parser, "--parts", known=_TARGETS)
    flag = parser.add_argument
    flag("--tiny", action="store_true", help="try the code on tiny sizes, and judge nothing")
    flag("--journal", type=Path, metavar="FILE", help="append each figure as a line of JSON")


def _register_standalone(benchmarks: Any) -> None:
    summary = "launch the other benchmarks, and gather their logs, results and plots in a folder"
    parser = _add(benchmarks, "sweep", "standalone.sweep:run", summary)
    parser.set_defaults(prepare=_prepare_sweep, needs=("matplotlib", "tabulate", "torch"))
    _add_sizes_and_contenders(parser, ALGORITHMS)
    _add_turns(parser, iters=20, warmup=3)
    add_names(parser, "--benchmarks", known=(*COLLECTIVES, "step", "memory"))
    add_count(parser, "-T", "--timeout", 1, 3600, "seconds for each job")
    flag = parser.add_argument
    flag("--out", type=Path, default="rondel-bench", help="a new or empty folder" + DEFAULT)
    flag("-np", "--ranks", type=_counts, default="2", help="such as 2,4,8" + DEFAULT)
    flag("--device", choices=PEERS_BY_DEVICE, default="cpu", help="of the data" + DEFAULT)
    flag("--run-flags", type=shlex.split, default=[], help="for rondel run: --run-flags='-H a,b'")

    summary = "simulate the allreduces on many ranks, and check that against measurements"
    parser = _add(benchmarks, "model", "standalone.simulation:run", summary)
    parser.set_defaults(prepare=_prepare_model, needs=("tabulate",))
    flag = parser.add_argument
    flag(
        "--network",
        type=_network,
        action="append",
        metavar="GBITS,MICROSECONDS,RANKS",
        help="a host's link, its latency, and the ranks on a host; may be repeated "
        f"(default: {' and '.join(_NETWORKS)})",
    )
    counts = [8 << shift for shift in range(10)]
    flag("-np", "--ranks", type=_counts, default=counts, help=f"at most {_MOST_SIMULATED_RANKS}")
    meaning = "results of `rondel bench allreduce --json`: give the first network's error on them"
    flag("--measured", type=Path, nargs="+", metavar="FILE", help=meaning)
    flag("--plot", type=Path, metavar="FILE", help="draw the winners, as .svg or .png")
    _add_json(parser)

    summary = "kill a rank of an elastic job, and time its way back to training"
    parser = _add(benchmarks, "recovery", "standalone.recovery:run", summary)
    add_count(parser, "-np", "--ranks", 1, 3, "on this host")
    add_count(parser, "-n", "--iters", 1, 6, "jobs")
    _add_json(parser)


def _add(benchmarks: Any, name: str, function: str, summary: str) -> ArgumentParser:
    """Add a benchmark that runs in this process, without a launcher."""
    description = f"{summary[0].upper()}{summary[1:]}."
    parser = benchmarks.add_parser(name, help=summary, description=description)
    parser.set_defaults(run=partial(_run, parser), function=function, start=_start_alone)
    parser.set_defaults(prepare=None, needs=("tabulate", "torch"), json=None, wants_all=False)
    return parser


def _add_job(
    benchmarks: Any, name: str, function: str, summary: str, *, ranks: int = 2
) -> ArgumentParser:
    """Add a benchmark that runs on every rank of a job."""
    parser = _add(benchmarks, name, function, summary)
    parser.set_defaults(start=_start_job, default_ranks=ranks)
    flag, meaning = parser.add_argument, f"ranks to start, if no launcher has (default: {ranks})"
    flag("-np", "--num-proc", type=at_least(1), metavar="N", help=meaning)
    flag("--device", choices=PEERS_BY_DEVICE, default="cpu", help="of the data" + DEFAULT)
    _add_json(parser)
    return parser


def _add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")


def _add_turns(parser: ArgumentParser, *, iters: int, warmup: int) -> None:
    add_count(parser, "-n", "--iters", 1, iters, "timed turns of each contender")
    add_count(parser, "-w", "--warmup_iters", 0, warmup, "untimed turns first").dest = "warmup"


def _add_sizes_and_contenders(parser: ArgumentParser, algorithms: tuple[str, ...]) -> None:
    flag = partial(parser.add_argument, type=size_in_bytes, metavar="SIZE")
    flag("-b", "--minbytes", default="4", help="smallest size, with K, M or G" + DEFAULT)
    flag("-e", "--maxbytes", default="64M", help="largest size" + DEFAULT)
    add_count(parser, "-f", "--stepfactor", 2, 4, "factor from one size to the next")
    add_names(parser, "--contenders", known=(*algorithms, *PEERS))
    parser.set_defaults(all_contenders=(*algorithms, *PEERS))


def _counts(text: str) -> list[int]:
    return list(dict.fromkeys(map(at_least(1), text.replace(" ", "").split(","))))


def _network(text: str) -> tuple[float, float, int]:
    try:
        gbits, latency, ranks = text.split(",")
        if 0 < float(gbits) < 1e6 and 0 <= float(latency) < 1e9:
            return float(gbits), float(latency), at_least(1)(ranks.strip())
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected three numbers, such as 10,25,8, got {text!r}")


def _check_sizes_and_contenders(parser: ArgumentParser, flags: Namespace) -> None:
    """Refuse a peer that cannot run on the device, or drop it if the user asked for `all`."""
    if flags.minbytes > flags.maxbytes:
        parser.error(
            f"the smallest size (-b, {flags.minbytes} bytes) is above "
            f"the largest (-e, {flags.maxbytes} bytes)"
        )
    unable = [n for n in flags.contenders if n in PEERS and n not in PEERS_BY_DEVICE[flags.device]]
    flags.wants_all = flags.contenders == flags.all_contenders
    if unable and not flags.wants_all:
        parser.error(f"{unable[0]} does not run with --device {flags.device}")
    flags.contenders = [name for name in flags.contenders if name not in unable]


def _prepare_collective(parser: ArgumentParser, flags: Namespace) -> None:
    _check_sizes_and_contenders(parser, flags)
    if flags.device != "cpu" and SHARED in flags.contenders:
        if not flags.wants_all:
            parser.error(f"{SHARED} does not run with --device {flags.device}")
        flags.contenders.remove(SHARED)
    flags.contenders += ["deepspeed"] * flags.deepspeed
    largest = flags.minbytes if flags.collective == "barrier" else flags.maxbytes
    sizes = cases.sizes(flags.minbytes, largest, flags.stepfactor)
    flags.cases = cases.combine(sizes, flags.datatype, flags.op)


def _prepare_sweep(parser: ArgumentParser, flags: Namespace) -> None:
    _check_sizes_and_contenders(parser, flags)
    flags.benchmark_flags = {}
    for name in flags.benchmarks:
        line = f"--device {flags.device}"
        if name != "memory":
            line += f" -n {flags.iters} -w {flags.warmup}"
        if name in COLLECTIVES:
            ours = [n for n in ALGORITHMS if n in flags.contenders and name == "allreduce"]
            contenders = (ours or ["auto"]) + [n for n in PEERS if n in flags.contenders]
            line += f" -b {flags.minbytes} -e {flags.maxbytes} -f {flags.stepfactor}"
            # Only the job knows whether it has MPI, so it must see that the user named no peer.
            line += f" --contenders {'all' if flags.wants_all else ','.join(contenders)}"
        flags.benchmark_flags[name] = line.split()


def _prepare_model(parser: ArgumentParser, flags: Namespace) -> None:
    if max(flags.ranks) > _MOST_SIMULATED_RANKS:
        parser.error(f"at most {_MOST_SIMULATED_RANKS} ranks can be simulated")
    if flags.plot and (flags.measured or flags.plot.suffix not in (".svg", ".png")):
        parser.error("--plot needs a name that ends in .svg or .png, and no --measured")
    flags.needs += ("matplotlib",) if flags.plot else ()
    flags.networks = flags.network or list(map(_network, _NETWORKS))


def _run(parser: ArgumentParser, flags: Namespace) -> int:
    if flags.start is _start_alone and launchers.has_peers(os.environ):
        parser.error("start this one without a launcher")
    if flags.prepare:
        flags.prepare(parser, flags)
    if not launchers.has_peers(os.environ):
        extras.require("bench", *flags.needs)
    try:
        flags.start(flags)
    except BenchError as error:
        if speaks_for_job():
            print(f"rondel bench: error: {error}", file=sys.stderr, flush=True)
        return 1
    return 0


def _load(flags: Namespace) -> Callable[..., Outcome]:
    function = pkgutil.resolve_name(f"rondel.bench.{flags.function}")
    names = inspect.getfullargspec(function).kwonlyargs
    return partial(function, **{name: getattr(flags, name) for name in names})


def _start_alone(flags: Namespace) -> None:
    try:
        if flags.json:
            flags.json.open("a").close()  # A bad path must fail before minutes of measuring.
        outcome = _load(flags)()
        if flags.json:
            flags.json.write_text(json.dumps(outcome.figures, indent=2) + "\n")
    except OSError as error:
        raise BenchError(error) from None


def _start_job(flags: Namespace) -> None:
    ranks = flags.num_proc or flags.default_ranks
    if ranks > 1 and not launchers.is_launched(os.environ):
        rondel = [sys.executable, "-m", "rondel.cli"]
        os.execv(sys.executable, [*rondel, "run", "-np", str(ranks), *rondel, *flags.words])
    from rondel.bench.job import BenchJob

    with BenchJob(flags.device) as job:
        # Hosts may have different packages, so every rank looks, and one rank reports.
        for missing in filter(None, job.comm.allgather(extras.advice("bench", *flags.needs))):
            raise BenchError(missing)
        if flags.num_proc not in (None, job.size):
            raise BenchError(f"-np is {ranks}, but the launcher has started {job.size} ranks")
        if flags.json:  # Appending finds a bad path early, and keeps an earlier result meanwhile.
            job.on_rank_zero(lambda: flags.json.open("a").close(), "write the --json file")
        if flags.wants_all and "mpi" in flags.contenders and job.start_mpi() is None:
            flags.contenders.remove("mpi")
        if flags.wants_all and "servers" in flags.contenders and not job.has_servers:
            flags.contenders.remove("servers")
        outcome = _load(flags)(job)
        if flags.json:
            text = json.dumps(job.facts() | outcome.figures, indent=2) + "\n"
            job.on_rank_zero(lambda: flags.json.write_text(text), "write the --json file")
        if outcome.failure:
            raise BenchError(outcome.failure)
