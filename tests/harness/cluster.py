"""Keeps one tests/slurm-cluster running, and runs shell scripts on its first node."""

import contextlib
import os
import shutil
import subprocess
import textwrap
import time
from pathlib import Path

import pytest

from harness import launcher, shell

NODES = 3
WAYS = (*shell.WAYS, "openmpi4")
_DEBIANS = {
    "RONDEL_MPIRUN": "/usr/bin/mpirun.openmpi",
    "MPI4PY_LIBMPI": f"/usr/lib/{os.uname().machine}-linux-gnu/libmpi.so.40",
    "OMPI_MCA_btl": "self,vader,tcp",
}
_START_SECONDS = 300
"""The first start downloads the packages."""


@contextlib.contextmanager
def started(folder):
    """Yields `run(script, folder, mpi, timeout)`, which returns the `Job`."""
    if os.geteuid() or not shutil.which("apt-get") or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("the Slurm cluster needs root, Debian's packages and two CPUs")
    launcher._network(["h1"])  # skips if there can be no hosts
    ready, log = folder / "ready", folder / "log"
    # The cluster ends with its input, and so also when this process is killed.
    command = [launcher.TESTS / "slurm-cluster", str(NODES), "sh", "-c", 'touch "$0"; exec cat']
    with (
        log.open("w") as output,
        subprocess.Popen(
            [*command, ready], stdin=subprocess.PIPE, stdout=output, stderr=output
        ) as process,
    ):
        deadline = time.monotonic() + _START_SECONDS
        while not (shell_pid := ready.exists() and _waiting(process.pid)):
            if process.poll() is not None or time.monotonic() > deadline:
                launcher._stop(process)
                pytest.fail(f"the cluster did not start:\n{log.read_text()}", False)
            time.sleep(0.1)
        yield lambda *arguments, **options: _run(shell_pid, *arguments, **options)


def _waiting(ancestor):
    """The process that stands on h1."""
    for pid in launcher._descendants(ancestor):
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text() == "cat\n":
                return pid
    return None


def _run(pid, script, folder, mpi="openmpi", timeout=90):
    __tracebackhide__ = True
    variables = shell.environment() | _DEBIANS if mpi == "openmpi4" else shell.environment(mpi)
    enter = ["nsenter", f"--target={pid}", "--mount", "--net", "--pid", "--uts", "--ipc"]
    text = f'cd "$0"\n{textwrap.dedent(script)}'
    try:
        return launcher._run([*enter, "bash", "-ec", text, str(folder)], variables, timeout, None)
    finally:
        launcher._run([*enter, "scancel", "--user=root"], variables, 30, None)
