"""Stands between mpirun and one rank's command, on the rank's host.

It sets what only that host knows (cores, interfaces, the local rank), and tells the launcher when
the command starts and how it ends. It may import only the standard library, and modules that do
likewise.
"""

import ctypes
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote_from_bytes, unquote_to_bytes

from rondel._bootstrap.topology import Place
from rondel._reporting import messages, reports, supervision
from rondel.launch import cores, feed, interfaces

KEPT = "_RONDEL_KEPT_"
"""Before the name of a variable that is for the command, and that mpirun must not see or alter."""
TOKEN = "_RONDEL_TOKEN"
ADDED = "_RONDEL_ADDED"
"""Lists the variables that hold only for this rank, so that a job started from it can drop them."""
NO_BRIDGES = "^bridges"
FED, UNTOUCHED = "fed", "untouched"

CARRIERS: Mapping[int, int] = {signal.SIGINT: signal.SIGURG, signal.SIGTERM: signal.SIGPWR}
"""Open MPI kills its ranks rather than pass on the first of each pair, so the second stands in."""

_PRCTL, _PR_SET_PDEATHSIG = ctypes.CDLL(None).prctl, 1
_PLACES = (
    [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
)
_ENDINGS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
# Launchers signal a rank's whole process group, so the command gets its own copy of each.
_WATCHED = _ENDINGS | {signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD}
_FOR_THE_CAUSE = 0.5
"""Seconds for which a failed rank puts off mpirun's end of the job, so that others can report."""


class Orders(NamedTuple):
    """From the launcher. An empty one leaves its matter alone."""

    token: str = ""
    folder: str = ""
    counts: str = ""
    """Each host's number of ranks, in rank order."""
    cores: str = ""
    """`bound` if the user has told mpirun how to bind."""
    network: str = ""
    """Names and subnets, or `NO_BRIDGES`."""
    heartbeat: str = ""
    """In an elastic job, the seconds between signs of life."""
    input: str = ""
    """`FED` if rank 0's comes through `feed`, or `UNTOUCHED` if the user has told mpirun whose."""


def encode(orders: Orders, command: Sequence[str]) -> list[str]:
    """Words that mpirun leaves alone. It acts on `:` and `--mca` even among a program's own."""

    def quote(text: str) -> str:
        return quote_from_bytes(os.fsencode(text), safe="/=,@+^")

    given = [f"{name}={quote(value)}" for name, value in orders._asdict().items() if value]
    return given + [f"+{quote(word)}" for word in command]


def decode(words: Sequence[str]) -> tuple[Orders, list[str]]:
    texts = [os.fsdecode(unquote_to_bytes(word)) for word in words]
    pairs = [text.partition("=") for text in texts if not text.startswith("+")]
    command = [text[1:] for text in texts if text.startswith("+")]
    return Orders(**{name: value for name, _, value in pairs}), command


def horovod_variables(
    rank: int, size: int, local_rank: int, local_size: int, counts: Sequence[int]
) -> dict[str, str]:
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_SIZE": local_size}
    first = cross_rank = 0
    for count in counts:
        if (first + local_rank, count) == (rank, local_size):  # else mpirun placed it otherwise
            cross_size = sum(other > local_rank for other in counts)
            values |= {"CROSS_RANK": cross_rank, "CROSS_SIZE": cross_size}
        first += count
        cross_rank += count > local_rank
    return {f"HOROVOD_{name}": str(value) for name, value in values.items()}


def main(words: Sequence[str]) -> int:
    orders, command = decode(words)
    names = next(names for names in _PLACES if names[0] in os.environ)
    rank, size, local_rank, local_size = (int(os.environ[name]) for name in names)
    host = socket.gethostname()

    def tell(kind: str, text: str) -> None:
        if orders.token:
            messages.send(1, orders.token, messages.Message(rank, kind, text.encode()))

    signal.pthread_sigmask(signal.SIG_BLOCK, CARRIERS.values())
    tell("started", host)
    counts = [int(count) for count in orders.counts.split(",") if count]
    try:
        added = horovod_variables(rank, size, local_rank, local_size, counts)
        added |= {"HOROVOD_HOSTNAME": host, TOKEN: orders.token}
        if orders.token:
            added[reports.ADDRESS] = reports.address(rank, orders.token)
        if orders.heartbeat:
            added[supervision.LINE] = f"{os.getpid()} {rank} {orders.token}"
            added[supervision.JOB] = str(Path(tempfile.gettempdir(), os.environ[supervision.JOB]))
        added |= _network(orders.network, os.environ)
        added |= _take_cores(local_rank, local_size, orders.cores == "bound")
    except ValueError as error:
        status, stopped = _refuse(f"on {host}, {error}", 1, tell), False
    else:
        os.environ.update(added | {ADDED: " ".join(added)})
        for name in [name for name in os.environ if name.startswith(KEPT)]:
            os.environ[name.removeprefix(KEPT)] = os.environ.pop(name)
        _enter(orders.folder, host, speaks=local_rank == 0)
        starved = _killed_for_memory()
        status, stopped = _supervise(command, host, orders, _input(orders, rank), tell)
        if status and orders.heartbeat and _killed_for_memory() != starved:
            tell("starved", "")
    if status and not stopped:
        tell("failed", str(status))
        # MPI may have aborted this rank for want of another. Status 1 is an exception's.
        if orders.token and size > 1 and status > 1 and status != supervision.PAUSED:
            signal.sigtimedwait(_ENDINGS, _FOR_THE_CAUSE)
    tell("ended", "")
    if orders.heartbeat and status == supervision.PAUSED:
        return 0  # or mpirun would cut the other ranks' exits short
    return status if status >= 0 else 128 - status


def _refuse(problem: str, status: int, tell: Callable[[str, str], None]) -> int:
    """Says why the command does not start, and returns the status."""
    print(f"rondel run: {problem}", file=sys.stderr)
    how = reports.shortened(f"did not start: {problem}")
    tell("exiting", json.dumps({"how": how, "status": status, "ends_job": True}))
    return status


def _network(wanted: str, environment: Mapping[str, str]) -> dict[str, str]:
    if not wanted:
        return {}
    if wanted == NO_BRIDGES:
        return interfaces.avoiding_bridges(interfaces.addresses(), environment)
    fabric = interfaces.may_use_fabric(environment)
    return interfaces.using(wanted.split(","), interfaces.addresses(), fabric)


def _take_cores(local_rank: int, local_size: int, bound: bool) -> dict[str, str]:
    here = Place.here()
    chosen = os.environ.get("OMP_NUM_THREADS", "").strip()
    first = chosen.partition(",")[0]
    # If mpirun has bound this rank, its daemon still has all of the host's CPUs.
    pool = cores.of(here.cores | os.sched_getaffinity(os.getppid()) if bound else here.cores)
    threads = int(first) if first.isdecimal() else None
    share = cores.share(pool, here.quota, local_rank, local_size, threads)
    if share.cpus and not bound:
        os.sched_setaffinity(0, share.cpus)
    added = {}
    if not chosen:
        added["OMP_NUM_THREADS"] = str(min(share.threads, len(here.cores)))
    if share.crowded and "OMPI_MCA_mpi_yield_when_idle" not in os.environ:
        added["OMPI_MCA_mpi_yield_when_idle"] = "1"
    return added


def _enter(folder: str, host: str, speaks: bool) -> None:
    if not folder:
        return
    try:
        os.chdir(folder)
    except OSError as error:
        home = os.path.expanduser("~")
        os.chdir(home if os.access(home, os.X_OK) else "/")
        if speaks:
            note = f"cannot enter {folder} ({error.strerror}), so its ranks run in {os.getcwd()}"
            print(f"rondel run: {host} {note}", file=sys.stderr)
    os.environ["PWD"] = os.getcwd()


def _killed_for_memory() -> list[str]:
    """The kernel's count of such processes, if it shows one."""
    counts = Path("/proc/vmstat")
    return re.findall(r"oom_kill \d+", counts.read_text()) if os.access(counts, os.R_OK) else []


def _input(orders: Orders, rank: int) -> int | None:
    """The command's standard input, as `subprocess` takes it."""
    if orders.heartbeat:  # An elastic job's input is the supervisor's line.
        return subprocess.DEVNULL
    if orders.input == FED:
        return subprocess.DEVNULL if rank else subprocess.PIPE
    # MPICH gives the other ranks an input that never ends.
    return subprocess.DEVNULL if rank and orders.input != UNTOUCHED else None


def _supervise(
    command: list[str],
    host: str,
    orders: Orders,
    stdin: int | None,
    tell: Callable[[str, str], None],
) -> tuple[int, bool]:
    """The command's status, negative for a signal, and whether the job was being stopped."""
    daemon, heartbeat = os.getppid(), orders.heartbeat
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    meanings = {carrier: number for number, carrier in CARRIERS.items()}
    for carrier in meanings:  # the command inherits this; here they are blocked, and so still heard
        signal.signal(carrier, signal.SIG_IGN)
    try:
        process = subprocess.Popen(command, stdin=stdin, close_fds=False, preexec_fn=_prepare)
    except OSError as error:
        advice = " Put `python` before it." if command[0].endswith(".py") else ""
        problem = f"cannot run {command[0]!r} on {host}: {error.strerror}.{advice}"
        return _refuse(problem, 127 if isinstance(error, FileNotFoundError) else 126, tell), False
    if process.stdin:  # The thread inherits the blocked signals, so it takes none of them.
        ends = (lambda: tell(feed.WANTED, "")), process.stdin
        threading.Thread(target=feed.receive, args=ends, daemon=True).start()
    target = -os.getpid() if os.getpgrp() == os.getpid() else process.pid
    stopped = False
    while True:
        was_stopped = stopped
        if heartbeat:
            tell("alive", "")
        if heard := signal.sigtimedwait({*_WATCHED, *meanings}, float(heartbeat or 1)):
            stopped |= heard.si_signo in _ENDINGS
            if heard.si_signo in meanings:
                os.kill(target, meanings[heard.si_signo])
        if os.getppid() != daemon:  # it was killed, so nobody else will end this rank
            os.kill(target, signal.SIGKILL)
        if (status := process.poll()) is not None:
            if status == -signal.SIGKILL and not was_stopped:
                return status, False  # mpirun's own SIGKILL would have ended this process too.
            return status, stopped or bool(signal.sigpending() & _ENDINGS)


def _prepare() -> None:
    """In the command's process, before it starts."""
    signal_when_orphaned(signal.SIGKILL)
    for number in _WATCHED:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def signal_when_orphaned(number: int) -> None:
    _PRCTL(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
