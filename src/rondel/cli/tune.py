"""`rondel tune` measures a cluster, and writes the file that `RONDEL_TUNING` names.

Without a launcher it starts a job of itself, whose rank 0 reports in marked lines. So the progress
bar and the file are on the user's own host.
"""

import argparse
import contextlib
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from rondel._bootstrap import launchers
from rondel._errors import RondelError
from rondel._storage import tuning as tuning_files
from rondel._storage.tuning import Tuning
from rondel.bench.cases import size_text
from rondel.cli import run_flags
from rondel.cli.parser import DEFAULT, at_least

_MARK = "rondel-tune: "
_OVERRIDES = "RONDEL_TUNING", "HOROVOD_AUTOTUNE", "HOROVOD_AUTOTUNE_LOG"
_OF_LAUNCH = {
    "num_proc": "-np",
    "servers": "--servers",
    "hosts": "-H",
    "hostfile": "--hostfile",
    "ssh_port": "--ssh-port",
    "ssh_identity_file": "--ssh-identity-file",
    "start_timeout": "--start-timeout",
    "mpi_args": "--mpi-args",
}


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "tune",
        help="measure this cluster, for the choice of algorithms and buckets",
        description="Measure the latencies, the bandwidths and each algorithm in under a minute, "
        "and write a file for `rondel run --tuning FILE`. Give the hosts and flags of the job, or "
        "start this command with the job's own launcher.",
    )
    flag = parser.add_argument
    flag("-np", "--num-proc", type=at_least(2), metavar="N", help="ranks; optional under Slurm")
    flag("-o", "--out", type=Path, default="rondel-tuning.json", metavar="FILE", help=DEFAULT)
    flag("--in-marked-lines", action="store_true", help=argparse.SUPPRESS)
    run_flags.add_servers(parser)
    run_flags.add_hosts(parser)
    parser.set_defaults(run=partial(_run, parser))


def _run(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> int:
    for name in _OVERRIDES:
        os.environ.pop(name, None)
    tuning: Tuning | None
    try:
        if not launchers.is_launched(os.environ):
            _require_writable(flags.out)
            tuning = _launch(flags)
        elif (tuning := _measure(flags)) is None:
            return 0
        tuning_files.write(flags.out, tuning.text())
    except OSError as error:
        parser.exit(1, f"rondel tune: error: cannot write {flags.out}: {error.strerror}\n")
    except subprocess.CalledProcessError as error:
        return error.returncode
    except KeyboardInterrupt:
        return 130
    print(_summary(tuning))
    print(f"To use it: rondel run --tuning {shlex.quote(str(flags.out))} ..., or RONDEL_TUNING.")
    return 0


def _require_writable(path: Path) -> None:
    is_new = not path.exists()
    if not path.is_fifo():
        path.open("a").close()
    if is_new:
        path.resolve().unlink()


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[float], object]]:
    from tqdm import tqdm

    with tqdm(total=1.0, bar_format="Measuring {percentage:3.0f}% |{bar}| {elapsed}") as bar:
        yield lambda done: bar.update(done - bar.n)


def _measure(flags: argparse.Namespace) -> Tuning | None:
    """Return the tuning on the one rank that is to write it."""
    import rondel
    from rondel._interface import tuner

    def report(**fields: object) -> None:
        print(_MARK + json.dumps(fields), flush=True)

    rondel.init()
    if rondel.size() == 1:
        raise RondelError("rondel tune needs at least 2 ranks, since one alone sends nothing")
    if rondel.rank() > 0:
        tuner.measure(tuner.SECONDS)
    elif flags.in_marked_lines:
        report(tuning=tuner.measure(tuner.SECONDS, lambda done: report(done=done)).text())
    else:
        with _progress_bar() as show:
            return tuner.measure(tuner.SECONDS, show)
    return None


def _launch(flags: argparse.Namespace) -> Tuning:
    given, rondel = vars(flags), [sys.executable, "-m", "rondel.cli"]
    words = [
        f"{flag}={given[name]}" for name, flag in _OF_LAUNCH.items() if given[name] is not None
    ]
    words += [f"--network-interfaces={names}" for names in flags.network_interfaces or ()]
    words += [f"--{name}" for name in ("tcp", "verbose") if given[name]]
    words += [f"--{flags.controller}"] if flags.controller else []
    command, text = [*rondel, "run", *words, *rondel, "tune", "--in-marked-lines"], ""
    with contextlib.ExitStack() as stack:
        job = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        show = None
        for line in job.stdout or ():
            if _MARK not in line:
                print(line, end="")
                continue
            fields, show = (
                json.loads(line.partition(_MARK)[2]),
                show or stack.enter_context(_progress_bar()),
            )
            text = fields.get("tuning", text)
            show(fields.get("done", 1))
    if job.returncode or not text:
        raise subprocess.CalledProcessError(job.returncode or 1, command)
    return tuning_files.parse(text.encode())


def _summary(tuning: Tuning) -> str:
    lines = [f"Layout: {tuning.layout}"]
    for title, link in (
        ("Within hosts", tuning.within_hosts),
        ("Between hosts", tuning.between_hosts),
    ):
        if link:
            latency, rate = link.latency_seconds * 1e6, link.bytes_a_second * 8e-9
            lines.append(f"{title}: {latency:,.1f} µs, {rate:,.2f} Gbit/s")
    winners = (
        f"{name} from {size_text(least)}" if least else name for least, name in tuning.allreduce
    )
    lines += [f"Allreduce: {', '.join(winners)}", f"Buckets: {size_text(tuning.bucket_bytes)}"]
    return "\n".join(lines)
