"""The daemon starts one host's ranks, sends their output to the front, and sees to their end."""

import contextlib
import functools
import json
import math
import os
import queue
import select
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence

from rondel._bootstrap.launchers import OWN_STORE
from rondel._reporting import messages
from rondel._reporting.messages import Message
from rondel.launch import meeting, rank_wrapper, start
from rondel.launch.own import protocol

_LINGER = 1.0
"""What a failed rank leaves running, such as a `tee`, gets so many seconds to finish."""
_sending = threading.Lock()


class Rank:
    """One rank's wrapper, which leads a process group with all that the rank starts."""

    def __init__(self, number: int, words: Sequence[str], variables: Mapping[str, str]) -> None:
        self._number, self._token = number, rank_wrapper.decode(words)[0].token
        self.is_stopping = self._has_succeeded = False
        self.process = subprocess.Popen(
            [*start.command("rank_wrapper"), *words],
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL if number else subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=functools.partial(rank_wrapper.signal_when_orphaned, signal.SIGHUP),
        )
        self.follower = threading.Thread(target=self._follow, daemon=True)

    def signal(self, number: int) -> None:
        """What a successful rank has left in the background, such as an upload, may go on."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if not self._has_succeeded:
                os.killpg(self.process.pid, number)

    def _follow(self) -> None:
        pipes = selectors.PollSelector()
        for stream in ("stdout", "stderr"):
            pipes.register(getattr(self.process, stream), selectors.EVENT_READ, stream)
        kill_at = math.inf
        while pipes.get_map():
            for key, _ in (ready := pipes.select(0.1)):
                if data := os.read(key.fd, 1 << 16):
                    _send(key.data, data, self._number)
                else:
                    pipes.unregister(key.fd)
            if kill_at == math.inf and (status := self._status(os.WNOHANG)):
                kill_at = time.monotonic() + (0 if status < 0 else _LINGER)
            elif time.monotonic() > kill_at:
                self.signal(signal.SIGKILL)
                if not ready:  # A process that has left the group may hold the pipes open.
                    break
        status = self._status()
        assert status is not None
        self._has_succeeded = status == 0 and not self.is_stopping
        self.signal(signal.SIGKILL)
        if status < 0 and self._token and not self.is_stopping:  # The wrapper could say nothing.
            for kind, text in (("started", socket.gethostname()), ("failed", str(status))):
                line = messages.encode(self._token, Message(self._number, kind, text.encode()))
                _send("stdout", line, self._number)
        _send("exited", b"%d" % status, self._number)

    def _status(self, flags: int = 0) -> int | None:
        """The wrapper is never reaped, so that no other process group can get its number."""
        found = os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOWAIT | flags)
        return found and found.si_status * (1 if found.si_code == os.CLD_EXITED else -1)


class Daemon:
    def __init__(self, order: protocol.Order) -> None:
        self._order = order
        os.environb.update({k.encode(): v.encode("latin-1") for k, v in order.variables.items()})
        own = os.environ["SLURMD_NODENAME"] if order.recipients[1:] else order.recipients[0]
        self._index = [name for name, _ in order.hosts].index(own)
        self._first_rank = sum(count for _, count in order.hosts[: self._index])
        self._ranks: list[Rank] = []
        self._input: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def serve(self, requests: Iterator[Message]) -> None:
        _send("reached", rank=self._first_rank)
        with contextlib.ExitStack() as held:
            held.callback(self._stop)
            if self._index == 0:
                self._host_the_meeting(held)
            for _, kind, data in requests:
                if kind == "start":
                    self._start(*data.decode().split())
                elif kind == "signal":
                    for rank in self._ranks:
                        rank.signal(int(data))
                elif kind == "input" and self._index == 0:
                    self._input.put(data)

    def _host_the_meeting(self, held: contextlib.ExitStack) -> None:
        names = [name for name, _ in self._order.hosts]
        wanted = rank_wrapper.decode(self._order.words)[0].network
        try:
            addresses = meeting.own_addresses(names[1:], wanted, os.environ)
            ports = [held.enter_context(meeting.reserve_port()).getsockname()[1] for _ in range(2)]
        except (ValueError, OSError) as error:
            _send("refused", f"on {socket.gethostname()}, {error}".encode()[: protocol.MOST_BYTES])
        else:
            _send("meeting", " ".join([*map(str, ports), *addresses]).encode())

    def _start(self, master_port: str, store_port: str, *addresses: str) -> None:
        counts = [count for _, count in self._order.hosts]
        words = [f"master={addresses[0]},{master_port}", *self._order.words]
        store = {OWN_STORE: " ".join([store_port, *addresses])}
        protocol.allow_open_files(2 * counts[self._index])
        for local_rank in range(counts[self._index]):
            place = self._first_rank + local_rank, sum(counts), local_rank, counts[self._index]
            variables = dict(zip(rank_wrapper.TORCHS_PLACE, map(str, place), strict=True))
            self._ranks.append(Rank(place[0], words, variables | store))
        for rank in self._ranks:  # Only now, since threads would make a fork unsafe.
            rank.follower.start()
        if self._index == 0:
            threading.Thread(target=self._write_input, daemon=True).start()

    def _write_input(self) -> None:
        pipe = self._ranks[0].process.stdin
        assert pipe
        with contextlib.suppress(BrokenPipeError), pipe:
            while data := self._input.get():
                messages.write(pipe.fileno(), data)
                _send("taken")

    def _stop(self) -> None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        for number in (signal.SIGTERM, signal.SIGKILL):
            for rank in self._ranks:
                rank.is_stopping = True
                rank.signal(number)
            deadline = time.monotonic() + protocol.GRACE
            for rank in self._ranks:
                if rank.follower.is_alive():
                    rank.follower.join(deadline - time.monotonic())


def main(_words: Sequence[str]) -> int:
    # A scheduler signals every process of a job, so the ranks get their own copy of these.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGHUP, lambda *_: sys.exit(128 + signal.SIGHUP))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    requests = _requests(0)
    if not (first := next(requests, None)):
        print("rondel run: the remote shell has not passed on its standard input", file=sys.stderr)
        return 1
    Daemon(protocol.Order(*json.loads(first.data))).serve(requests)
    return 0


def _requests(descriptor: int) -> Iterator[Message]:
    """Yield the front's messages until the front is gone."""
    decoder, missed = protocol.Decoder(), 0
    # Counting pings, and not seconds, forgives the time in which the job was suspended.
    while missed < protocol.MOST_MISSED_PINGS:
        if not select.select([descriptor], [], [], protocol.PING_SECONDS)[0]:
            missed += 1
            continue
        if not (data := os.read(descriptor, 1 << 16)):
            return
        missed = 0
        yield from (item for item in decoder.feed(data) if isinstance(item, Message))


def _send(kind: str, data: bytes = b"", rank: int = 0) -> None:
    starts = range(0, len(data) or 1, most := protocol.MOST_BYTES)
    lines = b"".join(protocol.encode(kind, data[i : i + most], rank) for i in starts)
    with _sending, contextlib.suppress(OSError):  # If the front is gone, the input ends too.
        messages.write(1, lines)
