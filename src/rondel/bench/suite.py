"""Launches benchmarks at several numbers of ranks, and gathers all that they give in a folder."""

import importlib.metadata
import json
import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from tqdm import tqdm

from rondel.bench import plots, sweep
from rondel.bench.outcome import BenchError

_RONDEL = sys.executable, "-m", "rondel.cli"


def run(
    folder: Path,
    flags: Mapping[str, Sequence[str]],
    rank_counts: Sequence[int],
    launcher_flags: Sequence[str],
    seconds: int,
) -> None:
    """`flags` has those of each benchmark. After a job that fails, the others still run."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise BenchError(f"{folder} is not empty: name another folder with --out")
        (folder / "machine.json").write_text(json.dumps(machine(), indent=2) + "\n")
    except OSError as error:
        raise BenchError(f"cannot write to {folder}: {error}") from None
    failures = []
    jobs = tqdm([(name, ranks) for ranks in rank_counts for name in flags], unit="job")
    for name, ranks in jobs:
        jobs.set_description(f"{name} on {ranks} ranks")
        results = folder.absolute() / f"{name}-{ranks}.json"
        command = [*_RONDEL, "run", "-np", str(ranks), *launcher_flags]
        command += [*_RONDEL, "bench", name, *flags[name], "--json", str(results)]
        if problem := _launch(command, results.with_suffix(".log"), seconds):
            failures.append(f"{name} on {ranks} ranks {problem}: see {results.with_suffix('.log')}")
        elif not results.exists():
            failures.append(f"{results} is not on this host: put this host first, or share --out")
        else:
            draw = plots.collective if name in sweep.COLLECTIVES else getattr(plots, name)
            plots.save(draw(json.loads(results.read_text())), results.with_suffix(".svg"))
    if failures:
        raise BenchError("\n".join(failures))
    print(f"The logs, results and plots are in {folder}")


def machine() -> dict[str, object]:
    """The one that launches. Each result has the facts of its own job."""
    processors = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "host": platform.node(),
        "system": platform.platform(),
        "processor": processors[0] if processors else platform.machine(),
        "cpus": len(os.sched_getaffinity(0)),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in ("rondel", "torch", "mpi4py")},
        "settings": {name: os.environ[name] for name in os.environ if name.startswith("RONDEL_")},
    }


def _launch(command: Sequence[str], log: Path, seconds: int) -> str | None:
    with log.open("w") as file:
        print(f"$ {shlex.join(command)}", file=file, flush=True)
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file) as job:
            try:
                return f"ended with status {job.returncode}" if job.wait(seconds) else None
            except subprocess.TimeoutExpired:
                return f"took more than {seconds} s"
            finally:
                job.terminate()  # which the launcher passes on to the ranks
