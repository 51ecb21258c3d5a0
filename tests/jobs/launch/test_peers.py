"""A process that has peers joins them or raises. It never trains as a world of one."""

import os
import re
import subprocess

import pytest
from harness import shell
from harness.launcher import PROGRAMS
from hypothesis import given, settings
from hypothesis import strategies as st

from rondel._bootstrap import launchers

INIT = "import rondel\nrondel.init()\nprint('size', rondel.size())"
TORCHRUN = [PROGRAMS / "torchrun", "--standalone", "--nproc-per-node", "2", "program.py"]


def error_of(job):
    assert job.status != 0 and "size 1" not in job.output, job.output
    found = re.search(r"RondelError: .*", job.output)
    assert found and "train alone" in found[0], job.output
    return found[0]


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"WORLD_SIZE": 2, "RANK": 0, "MASTER_ADDR": "localhost"}, "WORLD_SIZE=2"),
        ({"RANK": 3}, "RANK=3"),
        ({"SLURM_STEP_NUM_TASKS": 1, "WORLD_SIZE": " 4\r"}, "WORLD_SIZE=4"),
        ({"OMPI_COMM_WORLD_SIZE": 1, "LOCAL_RANK": 1}, "LOCAL_RANK=1"),
        ({"PALS_RANKID": 2}, "PALS_RANKID=2"),
        ({"PALS_RANKID": 0, "PALS_LOCAL_SIZE": 4}, "PALS_LOCAL_SIZE=4"),
        ({"SLURM_PROCID": 1}, "SLURM_PROCID=1"),
        ({"HOROVOD_SIZE": 2, "HOROVOD_RANK": 0}, "HOROVOD_SIZE=2"),
    ],
)
def test_a_variable_that_speaks_of_peers_is_named(program, variables, named):
    assert named in error_of(program(INIT, mpi=None, env=variables))


@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": 1, "RANK": 0, "LOCAL_RANK": -1},
        {"SLURM_NTASKS": 8, "SLURM_PROCID": 0},
        {"SLURM_STEP_NUM_TASKS": 8, "SLURM_PROCID": 0, "SLURM_PTY_PORT": 1, "PMIX_RANK": 0},
    ],
    ids=["torchrun with one worker", "a batch script", "the shell of srun --pty"],
)
def test_a_process_that_is_really_alone_starts(program, variables):
    job = program(INIT, mpi=None, env=variables)
    assert (job.status, job.output) == (0, "size 1\n")


def test_the_first_task_of_a_step_with_a_terminal_still_has_peers():
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "1"}
    assert launchers.launched_size(step | {"SLURM_TASK_PID": str(os.getpid())}) == ("srun", 2)


def test_a_step_that_an_interactive_shell_starts_still_has_peers():
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "1"}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as task:
        assert launchers.launched_size(step | {"SLURM_TASK_PID": str(task.pid)}) == ("srun", 2)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sampled_from(["WORLD_SIZE", "PMI_SIZE", "RANK", "PMIX_RANK"]), st.text() | st.integers())
def test_any_text_in_a_variable_is_a_number_or_no_sign(variable, value):
    signs = launchers.signs_of_peers({variable: str(value)})
    assert all(sign.value == int(value) for sign in signs)
    if isinstance(value, int) and abs(value) < 10**9:
        assert bool(signs) == (value > ("SIZE" in variable))


def test_torchs_variables_do_not_disturb_ranks_that_mpi_connects(program):
    job = program(INIT, env={"WORLD_SIZE": 2, "RANK": 0})
    assert (job.status, job.output) == (0, "size 2\n" * 2)


def test_torchrun_inside_mpirun_has_its_own_ranks(launch, tmp_path):
    (tmp_path / "program.py").write_text(INIT)
    job = launch(TORCHRUN, ranks=1, cwd=tmp_path)
    assert (job.status, job.output.count("size 2")) == (0, 2), job.output


def test_each_node_of_torchrun_cannot_start_a_job_of_its_own(tmp_path):
    node = {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "RANK": 0}
    job = shell.run("rondel run -np 2 touch started", tmp_path, env=node)
    assert job.status != 0 and "itself one rank of a job" in job.output, job.output
    assert not (tmp_path / "started").exists()


def test_a_group_of_torchs_is_seen_whenever_it_begins(program):
    job = program(
        """
        import os
        import torch, torch.distributed as dist
        import rondel.torch as hvd

        def wrapped():
            return hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))

        def refuses(call):
            try:
                call()
            except hvd.RondelError as error:
                return "torch.distributed is running with 2 ranks" in str(error)

        weight = torch.zeros(1, requires_grad=True)
        rank = int(os.fork() == 0)
        hvd.init()
        wrapped_early = wrapped()
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        weight.sum().backward()
        refusals = [refuses(wrapped_early.step), refuses(wrapped)]
        hvd.shutdown()
        hvd.init()
        print(refusals, weight.item(), hvd.allgather_object(rank), flush=True)
        hvd.shutdown()
        os._exit(0) if rank else os.wait()
        """,
        mpi=None,
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert job.output.count("[True, True] 0.0 [0, 1]") == 2, job.output
