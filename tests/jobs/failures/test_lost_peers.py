"""Without MPI, Rondel itself must see that a peer is gone. No launcher ends these ranks."""

import re
import socket

import pytest

thorough = pytest.mark.thorough
HOST = socket.gethostname()
PATHS = {
    "shm": {"ranks": 5},
    "tcp": {"ranks": 5, "env": {"RONDEL_TRANSPORT": "tcp"}},
    "hosts": {"hosts": ["h1", "h1", "h2", "h2", "h1"]},
}
KILL = """
import os, pathlib, time
import numpy as np
import rondel

rondel.init()
rank = rondel.rank()
rondel.allreduce(np.ones(300_000))
if rank == {victim}:
    if os.fork() == 0:  # A DataLoader's worker outlives its rank by seconds.
        time.sleep(3)
        os._exit(0)
    time.sleep(0.3)
    pathlib.Path("killed").write_text(str(time.time()))
    os.kill(os.getpid(), 9)
try:
    {call}
except rondel.PeerError as error:
    delay = time.time() - float(pathlib.Path("killed").read_text())
    pathlib.Path(f"{{rank}}.txt").write_text(f"{{delay}} {{error.missing_rank}} {{error}}")
    raise
"""
CALLS = {
    "waiting": "rondel.allreduce(np.ones(300_000))",
    "polling": "handle = rondel.allreduce_async(np.ones(1)); "
    "[time.sleep(0.01) for _ in iter(lambda: rondel.poll(handle), True)]; "
    "rondel.synchronize(handle)",
    "leaving": "rondel.shutdown()",
    "receiving": "rondel.recv(np.ones(1), (rank + 1) % 5)",
}


@pytest.mark.parametrize(
    ("path", "victim", "call"),
    [
        ("shm", 3, "waiting"),
        ("tcp", 0, "waiting"),
        ("hosts", 2, "polling"),
        ("shm", 4, "leaving"),
        pytest.param("tcp", 1, "receiving", marks=thorough),
        pytest.param("hosts", 0, "leaving", marks=thorough),
    ],
)
def test_a_killed_peer_is_named_on_every_rank(program, tmp_path, path, victim, call):
    job = program(KILL.format(victim=victim, call=CALLS[call]), mpi="store", **PATHS[path])
    host = PATHS[path].get("hosts", [HOST] * 5)[victim]
    errors = [file.read_text().split(" ", 2) for file in tmp_path.glob("*.txt")]
    assert len(errors) == 4, job.output
    for delay, missing, text in errors:
        assert missing == str(victim) and text.startswith(f"rank {victim} on {host} is gone")
        assert float(delay) < 2.5, "the error does not wait for the rank's child"
    assert job.status != 0 and job.output.count("Traceback") == 1, job.output


def test_ranks_that_are_ended_with_the_job_say_why(program):
    job = program(
        """
        import time
        import rondel

        rondel.init()
        rondel.barrier()
        1 / 0 if rondel.rank() == 3 else time.sleep(3600)
        """,
        ranks=4,
        mpi="store",
    )
    said = re.findall(rf"rank 3 on {HOST} has ended the job, so rank (\d) exits", job.output)
    assert job.status == 1 and sorted(said) == ["0", "1", "2"], job.output


def test_a_loss_that_no_call_has_met_still_fails_the_exit(program):
    job = program(
        """
        import os, time
        import rondel

        rondel.init()
        rondel.barrier()
        os._exit(0) if rondel.rank() else time.sleep(0.5)
        """,
        mpi="store",
    )
    assert job.status == 1 and f"PeerError: rank 1 on {HOST} is gone" in job.output, job.output


def test_a_rank_may_vanish_after_shutdown_but_is_missed_in_a_new_world(program):
    job = program(
        """
        import os, time
        import rondel

        rondel.init()
        rondel.shutdown()
        if os.environ["RANK"] == "3":
            os._exit(0)
        time.sleep(0.5)
        print("went on")
        rondel.init()
        """,
        ranks=4,
        mpi="store",
    )
    assert job.status == 1 and job.output.count("went on") == 3, job.output
    assert f"PeerError: rank 3 on {HOST} is gone" in job.output


CUT = """
import os
import numpy as np
import rondel

rondel.init()
rondel.allreduce(np.ones(300_000))
if rondel.rank() == 2:
    os.system("PATH=$PATH:/usr/sbin:/sbin; ip link set eth0 down; ({mend}) &")  # of its namespace
assert rondel.allreduce(np.ones(300_000), op=rondel.Sum).min() == 3
"""


def test_a_cut_link_ends_both_sides_within_the_timeout(program):
    options = {"mpi": "store", "hosts": ["h1", "h1", "h2"], "env": {"RONDEL_TIMEOUT": 5}}
    job = program(CUT.format(mend=":"), **options)
    assert job.status == 1 and "rank 2 on h2 does not answer" in job.output, job.output


@thorough
def test_a_link_that_comes_back_costs_only_time(program):
    source = CUT.format(mend="sleep 5; ip link set eth0 up")
    job = program(source, mpi="store", hosts=["h1", "h2", "h3"])
    assert (job.status, job.output) == (0, "")
