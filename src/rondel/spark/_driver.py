"""The driver starts a job of Spark's with one task for each rank, and follows it to its end."""

import contextlib
import math
import pickle
import secrets
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import pyspark

from rondel._errors import RondelError
from rondel._run import failures, seat, seating
from rondel.launch.output import say
from rondel.launch.root_cause import describe_exit
from rondel.spark._line import Line, Message
from rondel.spark._output import StreamOutput
from rondel.spark._task import Order

_TICK = 0.1
_CANCEL_SECONDS = 10.0


class SparkJob:
    """Spark's call blocks, so it runs in a thread, whose job group is not the caller's."""

    def __init__(self, context: Any, order: Order) -> None:
        self._context, self._order = context, order
        self._group = f"rondel.spark.run.{secrets.token_hex(4)}"
        self._results: list[bytes] = []
        self.error: Exception | None = None
        self._thread = pyspark.InheritableThread(self._collect, daemon=True)
        self._thread.start()

    def results(self) -> list[bytes]:
        self._thread.join()
        self.check()
        return self._results

    def check(self) -> None:
        if self.error is not None:
            raise RondelError(f"Spark's job has failed: {self.error}") from self.error

    def cancel(self) -> None:
        """Spark ignores the request until it has the job, so the request is repeated."""
        deadline = time.monotonic() + _CANCEL_SECONDS
        with contextlib.suppress(Exception):  # The context may have stopped.
            while self._thread.is_alive() and time.monotonic() < deadline:
                self._context.cancelJobGroup(self._group)
                self._thread.join(_TICK)

    def _collect(self) -> None:
        tasks = self._order.tasks
        try:
            self._context.setJobGroup(
                self._group, f"Rondel on {tasks} ranks", interruptOnCancel=True
            )
            partitions = self._context.parallelize(range(tasks), tasks)
            self._results = partitions.mapPartitionsWithIndex(self._order.serve).collect()
        except Exception as error:
            self.error = error


class Driver:
    def __init__(self, tasks: int, timeout: float, output: StreamOutput, *, verbose: bool) -> None:
        self._tasks, self._timeout, self._output, self._verbose = tasks, timeout, output, verbose
        self._verdict = failures.Verdict()
        self._names: dict[int, str] = {}
        """This dict says what to call each task that has reported, by its index."""
        self._ranks: dict[int, int] = {}
        self._unshown: deque[Message] = deque()
        """Output waits here, so that a slow stream holds up no other message."""

    def call(self, context: Any, terms: seat.Terms, executable: str | None, call: bytes) -> list:
        settings = context.getConf()
        host = settings.get("spark.driver.host")
        line = Line.listen(terms.key, self._tasks, settings.get("spark.driver.bindAddress", host))
        with contextlib.closing(line), contextlib.closing(self._output):
            job = SparkJob(context, Order(terms, self._tasks, host, line.port, executable, call))
            try:
                order = self._follow(line, job)
            except BaseException:
                job.cancel()  # If the running tasks ended first, Spark would start those that wait.
                raise
            finally:
                while self._unshown:
                    self._show_next()
        results = job.results()
        return [pickle.loads(results[index]) for index in order]

    def _follow(self, line: Line, job: SparkJob) -> list[int]:
        """Return each rank's task, once all ranks have ended well."""
        sites: dict[int, seating.Site] = {}
        running = set(range(self._tasks))
        for index, kind, body in self._messages(line, job):
            if kind == "here":
                sites[index], self._names[index] = body, f"task {index} on {body.hostname}"
                if len(sites) == self._tasks:
                    seats = seating.Seating([sites[index] for index in range(self._tasks)])
                    ranks = self._ranks = {index: rank for rank, index in enumerate(seats.order)}
                    self._names = {index: seats.name(rank) for index, rank in ranks.items()}
                    line.send(seats.order[0], "host", seats.peers())
            elif kind == "venue":
                for index, rank in ranks.items():
                    line.send(index, "start", seats.variables(rank, body))
                    if self._verbose:
                        say(f"Spark's task {index} is {seats.name(rank)}", prefix="Rondel: ")
            elif kind == "raised":
                self._verdict.on_error(self._names[index], body)
            elif kind == "exited":
                self._on_exit(self._names[index], *body)
                running.remove(index)
                if not running:
                    break
        self._verdict.raise_any()
        return seats.order

    def _show_next(self) -> Message:
        message = self._unshown.popleft()
        self._output.add(message.kind, self._ranks[message.sender], message.body)
        return message

    def _on_exit(self, name: str, status: int, has_returned: bool) -> None:  # noqa: FBT001
        if status or not has_returned:
            when = "after its function had" if has_returned else "before its function"
            self._verdict.on_loss(f"{name} {describe_exit(status)}, {when} returned")

    def _messages(self, line: Line, job: SparkJob) -> Iterator[Message]:
        """Yield what the tasks say and show their output, until the job has failed."""
        start_by, next_look = time.monotonic() + self._timeout, -math.inf
        while not self._verdict.is_due:
            message = line.receive(0 if self._unshown else _TICK)
            if message and message.kind in ("stdout", "stderr"):
                self._unshown.append(message)
                continue
            if message:
                yield message
            elif self._unshown:
                shown = self._show_next()
                line.send(shown.sender, "shown", len(shown.body))
            if (now := time.monotonic()) < next_look:
                continue
            next_look = now + _TICK
            for index in filter(line.is_lost, self._names):
                self._verdict.on_loss(
                    f"{self._names[index]} is lost: Spark has ended its task, or lost its executor"
                )
            job.check()
            if len(self._names) < self._tasks and now > start_by:
                raise TimeoutError(
                    f"Spark has started {len(self._names)} of {self._tasks} tasks within "
                    f"{self._timeout:g} s. Each rank needs a task, and all at once. Lower "
                    "num_proc, add executors, or raise start_timeout if they are on their way."
                )
