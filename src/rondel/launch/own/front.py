"""The front starts the daemons of a job, and does for the launcher what mpirun would do.

It tags the ranks' output, passes its input to rank 0 and signals to all ranks, and stops the job
when a rank fails or a daemon is lost. It adds two kinds of message to those of the ranks:

    reached    The daemon of this rank's host is running.
    lost       Hosts are lost. The fields say how, and list their names.
"""

import contextlib
import functools
import json
import os
import queue
import secrets
import selectors
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence

from rondel._bootstrap import launchers
from rondel._reporting import messages
from rondel._reporting.messages import Message
from rondel.launch import environment, hosts, rank_wrapper, stdin
from rondel.launch.mpirun_output import TagFormat
from rondel.launch.own import protocol, routes
from rondel.launch.root_cause import describe_exit, shell_status

TAGS = TagFormat(rb"\[rondel,(\d+)\]<out>:", on_every_line=True)
_TAG = b"[rondel,%d]<out>:"
_DESCRIPTORS = {"stdout": 1, "stderr": 2}
_EXIT_WITHIN = protocol.GRACE + 2
"""The daemons get so many seconds to end. One on a host that is cut off never answers."""


class Connection:
    """The process through which the front speaks to one daemon, or under srun to several."""

    def __init__(self, route: routes.Route) -> None:
        self.route = route
        self.is_reached = self.is_abandoned = False
        self.process = subprocess.Popen(
            route.command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            preexec_fn=functools.partial(rank_wrapper.signal_when_orphaned, signal.SIGHUP),
        )
        self._unsent: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._unsent.put(route.preface)

    def send(self, kind: str, data: bytes = b"") -> None:
        """This method never waits, and a signal's handler may call it."""
        self._unsent.put(protocol.encode(kind, data))

    def close(self) -> None:
        self._unsent.put(None)
        if not self.is_reached and self.process.poll() is None:
            self.is_abandoned = True
            self.process.send_signal(signal.SIGHUP)

    def write_until_closed(self) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError), self.process.stdin as pipe:
            while (data := self._next()) is not None:
                messages.write(pipe.fileno(), data)

    def _next(self) -> bytes | None:
        try:
            return self._unsent.get(timeout=protocol.PING_SECONDS)
        except queue.Empty:
            return protocol.encode("ping")


class Front:
    def __init__(self, setup: routes.FrontSetup, words: list[str]) -> None:
        self._setup, self._words = setup, words
        self._token = rank_wrapper.decode(words)[0].token
        pairs = (entry.split(":") for entry in setup.hosts.split(","))
        self._hosts = [hosts.Host(name, int(count)) for name, count in pairs]
        self._running = dict(enumerate(hosts.host_of_each_rank(self._hosts)))
        """This dict holds the host of each rank that has not exited."""
        self._connections: list[Connection] = []
        self._status: int | None = None
        """The job has a status once it is being stopped."""
        self._input_was_taken = threading.Semaphore(0)
        self._open_lines: set[str] = set()
        """A rank has not finished the last line of these streams."""

    def run(self) -> int:
        protocol.allow_open_files(3 * len(self._hosts))
        try:
            if self._connect():
                self._handle_signals()
                self._follow()
        finally:
            for connection in self._connections:
                if not connection.route.is_local:  # A daemon here ends when this process does.
                    connection.process.kill()
        return 1 if self._status is None else self._status

    def _connect(self) -> bool:
        names = [host.name for host in self._hosts]
        secret = {launchers.SECRET: secrets.token_hex(32)}
        portable = {
            name: os.environb[name.encode()].decode("latin-1")
            for name in environment.forwarded(os.environ)
        }
        for route in routes.plan(self._setup, names, os.environ):
            try:
                self._connections.append(connection := Connection(route))
            except OSError as error:
                self._lose(route.hosts, f"cannot run {route.command[0]}: {error.strerror}", 1)
                return False
            variables = secret if route.is_local else portable | secret
            order = protocol.Order(list(self._hosts), route.hosts, self._words, variables)
            connection.send("job", json.dumps(order).encode())
        for connection in self._connections:  # Only now, since threads would make a fork unsafe.
            threading.Thread(target=connection.write_until_closed, daemon=True).start()
        return True

    def _handle_signals(self) -> None:
        signal.signal(signal.SIGALRM, lambda *_: sys.exit(self._status))
        for number in rank_wrapper.STOP_SIGNALS:
            signal.signal(number, lambda *_: self._stop(1))
        for passed in (signal.SIGUSR1, signal.SIGUSR2, *rank_wrapper.CARRIERS.values()):
            signal.signal(passed, lambda number, _: self._broadcast("signal", b"%d" % number))

    def _follow(self) -> None:
        pipes = selectors.PollSelector()
        for connection in self._connections:
            for name in _DESCRIPTORS:
                pipe = getattr(connection.process, name)
                pipes.register(pipe, selectors.EVENT_READ, (connection, protocol.Decoder()))
        waiting = set(self._connections)
        while waiting:
            for key, _ in pipes.select():
                connection, decoder = key.data
                self._take(connection, decoder, data := os.read(key.fd, 1 << 16))
                if not data:
                    pipes.unregister(key.fd)
                    if key.fileobj is connection.process.stdout:
                        self._on_end(connection)
                        waiting.remove(connection)
        # The last words of ssh may be unread. A shared connection may keep their pipe open.
        for key, _ in pipes.select(0):
            self._take(key.data[0], key.data[1], os.read(key.fd, 1 << 16) + b"\n")

    def _take(self, connection: Connection, decoder: protocol.Decoder, data: bytes) -> None:
        for item in decoder.feed(data):
            if isinstance(item, Message):
                self._on_message(connection, item)
            else:
                self._say(item)

    def _on_message(self, connection: Connection, message: Message) -> None:
        rank, kind, data = message
        if kind in _DESCRIPTORS:
            tag = _TAG % rank
            self._write(kind, tag + data[:-1].replace(b"\n", b"\n" + tag) + data[-1:])
        elif kind == "reached":
            connection.is_reached = True
            self._report(message)
        elif kind == "meeting":
            self._broadcast("start", data)
            threading.Thread(target=self._send_input, args=(connection,), daemon=True).start()
        elif kind == "refused":
            self._lose([], data.decode(errors="replace"), 1)
        elif kind == "taken":
            self._input_was_taken.release()
        elif kind == "exited":
            del self._running[rank]
            if int(data) or not self._running:
                self._stop(shell_status(int(data)))

    def _send_input(self, connection: Connection) -> None:
        while data := stdin.read_own(32 << 10):
            connection.send("input", data)
            self._input_was_taken.acquire()
        connection.send("input")

    def _on_end(self, connection: Connection) -> None:
        busy = set(self._running.values())
        if not (names := [name for name in connection.route.hosts if name in busy]):
            return
        is_unexpected = self._status is None
        self._stop(1)
        code = connection.process.wait()
        # Other ranks may have failed for want of these hosts, and stopped the job first.
        if is_unexpected or (code and not connection.is_abandoned):
            route = connection.route
            who = "Rondel's daemon" if route.is_local else os.path.basename(route.command[0])
            self._lose(names, f"{who} {describe_exit(code)}", shell_status(code) or 1)

    def _lose(self, names: Sequence[str], how: str, status: int) -> None:
        fields = {"how": how, "hosts": names, "status": status}
        self._report(Message(0, "lost", json.dumps(fields).encode()))
        if not self._token:
            self._say(f"rondel run: {': '.join([*names[:1], how])}\n".encode())
        self._stop(status)

    def _stop(self, status: int) -> None:
        if self._status is None:
            self._status = status
            signal.setitimer(signal.ITIMER_REAL, _EXIT_WITHIN)
            for connection in self._connections:
                connection.close()

    def _broadcast(self, kind: str, data: bytes) -> None:
        for connection in self._connections:
            connection.send(kind, data)

    def _report(self, message: Message) -> None:
        if self._token:  # Under a real rank's tag, the message could tear one of that rank's own.
            self._write("stdout", _TAG % hosts.MAX_RANKS + messages.encode(self._token, message))

    def _say(self, line: bytes) -> None:
        self._write("stderr", b"\n" * ("stderr" in self._open_lines) + line)

    def _write(self, stream: str, data: bytes) -> None:
        (self._open_lines.discard if data.endswith(b"\n") else self._open_lines.add)(stream)
        try:
            messages.write(_DESCRIPTORS[stream], data)
        except BrokenPipeError:
            self._stop(1)


def main(words: Sequence[str]) -> int:
    return Front(*routes.decode(words)).run()
