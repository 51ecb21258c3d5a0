"""How jobs end: by an exception, an early exit, a signal, or with forked children about.

Each test has a job of its own. A rank that sleeps for an hour outlasts the job's time limit, so
these pass only if something ends it.
"""

import re
import time
from pathlib import Path

import pytest
import torch
from harness.peers import wait_until

import rondel.torch as hvd

PATHS = {
    "shm": {"env": {"RONDEL_TRANSPORT": "shm"}},
    "mpi": {"env": {"RONDEL_TRANSPORT": "mpi"}},
    "mpich": {"mpi": "mpich"},
    "hosts": {"hosts": ["h1", "h1", "h2"]},
    # Here no launcher ends the other ranks, so Rondel has to.
    "shm without mpi": {"mpi": "store"},
    "tcp": {"mpi": "store", "env": {"RONDEL_TRANSPORT": "tcp"}},
    "hosts without mpi": {"mpi": "store", "hosts": ["h1", "h1", "h2"]},
}
on_every_path = pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
TRANSPORTS = ["shm", "mpi", "tcp"]
on_each_transport = pytest.mark.parametrize("path", [PATHS[t] for t in TRANSPORTS], ids=TRANSPORTS)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@on_every_path
def test_an_exception_on_one_rank_ends_the_job(program, path):
    job = program(
        """
        import time
        import rondel

        rondel.init()
        rondel.barrier()
        if rondel.rank() == 1:
            raise KeyError("the first " + "error")
        if rondel.rank() == 0:
            rondel.barrier()
        time.sleep(3600)
        """,
        ranks=3,
        **path,
    )
    assert job.status != 0
    assert job.output.count("the first error") == 1, job.output
    assert re.search(r"\brank 1\b", job.output), job.output
    assert re.search(r"\w+Error", job.output)[0] == "KeyError", job.output


@on_every_path
def test_a_rank_that_exits_early_is_named_to_those_who_wait(program, path, tmp_path):
    job = program(
        """
        from pathlib import Path
        import numpy as np
        import rondel

        rondel.init()
        rank = rondel.rank()
        rondel.barrier()
        if rank != 2:
            try:
                rondel.allreduce(np.ones(3), name="sixth batch")
            except rondel.PeerError as error:
                Path(f"{rank}.txt").write_text(str(error))
        """,
        ranks=3,
        **path,
    )
    assert job.status == 0, job.output
    for rank in 0, 1:
        message = (tmp_path / f"{rank}.txt").read_text()
        assert re.search(r"\brank 2\b", message)
        assert "sixth batch" in message
        assert "program.py:11" in message


@pytest.mark.parametrize("leave", ["sys.exit(0)", "sys.exit(3)", "rondel.shutdown()"])
def test_an_early_exit_fails_the_job(program, leave):
    job = program(
        f"""
        import sys
        import numpy as np
        import rondel

        rondel.init()
        if rondel.rank() == 0:
            {leave}
        else:
            rondel.synchronize(rondel.allreduce_async(np.ones(100_000)))
        """
    )
    assert job.status != 0
    assert re.search(r"PeerError: .*\brank 0\b", job.output), job.output


def test_a_peers_exit_status_is_a_field_of_the_error(program):
    job = program(
        """
        import sys
        import rondel

        rondel.init()
        if rondel.rank() == 1:
            sys.exit(7)
        try:
            rondel.barrier()
        except rondel.PeerError as error:
            print("fields:", error.missing_rank, error.exit_status, flush=True)
            error.args = ("a message that says it exited with status 9",)
            raise
        """
    )
    assert "fields: 1 7" in job.output
    assert job.status == 7, job.output


@on_each_transport
def test_a_rank_may_be_slow_and_may_work_on_after_the_others(program, path):
    job = program(
        """
        import time
        import numpy as np
        import rondel

        rondel.init()
        if rondel.rank() == 0:
            time.sleep(3)  # Longer than ranks are given before they count as stuck.
        assert rondel.allreduce(np.ones(1), op=rondel.Sum) == 2
        if rondel.rank() == 0:
            time.sleep(0.5)
            print("saved")
        """,
        **path,
    )
    assert (job.status, job.output) == (0, "saved\n")


@on_each_transport
def test_calls_that_nobody_waits_for_do_not_spoil_the_exit(program, path):
    job = program(
        """
        import numpy as np
        import rondel

        rondel.init()
        rondel.allreduce_async(np.ones(3_000_000), name="everywhere")
        if rondel.rank() == 0:
            rondel.allreduce_async(np.ones(3), name="only here")
        """,
        **path,
    )
    assert job.status == 0, job.output


@on_each_transport
def test_a_killed_rank_ends_the_job_and_nothing_is_left(program, path, tmp_path):
    job = program(
        """
        import os, signal
        from pathlib import Path
        import numpy as np
        import rondel

        rondel.init()
        Path(f"{os.getpid()}.pid").touch()
        for step in range(3):
            if (rondel.rank(), step) == (1, 2):
                os.kill(os.getpid(), signal.SIGKILL)
            rondel.allreduce(np.ones(100_000))
        """,
        ranks=3,
        **path,
    )
    assert job.status != 0
    pids = [file.stem for file in tmp_path.glob("*.pid")]
    assert len(pids) == 3, job.output
    assert wait_until(lambda: not any(map(is_running, pids)))
    assert not list(Path("/dev/shm").glob("*rondel*"))


INTERRUPT_RANK_0 = """
import os, signal, threading, time
from pathlib import Path
import numpy as np
import rondel

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell would ignore it.
rondel.init()

def interrupt_soon():
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
"""


@on_each_transport
def test_ctrl_c_abandons_a_wait_but_not_its_operation(program, path):
    job = program(
        INTERRUPT_RANK_0
        + """
calls = rondel.allreduce, lambda array: rondel.synchronize(rondel.allreduce_async(array))
for index, call in enumerate(calls):
    interrupted = Path(f"{index}.interrupted")
    if rondel.rank() == 0:
        try:
            interrupt_soon()
            call(np.full(100_000, 1.0))
        except KeyboardInterrupt:
            interrupted.touch()
        litter = np.zeros(100_000)
    else:
        while not interrupted.exists():
            time.sleep(0.01)
        assert (call(np.full(100_000, 5.0)) == 3).all()
    assert rondel.allgather(np.array([rondel.rank()])).tolist() == [0, 1]
print("went on")
""",
        **path,
    )
    assert (job.status, job.output.count("went on")) == (0, 2), job.output


def test_an_uncaught_ctrl_c_ends_the_job(program):
    job = program(
        INTERRUPT_RANK_0
        + """
if rondel.rank() == 0:
    interrupt_soon()
    rondel.barrier()
time.sleep(3600)
"""
    )
    assert job.status != 0
    assert "KeyboardInterrupt" in job.output


@on_each_transport
def test_a_forked_child_neither_uses_nor_ends_its_parents_world(program, path):
    job = program(
        """
        import os, sys
        import numpy as np
        import rondel

        def use():
            try:
                rondel.allreduce(np.ones(1))
            except rondel.RondelError as error:
                sys.exit(0 if "fork" in str(error) else 5)
            sys.exit(6)

        def crash():
            raise KeyError("in the child")

        rondel.init()
        rank = rondel.rank()
        for child, status in (use, 0), (rondel.shutdown, 0), (rondel.rank, 0), (crash, 1):
            handle = rondel.allreduce_async(np.full(100_000, rank), op=rondel.Max)
            if (pid := os.fork()) == 0:
                child()
                sys.exit()  # Unlike os._exit, this runs the exit handlers.
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == status, child
            assert (rondel.synchronize(handle) == 1).all()
        print("went on")
        """,
        **path,
    )
    assert (job.status, job.output.count("went on")) == (0, 2), job.output


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
@pytest.mark.parametrize("first", ["from mpi4py import MPI", "import rondel"])
def test_a_forked_child_exits_whichever_was_imported_first(program, mpi, first):
    job = program(
        f"""
        {first}
        import os, sys
        import rondel
        from mpi4py import MPI

        def fork_children():
            for leave, status in (sys.exit, 0), (lambda: sys.exit(3), 3), (lambda: 1 / 0, 1):
                if (pid := os.fork()) == 0:
                    print("buffered", status, file=open(f"{{os.getpid()}}.txt", "w"))
                    leave()
                assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == status
                assert open(f"{{pid}}.txt").read() == f"buffered {{status}}\\n"

        fork_children()
        rondel.init()
        fork_children()
        print("went on", rondel.allgather_object(MPI.COMM_WORLD.allreduce(1)))
        """,
        mpi=mpi,
        timeout=30,
    )
    assert (job.status, job.output.count("[2, 2]")) == (0, 2), job.output


def test_data_loader_workers(program):
    job = program(
        """
        import torch
        import rondel.torch as hvd

        hvd.init()
        loader = torch.utils.data.DataLoader(
            range(6),
            num_workers=2,
            multiprocessing_context="fork",
            collate_fn=lambda batch: torch.tensor(batch) + 10 * hvd.rank(),
        )
        for epoch in range(2):
            assert [hvd.allreduce(batch).item() for batch in loader] == [5, 6, 7, 8, 9, 10]
        print("went on")
        """
    )
    assert (job.status, job.output.count("went on")) == (0, 2), job.output


@pytest.mark.thorough
@pytest.mark.parametrize(
    "fault",
    ["raise KeyError", "sys.exit()", "os.kill(os.getpid(), 9)", "rondel.allgather_object(0)"],
    ids=["exception", "exit", "kill", "deadlock"],
)
def test_a_fault_ends_the_job_within_five_seconds(program, fault, tmp_path):
    job = program(
        f"""
        import os, pathlib, sys
        import rondel

        rondel.init()
        rondel.barrier()
        if rondel.rank() == 1:
            pathlib.Path("fault").touch()
            {fault}
        rondel.barrier()
        """
    )
    assert job.status != 0
    assert time.time() - (tmp_path / "fault").stat().st_mtime < 5


def test_a_save_that_is_killed_half_way_leaves_the_earlier_checkpoint(program, tmp_path):
    source = """
        import os, torch
        import rondel.torch as hvd

        model = torch.nn.Linear(50, 50)
        optimizer = hvd.distribute(model, torch.optim.Adam(model.parameters()), shard=True)
        for step in (1, 2):
            model(torch.ones(50)).sum().backward()
            optimizer.step()
            hvd.save_checkpoint("saved", model, optimizer, (model.weight, optimizer.state_dict()))
            if hvd.rank() == 1:
                os.fsync = lambda file: (os.ftruncate(file, 99), os.kill(os.getpid(), 9))
    """
    assert program(source).status != 0
    assert len(list(tmp_path.glob("saved/save-*"))) == 2
    model = torch.nn.Linear(50, 50)
    optimizer = torch.optim.Adam(model.parameters())
    weight, saved = hvd.load_checkpoint(tmp_path / "saved", model, optimizer)
    assert torch.equal(model.weight, weight)
    assert saved["state"][0]["step"] == 1
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"], rtol=0, atol=0)
    hvd.save_checkpoint(tmp_path / "saved", model, optimizer)
    assert len(list(tmp_path.glob("saved/save-*"))) == 1
