"""Runs one command as a job, on one host or several, under a time limit."""

import contextlib
import functools
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parents[1]
TESTNET = TESTS / "testnet"
_STARTUP = str(TESTS / "harness" / "startup")
PROGRAMS = Path(sys.executable).parent
# Both libraries' wheels install the same file names, so MPICH has a folder of its own.
MPICH = Path(sys.prefix) / "mpich"
WITHOUT_MPI = ("torchrun", "hand", "store")
"""starter.py says how each of these starts ranks."""
# Open MPI would spend a second of each job on looking for fast networks.
QUICK_START = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm,tcp"}
# The daemons that tests kill leave files which would stop a later one with the same process id.
NO_CONTACT_FILES = "PRTE_MCA_prte_pmix_tool_support"
UNTIMED_INIT = (
    "import contextlib, rondel._runtime.watchdog as _w; _w.watching_init = contextlib.nullcontext"
)
"""A program with a short `RONDEL_TIMEOUT` needs this line, since its start may take longer."""
# Open MPI calls setpgid in both parent and child, and says this if the child is the faster.
_HARMLESS_RACE = re.compile(r"\[\S+\] plm:ssh: Warning: setpgid\(\d+,\d+\) failed in parent .*\n")


@dataclass(frozen=True)
class Job:
    """A job that has ended. `output` is stdout and stderr of every rank, as they came."""

    status: int
    output: str


def launch(command, ranks=2, mpi="openmpi", env=None, hosts=None, timeout=120, cwd=None):
    """Run `command` on every rank, and return the `Job`.

    command  a Python script, or a list: Python's arguments if the first is a script or an option
             (`["-m", "rondel", "bench"]`), else a program and its arguments
    mpi      "openmpi", "mpich", one of `WITHOUT_MPI`, or None for one process with no launcher
    env      variables to set; the caller's own RONDEL_* settings do not reach the job
    hosts    each rank's host on a private network, such as ["h1", "h1", "h2"]; replaces `ranks`

    The test fails if the job outlives `timeout` seconds, and is skipped if this machine lacks
    the MPI library or cannot make the hosts.
    """
    environment = _environment(mpi) | {name: str(value) for name, value in (env or {}).items()}
    starters = {"openmpi": _openmpi, "mpich": _mpich, None: lambda *_: []}
    starter = functools.partial(_without_mpi, mpi) if mpi in WITHOUT_MPI else starters[mpi]
    arguments = [*_network(hosts), *starter(ranks, hosts), *_program(command)]
    return _run([str(argument) for argument in arguments], environment, timeout, cwd)


def _program(command):
    words = [command] if isinstance(command, str | os.PathLike) else list(command)
    first = str(words[0])
    return [sys.executable, *words] if first.endswith(".py") or first.startswith("-") else words


def _environment(mpi):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("RONDEL_")}
    environment.pop("PYTHONBREAKPOINT", None)  # A test that imports Ray leaves its debugger there.
    environment |= QUICK_START | {
        "PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}",
        NO_CONTACT_FILES: "0",
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
    }
    if mpi == "mpich" and (library := MPICH / "lib" / "libmpi.so.12").exists():
        environment["MPI4PY_LIBMPI"] = str(library)
    return _with_startup(environment)


def _with_startup(environment):
    """The harness's sitecustomize goes last on the path, so that a test's own one hides it."""
    folders = environment.get("PYTHONPATH", "").split(os.pathsep)
    others = [folder for folder in folders if folder not in ("", _STARTUP)]
    return environment | {"PYTHONPATH": os.pathsep.join([*others, _STARTUP])}


def _openmpi(ranks, hosts):
    mpirun = shutil.which("mpirun", path=PROGRAMS)
    if not mpirun:
        pytest.skip(f"Open MPI is not installed in {PROGRAMS}")
    options = ["--allow-run-as-root", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
    if not hosts:
        return [mpirun, *options, "--oversubscribe", "-n", ranks]
    # Daemons that stay attached stay our descendants, where _stop finds them.
    placement = ["--map-by", "seq:oversubscribe", "--host", ",".join(hosts), "-n", len(hosts)]
    return [mpirun, *options, "--leave-session-attached", *placement]


def _mpich(ranks, hosts):
    mpiexec = shutil.which("mpiexec", path=MPICH / "bin")
    if not mpiexec:
        pytest.skip(f"MPICH is not installed in {MPICH}")
    if not hosts:
        return [mpiexec, "-n", ranks]
    remote = ["-launcher", "ssh", "-launcher-exec", TESTNET]
    return [mpiexec, *remote, "-hosts", ",".join(hosts), "-n", len(hosts)]


def _without_mpi(way, ranks, hosts):
    starter = TESTS / "harness" / "starter.py"
    return [sys.executable, "-I", starter, way, ",".join(hosts or ["here"] * ranks)]


def _network(hosts):
    if not hosts:
        return []
    if refusal := _network_refusal():
        pytest.skip(f"this machine cannot make network namespaces: {refusal}")
    return [TESTNET, "run", max(int(host.removeprefix("h")) for host in hosts), "none"]


@functools.cache
def _network_refusal():
    job = _run([str(TESTNET), "run", "2", "none", "true"], os.environ, timeout=60, cwd=None)
    return (job.output.strip() or f"status {job.status}") if job.status else None


def _run(arguments, environment, timeout, cwd):
    __tracebackhide__ = True
    # A file, unlike a pipe, cannot be held open against us by a process that outlives the job.
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        process = subprocess.Popen(
            arguments,
            env=_with_startup(environment),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            if process.poll() is None:
                _stop(process)
        log.seek(0)
        output = _HARMLESS_RACE.sub("", log.read())
    if status is None:
        pytest.fail(f"not finished in {timeout} s: {shlex.join(arguments)}\n{output}", False)
    return Job(status, output)


def _stop(process):
    """End the launcher, then whatever it left. Launchers give ranks process groups of their own."""
    started = _descendants(process.pid)
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(5)
    process.kill()
    for pid in started:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    process.wait()


def _descendants(ancestor):
    children = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parent = int(stat.read_text().rpartition(")")[2].split()[1])
            children.setdefault(parent, []).append(int(stat.parent.name))
    found = list(children.get(ancestor, []))
    for pid in found:
        found.extend(children.get(pid, []))
    return found
