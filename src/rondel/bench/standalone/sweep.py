"""A sweep launches benchmarks at several numbers of ranks, and gathers their output in a folder."""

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

from rondel._bootstrap import launchers, mpi
from rondel.bench.cases import COLLECTIVES
from rondel.bench.outcome import BenchError, Outcome
from rondel.bench.standalone import plots

_RONDEL = sys.executable, "-m", "rondel.cli"


def run(
    *,
    out: Path,
    benchmark_flags: Mapping[str, Sequence[str]],
    ranks: Sequence[int],
    run_flags: Sequence[str],
    timeout: int,
) -> Outcome:
    """Launch each benchmark at each number of ranks. After a job fails, the others still run."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()):
            raise BenchError(f"{out} is not empty: name another folder with --out")
        (out / "machine.json").write_text(json.dumps(machine(), indent=2) + "\n")
    except OSError as error:
        raise BenchError(f"cannot write to {out}: {error}") from None
    failures = []
    jobs = tqdm([(name, count) for count in ranks for name in benchmark_flags], unit="job")
    for name, count in jobs:
        jobs.set_description(f"{name} on {count} ranks")
        results = out.absolute() / f"{name}-{count}.json"
        command = [*_RONDEL, "run", "-np", str(count), *run_flags]
        command += [*_RONDEL, "bench", name, *benchmark_flags[name], "--json", str(results)]
        if problem := _launch(command, results.with_suffix(".log"), timeout):
            failures.append(f"{name} on {count} ranks {problem}: see {results.with_suffix('.log')}")
        elif not results.exists():
            failures.append(f"{results} is not on this host: put this host first, or share --out")
        else:
            draw = plots.collective if name in COLLECTIVES else getattr(plots, name)
            plots.save(draw(json.loads(results.read_text())), results.with_suffix(".svg"))
    if failures:
        raise BenchError("\n".join(failures))
    print(f"The logs, results and plots are in {out}")
    return Outcome({})


def machine() -> dict[str, object]:
    """Describe the machine that launches. Each result has the facts of its own job."""
    processors = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = "rondel", "torch", *(["mpi4py"] if mpi.is_installed() else [])
    return {
        "host": platform.node(),
        "system": platform.platform(),
        "processor": processors[0] if processors else platform.machine(),
        "cpus": len(os.sched_getaffinity(0)),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in packages},
        "settings": {
            name: value
            for name, value in os.environ.items()
            if name.startswith("RONDEL_") and name != launchers.SECRET
        },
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
                job.terminate()  # The launcher passes the signal on to the ranks.
