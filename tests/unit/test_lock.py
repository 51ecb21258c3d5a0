"""One job at a time writes to a folder."""

import errno
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time

import pytest
import torch
from harness import launcher

import rondel.torch as hvd
from rondel._storage import lock as _lock
from rondel._storage import tenancy
from rondel._storage.lock import Held, Lock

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

    monkeypatch.setattr(_lock, "BEAT", 0.02)
    if request.param == "no_locks":
        monkeypatch.setattr(fcntl, "flock", refuse)
    elif request.param == "locks_of_one_host":
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)
        monkeypatch.setattr(_lock, "kernel", lambda: os.urandom(8).hex())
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
    monkeypatch.setattr(_lock, "LEASE", 0.1)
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
from rondel._storage.lock import Lock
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
        pytest.param("unaware", "unaware", marks=pytest.mark.thorough),
    ],
)
def test_a_state_directory_serves_one_job_under_any_launcher(tmp_path, first, second):
    def command(starter, name):
        limit = ["--reset-limit", "0"] if starter == "rondel" else []
        if starter == "unaware":  # The supervisors lock nothing, as if each were on another host.
            inner = ["env", *(f"{key}={value}" for key, value in variables.items())]
            start = ["env", "-u", *variables, *STARTERS["rondel"], "--min-np", "1"]
            return ["timeout", "60", *start, "--reset-limit", "0", *inner, "python", "job.py", name]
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


SAVER = """
    import os, pathlib, sys, time
    import torch
    import rondel.torch as hvd

    hvd.init()
    model = torch.nn.Linear(2, 2)
    pair = model, torch.optim.SGD(model.parameters(), lr=1)
    hvd.save_checkpoint("c", *pair, "first")
    print(os.getpid(), flush=True)
    for order in sys.stdin:
        hvd.shutdown() if order == "shutdown\\n" else hvd.save_checkpoint("c", *pair, "first")
        print("done", flush=True)
"""


@pytest.mark.parametrize("ending", [pytest.param("shutdown", marks=pytest.mark.thorough), "kill"])
def test_a_checkpoints_folder_belongs_to_its_job_between_saves(tmp_path, ending):
    model = torch.nn.Linear(2, 2)
    pair, folder = (model, torch.optim.SGD(model.parameters(), lr=1)), tmp_path / "c"
    command = ["timeout", "100", sys.executable, "-c", textwrap.dedent(SAVER)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as first:

        def obey(order):
            print(order, file=first.stdin, flush=True)
            assert first.stdout.readline() == "done\n"

        pid = int(first.stdout.readline())
        os.kill(pid, signal.SIGSTOP)
        try:
            with pytest.raises(hvd.RondelError, match=f"process {pid} on {socket.gethostname()}"):
                hvd.save_checkpoint(folder, *pair, "second")
        finally:
            os.kill(pid, signal.SIGCONT)
        assert hvd.load_checkpoint(folder, *pair) == "first"
        obey("save")
        if ending == "kill":
            os.kill(pid, signal.SIGKILL)
            first.wait()
        else:
            obey("shutdown")
        hvd.save_checkpoint(folder, *pair, "second")
    assert hvd.load_checkpoint(folder, *pair) == "second"


def test_a_job_on_another_host_keeps_a_folder_only_while_it_touches_its_record(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(_lock, "LEASE", 0.3)
    holder = _lock.Holder("theirs", "h9", 2**22 + 1, "today", "another kernel")
    (tmp_path / "save-1").mkdir()
    (record := tmp_path / "save-1" / tenancy.NAME).write_text(json.dumps(holder._asdict()))
    assert list(tenancy.refuse_if_taken(tmp_path, "ours")) == [record]
    monkeypatch.setattr(_lock, "LEASE", 30)
    threading.Timer(0.5, os.utime, (record, (1, 1))).start()
    with pytest.raises(_lock.Held, match="on h9, since today"):
        tenancy.refuse_if_taken(tmp_path, "ours")


def test_a_lock_is_open_to_whoever_may_write_to_its_folder(tmp_path):
    tmp_path.chmod(0o770)
    (lock := Lock(tmp_path / "lock")).acquire()
    assert (tmp_path / "lock").stat().st_mode & 0o777 == 0o660
    lock.release()


@pytest.mark.thorough
def test_waiting_for_a_dead_jobs_lease_is_no_stall(program, tmp_path):
    record = json.dumps(_lock.Holder("theirs", "h9", 1, "today", "another kernel")._asdict())
    for path in "c/save-1/job", "state/commits/ranks.lock":
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(record)
    source = """
        import torch
        from mpi4py import MPI
        import rondel.torch as hvd
        from rondel._storage import lock as _lock

        _lock.LEASE = 6
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())
        MPI.COMM_WORLD.Barrier()
        hvd.init()
        hvd.save_checkpoint("c", model, optimizer)
        hvd.elastic.run(lambda state: state.commit())(hvd.elastic.ObjectState(step=0))
    """
    job = program(source, env={"RONDEL_TIMEOUT": 3, "RONDEL_STATE_DIR": tmp_path / "state"})
    assert (job.status, job.output) == (0, "")
