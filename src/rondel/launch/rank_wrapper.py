"""The wrapper stands between mpirun, or Rondel's own daemon, and one rank's command on its host.

The wrapper sets what only that host knows (cores, interfaces, the local rank), and tells the
launcher when the command starts and how it ends. It may import only the standard library, and
modules that do likewise.
"""

import contextlib
import ctypes
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple
from urllib.parse import quote_from_bytes, unquote_to_bytes

from rondel._bootstrap.launchers import OWN_STORE
from rondel._bootstrap.topology import Place
from rondel._reporting import messages, supervision
from rondel.launch import cpu_binding, meeting, network, stdin
from rondel.launch.root_cause import shell_status

KEPT = "_RONDEL_KEPT_"
"""This prefix marks a variable that is for the command, and that mpirun must not see or alter."""
TOKEN = "_RONDEL_TOKEN"
ADDED = "_RONDEL_ADDED"
"""This variable lists the rank's own variables, which a job that the rank starts must drop."""
TORCHS_PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
BOUND, NO_BRIDGES, FRAMED, UNTOUCHED = "bound", "^bridges", "framed", "untouched"

CARRIERS: Mapping[int, int] = {signal.SIGINT: signal.SIGURG, signal.SIGTERM: signal.SIGPWR}
"""Open MPI kills its ranks rather than pass on the first of each pair, so the second stands in."""

_PRCTL, _PR_SET_PDEATHSIG = ctypes.CDLL(None).prctl, 1
_RANK_VARIABLES = (
    [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
)
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
# Launchers signal a rank's whole process group, so the command gets its own copy of each.
_WATCHED = STOP_SIGNALS | {signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD}
_ROOT_CAUSE_WAIT = 0.5
"""A failed rank puts off mpirun's end of the job for so many seconds, so that others can report."""
_INPUT_WAIT, _INPUT_WAIT_IF_STOPPED = 30.0, 2.0
"""Rank 0 waits so many seconds for a launcher that stalls, as it does under `| less`."""


class RankSetup(NamedTuple):
    """The launcher's instructions to every wrapper. An empty field leaves its matter alone."""

    token: str = ""
    """The token marks the ranks' messages in their output. Without a token they send none."""
    folder: str = ""
    master: str = ""
    """This field has the address and the port for torch's store, with a comma between them."""
    counts: str = ""
    """This field lists each host's number of ranks, in rank order."""
    cores: str = ""
    """This field is `BOUND` if the user has told mpirun how to bind."""
    network: str = ""
    """This field lists interfaces by name or by subnet, or else is `NO_BRIDGES`."""
    heartbeat: str = ""
    """In an elastic job, so many seconds pass between heartbeats."""
    input: str = ""
    """The input is `FRAMED` if rank 0 gets it in frames, or `UNTOUCHED` if the user directs it."""


def encode(setup: RankSetup, command: Sequence[str]) -> list[str]:
    """Quote the words, since mpirun acts on `:` and `--mca` even among a program's arguments."""

    def quote(text: str) -> str:
        return quote_from_bytes(os.fsencode(text), safe="/=,@+^")

    given = [f"{name}={quote(value)}" for name, value in setup._asdict().items() if value]
    return given + [f"+{quote(word)}" for word in command]


def decode(words: Sequence[str]) -> tuple[RankSetup, list[str]]:
    texts = [os.fsdecode(unquote_to_bytes(word)) for word in words]
    pairs = [text.partition("=") for text in texts if not text.startswith("+")]
    command = [text[1:] for text in texts if text.startswith("+")]
    return RankSetup(**{name: value for name, _, value in pairs}), command


def horovod_variables(
    rank: int, size: int, local_rank: int, local_size: int, counts: Sequence[int]
) -> dict[str, str]:
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_SIZE": local_size}
    first = cross_rank = 0
    for count in counts:
        if (first + local_rank, count) == (rank, local_size):  # mpirun may have mapped otherwise.
            cross_size = sum(other > local_rank for other in counts)
            values |= {"CROSS_RANK": cross_rank, "CROSS_SIZE": cross_size}
        first += count
        cross_rank += count > local_rank
    return {f"HOROVOD_{name}": str(value) for name, value in values.items()}


def torch_variables(place: Sequence[int], counts: Sequence[int], master: str) -> dict[str, str]:
    """Return what torchrun would set, given the values of `TORCHS_PLACE`."""
    values = dict(zip(TORCHS_PLACE, map(str, place), strict=True))
    rank, _, local_rank, local_size = place
    for index, (end, count) in enumerate(zip(itertools.accumulate(counts), counts, strict=True)):
        if (end - count + local_rank, count) == (rank, local_size):
            values["GROUP_RANK"] = str(index)
    return values | dict(zip(("MASTER_ADDR", "MASTER_PORT"), master.split(","), strict=True))


def main(words: Sequence[str]) -> int:
    setup, command = decode(words)
    has_mpi = OWN_STORE not in os.environ
    names = next(n for n in _RANK_VARIABLES if n[0] in os.environ) if has_mpi else TORCHS_PLACE
    rank, size, local_rank, local_size = place = [int(os.environ[name]) for name in names]
    host = socket.gethostname()
    if setup.token:
        os.environ[messages.ADDRESS] = messages.address(rank, setup.token)
    signal.pthread_sigmask(signal.SIG_BLOCK, CARRIERS.values())
    messages.send("started", host)
    counts = [int(count) for count in setup.counts.split(",") if count]
    try:
        added = horovod_variables(rank, size, local_rank, local_size, counts)
        added |= torch_variables(place, counts, setup.master)
        for name in filter(os.environ.get, ("MASTER_ADDR", "MASTER_PORT")):
            del added[name]  # The user has chosen.
        added |= {"HOROVOD_HOSTNAME": host, TOKEN: setup.token}
        if setup.heartbeat:
            added[supervision.JOB] = str(Path(tempfile.gettempdir(), os.environ[supervision.JOB]))
        if setup.network == NO_BRIDGES:
            added |= network.avoiding_bridges(network.addresses(), os.environ)
        elif setup.network:
            wanted, fabric = setup.network.split(","), network.may_use_fabric(os.environ)
            own = network.addresses(wanted, ipv6=not has_mpi)
            added |= network.using(wanted, own, fabric=fabric)
        added |= _bind_cpus(local_rank, local_size, bound=setup.cores == BOUND)
    except ValueError as error:
        status, stopped = _refuse(f"on {host}, {error}", 1), False
    else:
        os.environ.update(added | {ADDED: " ".join(added)})
        for name in [name for name in os.environ if name.startswith(KEPT)]:
            os.environ[name.removeprefix(KEPT)] = os.environ.pop(name)
        _enter(setup.folder, host, warns=local_rank == 0)
        oom_kills = _oom_kills()
        # mpirun cannot reserve the port that it was planned with, so rank 0 does.
        holds_port = has_mpi and rank == 0 and "MASTER_PORT" in added
        with (holds_port and meeting.hold(int(added["MASTER_PORT"]))) or contextlib.nullcontext():
            status, stopped = _run_command(command, host, setup, rank)
        if (rank, status) == (0, 0) and size > 1 and meeting.was_used(os.environ["MASTER_PORT"]):
            messages.send("used_store")
        if status and setup.heartbeat and _oom_kills() != oom_kills:
            messages.send("oom_killed")
    if status and not stopped:
        messages.send("failed", status)
        # MPI may have aborted this rank for want of another. Status 1 is an exception's.
        if setup.token and size > 1 and status > 1 and status != supervision.PAUSED:
            signal.sigtimedwait(STOP_SIGNALS, _ROOT_CAUSE_WAIT)
    messages.send("ended")
    if rank == 0 and "PMI_RANK" in names and setup.token and setup.input != UNTOUCHED:
        stdin.wait_for_end(_INPUT_WAIT_IF_STOPPED if stopped else _INPUT_WAIT)
    if setup.heartbeat and status == supervision.PAUSED:
        return 0  # mpirun would otherwise cut the other ranks' exits short.
    return shell_status(status)


def _refuse(problem: str, status: int) -> int:
    """Say why the command does not start, and return the status."""
    print(f"rondel run: {problem}", file=sys.stderr)
    how = messages.shortened(f"did not start: {problem}")
    messages.report("exiting", how=how, status=status, ends_job=True)
    return status


def _bind_cpus(local_rank: int, local_size: int, *, bound: bool) -> dict[str, str]:
    here = Place.here()
    chosen = os.environ.get("OMP_NUM_THREADS", "").strip()
    first = chosen.partition(",")[0]
    # If mpirun has bound this rank, its daemon still has all of the host's CPUs.
    cpus = here.cores | os.sched_getaffinity(os.getppid()) if bound else here.cores
    threads = int(first) if first.isdecimal() else None
    binding = cpu_binding.choose(
        cpu_binding.cores_of(cpus), here.quota, local_rank, local_size, threads
    )
    if binding.cpus and not bound:
        os.sched_setaffinity(0, binding.cpus)
    added = {}
    if not chosen:
        added["OMP_NUM_THREADS"] = str(min(binding.threads, len(here.cores)))
    if binding.is_oversubscribed and "OMPI_MCA_mpi_yield_when_idle" not in os.environ:
        added["OMPI_MCA_mpi_yield_when_idle"] = "1"
    return added


def _enter(folder: str, host: str, *, warns: bool) -> None:
    if not folder:
        return
    try:
        os.chdir(folder)
    except OSError as error:
        home = os.path.expanduser("~")
        os.chdir(home if os.access(home, os.X_OK) else "/")
        if warns:
            note = f"cannot enter {folder} ({error.strerror}), so its ranks run in {os.getcwd()}"
            print(f"rondel run: {host} {note}", file=sys.stderr)
    os.environ["PWD"] = os.getcwd()


def _oom_kills() -> list[str]:
    """Return the kernel's count of the processes that it has killed for memory, if it has one."""
    counts = Path("/proc/vmstat")
    return re.findall(r"oom_kill \d+", counts.read_text()) if os.access(counts, os.R_OK) else []


def _input(setup: RankSetup, rank: int) -> int | None:
    """Return the command's standard input, as `subprocess` takes it."""
    if setup.heartbeat:  # An elastic job's input carries the supervisor's requests.
        return subprocess.DEVNULL
    if setup.input == FRAMED:
        return subprocess.DEVNULL if rank else subprocess.PIPE
    # MPICH gives the other ranks an input that never ends.
    return subprocess.DEVNULL if rank and setup.input != UNTOUCHED else None


def _run_command(command: list[str], host: str, setup: RankSetup, rank: int) -> tuple[int, bool]:
    """Return the command's status, negative for a signal, and whether the job was being stopped."""
    daemon, heartbeat = os.getppid(), setup.heartbeat
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    meanings = {carrier: number for number, carrier in CARRIERS.items()}
    for carrier in meanings:  # The command ignores carriers. The wrapper blocks and awaits them.
        signal.signal(carrier, signal.SIG_IGN)
    try:
        source = _input(setup, rank)
        process = subprocess.Popen(command, stdin=source, close_fds=False, preexec_fn=_before_exec)
    except OSError as error:
        advice = " Put `python` before it." if command[0].endswith(".py") else ""
        problem = f"cannot run {command[0]!r} on {host}: {error.strerror}.{advice}"
        return _refuse(problem, 127 if isinstance(error, FileNotFoundError) else 126), False
    if process.stdin:  # The thread inherits the blocked signals, so it takes none of them.
        threading.Thread(target=_relay_input, args=(process.stdin,), daemon=True).start()
    target = -os.getpid() if os.getpgrp() == os.getpid() else process.pid
    stopped = False
    while True:
        was_stopped = stopped
        if heartbeat:
            messages.send("alive")
        if heard := signal.sigtimedwait({*_WATCHED, *meanings}, float(heartbeat or 1)):
            stopped |= heard.si_signo in STOP_SIGNALS
            if heard.si_signo in meanings:
                os.kill(target, meanings[heard.si_signo])
        if os.getppid() != daemon:  # The daemon was killed, so nobody else will end this rank.
            os.kill(target, signal.SIGKILL)
        if (status := process.poll()) is not None:
            if status == -signal.SIGKILL and not was_stopped:
                return status, False  # mpirun's own SIGKILL would have ended this process too.
            return status, stopped or bool(signal.sigpending() & STOP_SIGNALS)


def _relay_input(pipe: IO[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError, EOFError), pipe:
        for data in stdin.receive(messages.send):
            pipe.write(data)
            pipe.flush()


def _before_exec() -> None:
    signal_when_orphaned(signal.SIGKILL)
    for number in _WATCHED:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def signal_when_orphaned(number: int) -> None:
    _PRCTL(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
