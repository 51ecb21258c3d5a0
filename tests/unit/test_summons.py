"""The threads that answer other ranks' summons."""

import contextlib
import os
import queue
import threading
from types import SimpleNamespace

import pytest

from rondel._runtime.summons import Summons


class Loopback:
    """A watchdog that delivers every summons to its own rank."""

    def take_summons(self, pipe):
        self.pipe = pipe

    def summon(self, rank, text):
        os.write(self.pipe, text.encode())


@pytest.fixture
def job():
    statuses, before = queue.SimpleQueue(), set(threading.enumerate())
    with contextlib.closing(Summons(Loopback(), statuses.put)) as summons:

        def ask(name, answer, *numbers):
            service = SimpleNamespace(answer=answer, close=lambda: summons.withdraw(name))
            summons.offer(name, service)
            summons.send([0], name, *numbers)

        yield SimpleNamespace(ask=ask, statuses=statuses)
    assert set(threading.enumerate()) <= before


def test_an_answer_that_waits_does_not_hold_up_another_service(job):
    handed, answered = queue.SimpleQueue(), queue.SimpleQueue()
    job.ask("first", lambda: answered.put(handed.get(timeout=10)))
    job.ask("second", handed.put, 7)
    assert answered.get(timeout=5) == 7


def test_an_answer_that_fails_ends_the_job(job, capsys):
    job.ask("first", lambda number: 1 / number, 0)
    assert job.statuses.get(timeout=5) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err
