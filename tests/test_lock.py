"""One job at a time writes to a folder."""

import errno
import fcntl
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
from harness import launcher

from rondel import _lock
from rondel._lock import Held, Lock

JOB = """
import os, sys, time
from rondel.common.elastic import ObjectState, run_fn

@run_fn
def train(state):
    print("owner:", state.owner)
    state.commit()
    while sys.argv[1] == "first":
        open("training", "w").close()
        time.sleep(0.02)
        if os.path.exists("over"):
            os.kill(os.getpid(), 9)

state = ObjectState(owner=sys.argv[1])
run_fn(ObjectState.commit)(state)
train(state)
"""
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
STARTERS = {"none": [], "mpirun": MPIRUN, "rondel": ["rondel", "run", "-np", "2"]}


@pytest.fixture(params=["locks", "no_locks", "locks_of_one_host"])
def path(request, tmp_path, monkeypatch):
    """A lock's file, on each kind of file system."""

    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(_lock, "_BEAT", 0.02)
    if request.param == "no_locks":
        monkeypatch.setattr(fcntl, "flock", refuse)
    elif request.param == "locks_of_one_host":
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)
        monkeypatch.setattr(_lock, "_kernel", lambda: os.urandom(8).hex())
    return tmp_path / "lock"


def test_the_second_is_told_who_holds_it_and_the_same_job_is_let_in(path):
    (first := Lock(path, "a")).acquire()
    with pytest.raises(Held, match=rf"process {os.getpid()} on {socket.gethostname()}, since 2"):
        Lock(path).acquire()
    (fellow := Lock(path, "a")).acquire()
    for lock in first, fellow:
        lock.confirm()
    for lock in first, fellow:
        lock.release()
    assert not path.exists()


def test_a_dead_holder_needs_no_hand_and_learns_of_it_if_it_was_only_frozen(path, monkeypatch):
    monkeypatch.setattr(_lock, "_LEASE", 0.1)
    (first := Lock(path)).acquire()
    first._released.set()
    first._close()
    time.sleep(0.05)
    (second := Lock(path)).acquire()
    with pytest.raises(Held):
        first.confirm()
    first.release()
    assert path.exists()
    second.release()


def test_a_forked_worker_does_not_keep_a_killed_jobs_lock(tmp_path):
    source = """
import os, pathlib, sys
from rondel._lock import Lock
Lock(pathlib.Path("lock")).acquire()
if os.fork():
    os.kill(os.getpid(), 9)
print(flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source], cwd=tmp_path, **pipes) as job:
        assert job.wait(60) == -signal.SIGKILL and job.stdout.readline()
        (lock := Lock(tmp_path / "lock")).acquire()
        assert f'"process": {os.getpid()}' in (tmp_path / "lock").read_text()
        lock.release()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("mpirun", "none"),
        pytest.param("none", "mpirun", marks=pytest.mark.thorough),
        pytest.param("rondel", "mpirun", marks=pytest.mark.thorough),
        pytest.param("none", "rondel", marks=pytest.mark.thorough),
    ],
)
def test_a_state_directory_serves_one_job_under_any_launcher(tmp_path, first, second):
    def command(starter, name):
        limit = ["--reset-limit", "0"] if starter == "rondel" else []
        return ["timeout", "60", *STARTERS[starter], *limit, sys.executable, "job.py", name]

    def run(starter, name):
        return launcher.launch(command(starter, name), mpi=None, env=variables, cwd=tmp_path)

    (tmp_path / "job.py").write_text(JOB)
    variables = {"RONDEL_STATE_DIR": str(tmp_path / "state")}
    environment = launcher._environment(None) | variables
    with subprocess.Popen(
        command(first, "first"), cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL
    ) as holder:
        try:
            while not (tmp_path / "training").exists():
                assert holder.poll() is None
                time.sleep(0.02)
            refused = run(second, "second")
        finally:
            (tmp_path / "over").touch()
    assert refused.status != 0 and "owner:" not in refused.output
    assert "another job is using the state directory" in refused.output
    assert f"on {socket.gethostname()}, since" in refused.output
    resumed = run("none", "third")
    assert resumed.status == 0 and "owner: first" in resumed.output, resumed.output
