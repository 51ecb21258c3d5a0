"""`rondel bench sweep`, `model` and `recovery`, which are started with no launcher."""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rondel._bootstrap import launchers
from rondel._settings import ALGORITHMS
from rondel.bench import sweep
from rondel.bench.outcome import BenchError
from rondel.cli.parser import DEFAULT, add_count, add_names, add_sizes, at_least

_MOST_RANKS = 4096
_NETWORKS = "10,25,8", "200,2,8", "10,25,1"


def register(benchmarks: Any) -> None:
    summary = "launch the other benchmarks, and gather their logs, results and plots in a folder"
    parser = benchmarks.add_parser("sweep", help=summary, description=f"{summary.capitalize()}.")
    flag = parser.add_argument
    flag("--out", type=Path, default="rondel-bench", help="a new or empty folder" + DEFAULT)
    flag("-np", "--ranks", type=_counts, default="2", help="such as 2,4,8" + DEFAULT)
    add_names(parser, ("--benchmarks",), (*sweep.COLLECTIVES, "step", "memory"), "all")
    add_names(parser, ("--contenders",), (*ALGORITHMS, *sweep.PEERS), "all")
    add_sizes(parser)
    add_count(parser, "-n", "--iters", 1, 20, "timed turns of each contender")
    add_count(parser, "-w", "--warmup_iters", 0, 3, "untimed turns before them")
    add_count(parser, "-T", "--timeout", 1, 3600, "seconds for each job")
    flag("--device", choices=tuple(sweep.PEERS_BY_DEVICE), default="cpu", help="of the data")
    flag("--run-flags", type=shlex.split, default=[], help="for rondel run: --run-flags='-H a,b'")
    parser.set_defaults(run=partial(_alone, _sweep, parser))

    summary = "simulate the allreduces on many ranks, and check that against measurements"
    parser = benchmarks.add_parser("model", help=summary, description=f"{summary.capitalize()}.")
    flag = parser.add_argument
    flag(
        "--network",
        type=_network,
        action="append",
        metavar="GBITS,MICROSECONDS,RANKS",
        help="a host's link, its latency, and the ranks on a host; may be repeated "
        f"(default: {' and '.join(_NETWORKS)})",
    )
    counts = ",".join(str(8 << shift) for shift in range(10))
    flag("-np", "--ranks", type=_counts, default=counts, help=f"each at most {_MOST_RANKS}")
    flag(
        "--measured",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="results of `rondel bench allreduce --json`: give the first network's error on them",
    )
    flag("--plot", type=Path, metavar="FILE", help="draw the winners, as .svg or .png")
    flag("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.set_defaults(run=partial(_alone, _model, parser))

    summary = "kill a rank of an elastic job, and time its way back to training"
    parser = benchmarks.add_parser("recovery", help=summary, description=f"{summary.capitalize()}.")
    add_count(parser, "-np", "--ranks", 1, 3, "on this host")
    add_count(parser, "-n", "--iters", 1, 6, "jobs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.set_defaults(run=partial(_alone, _recovery, parser))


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


def _alone(action: Callable, parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if launchers.has_mpi_peers(os.environ):
        parser.error("start this one without a launcher")
    try:
        action(parser, arguments)
    except (BenchError, OSError) as error:
        print(f"rondel bench: error: {error}", file=sys.stderr)
        return 1
    return 0


def _sweep(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    if arguments.minbytes > arguments.maxbytes:
        parser.error("the smallest size (-b) is above the largest (-e)")
    from rondel.bench import suite

    peers = [
        name for name in sweep.PEERS_BY_DEVICE[arguments.device] if name in arguments.contenders
    ]
    unable = [name for name in sweep.PEERS if name in arguments.contenders and name not in peers]
    if unable and arguments.contenders != (*ALGORITHMS, *sweep.PEERS):
        parser.error(f"{unable[0]} does not run with --device {arguments.device}")
    sizes = "-b", arguments.minbytes, "-e", arguments.maxbytes, "-f", arguments.stepfactor
    flags = {}
    for name in arguments.benchmarks:
        words: list[object] = ["--device", arguments.device]
        if name != "memory":
            words += "-n", arguments.iters, "-w", arguments.warmup_iters
        if name in sweep.COLLECTIVES:
            ours = [n for n in ALGORITHMS if n in arguments.contenders and name == "allreduce"]
            words += *sizes, "--contenders", ",".join([*(ours or ["auto"]), *peers])
        flags[name] = list(map(str, words))
    suite.run(arguments.out, flags, arguments.ranks, arguments.run_flags, arguments.timeout)


def _model(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    if max(arguments.ranks) > _MOST_RANKS:
        parser.error(f"at most {_MOST_RANKS} ranks can be simulated")
    if arguments.plot and (arguments.measured or arguments.plot.suffix not in (".svg", ".png")):
        parser.error("--plot needs a name that ends in .svg or .png, and no --measured")
    from tabulate import tabulate

    from rondel.bench import model, plots

    for path in filter(None, (arguments.plot, arguments.json)):
        path.open("a").close()  # find out before a minute of work
    networks = [model.Network(*each) for each in arguments.network or map(_network, _NETWORKS)]
    figures: dict[str, Any]
    if arguments.measured:
        try:
            measured = [json.loads(path.read_bytes()) for path in arguments.measured]
            figures = {"errors": model.errors(networks[0], measured)}
        except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
            raise BenchError(
                f"--measured needs results of rondel bench allreduce: {error!r}"
            ) from None
        print(f"Simulated time / measured time - 1, on {networks[0]}:\n")
        print(tabulate(figures["errors"], "keys", floatfmt="+.0%"))
    else:
        rows = model.simulate(networks, arguments.ranks)
        work = [{"ranks": ranks, **model.own_work(ranks)} for ranks in arguments.ranks]
        figures = {"simulated": rows, "own_work": work}
        lines = [
            {"network": model.Network(**row["network"]), "ranks": row["ranks"], "size": row["size"]}
            | row["seconds"]
            for row in rows
        ]
        print("Simulated seconds:\n\n" + tabulate(lines, "keys", floatfmt=".3g"))
        print("\nOne rank's own work, measured, in seconds:\n")
        print(tabulate(work, "keys", floatfmt=".2g"))
        if arguments.plot:
            plots.save(model.plot(rows), arguments.plot)
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2) + "\n")


def _recovery(_: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    from tabulate import tabulate

    from rondel.bench import recovery

    if arguments.json:
        arguments.json.open("a").close()
    figures = recovery.measure(arguments.ranks, arguments.iters)
    print(f"Seconds until a step has been taken, over {arguments.iters} jobs:\n")
    print(tabulate(figures.items(), floatfmt=".2f"))
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2) + "\n")
