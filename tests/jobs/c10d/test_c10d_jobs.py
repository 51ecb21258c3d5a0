"""A script for torch.distributed needs one changed word, and its failures are Rondel's."""

import re
import shlex
from pathlib import Path

import pytest
from harness import shell

thorough = pytest.mark.thorough
EXAMPLES = Path(__file__).resolve().parents[3] / "examples"
START = """
        import datetime, os, sys, time
        import torch
        import torch.distributed as dist

        assert not any(name.partition(".")[0] == "rondel" for name in sys.modules)
"""


def test_a_deadlock_between_ddp_and_another_group_names_the_users_lines(program):
    job = program(
        f"""{START}
        dist.init_process_group("rondel")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
        other = dist.new_group()
        if dist.get_rank() == 0:
            model(torch.ones(3)).backward()
        dist.barrier(other)
        """,
        mpi="torchrun",
    )
    words = r"wait for each other.*\n.*rank 0 +allreduce.*program.py:12\n.*rank 1 +barrier.*py:13"
    assert job.status != 0 and re.search(words, job.output), job.output


@thorough
@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("rank and dist.barrier()", r"rank 0 exited without making barrier .*program.py:10"),
        (
            "rank and dist.barrier(); dist.destroy_process_group(); time.sleep(30)",
            r"rank 0 destroyed torch's default group without making barrier",
        ),
        (
            "dist.new_group() if rank else time.sleep(30)",
            r"(?s)making torch's group 1 of ranks 0-2.* timeout of 3 s.*rank 0 on \S+ is late",
        ),
        (
            "dist.all_reduce(torch.ones(1)) if rank else time.sleep(30)",
            r"(?s)StallError.*timeout of 3 s.*rank 0 on \S+ is late.*stack of rank 0.*line 10",
        ),
        (
            "dist.barrier() if rank else dist.recv(torch.ones(1))",
            r"(?s)wait for each other.*rank 0 +the message .* or any other rank's.*program.py:10",
        ),
    ],
    ids=["exit", "destroy", "new_group", "timeout", "any source"],
)
def test_a_rank_that_does_not_come_is_named(program, body, words):
    seconds = 3 if "timeout" in words else 60
    body = body.replace("new_group()", "new_group(timeout=datetime.timedelta(seconds=3))")
    job = program(
        f"""{START}
        dist.init_process_group("rondel"); rank = dist.get_rank(); dist.barrier()
        dist.group.WORLD.set_timeout(datetime.timedelta(seconds={seconds}))
        {body}
        """,
        ranks=3,
        mpi="hand",
    )
    assert job.status == 1 and re.search(words, job.output), job.output


@thorough
def test_the_default_groups_timeout_is_obeyed(program):
    job = program(
        f"""{START}
        store = dist.FileStore("store", 2)
        rank, limit = int(os.environ["RANK"]), datetime.timedelta(seconds=2)
        store.set(str(rank), ""), store.wait(["0", "1"])
        dist.init_process_group("rondel", None, limit, 2, rank, store)
        dist.all_reduce(torch.ones(1)) if rank else time.sleep(30)
        """,
        mpi="hand",
    )
    assert job.status == 1 and "within its timeout of 2 s" in job.output, job.output


@thorough
def test_a_rank_that_never_starts_is_a_timeout_too(program):
    job = program(
        f"""{START}
        dist.init_process_group("rondel", "file://" + os.getcwd() + "/store",
                                datetime.timedelta(seconds=1), 2, 0)
        """,
        mpi=None,
    )
    assert job.status == 1 and "StallError: rank 0 has waited 1 s" in job.output, job.output


@thorough
def test_the_default_group_may_be_made_again_with_other_ranks(program):
    job = program(
        f"""{START}
        rank = int(os.environ["RANK"])
        for turn, size in enumerate([3, 3, 2, 1]):
            if rank < size:
                store = f"file://{{os.getcwd()}}/store-{{turn}}"
                dist.init_process_group("rondel", store, rank=rank, world_size=size)
                dist.all_reduce(total := torch.ones(1))
                assert total.item() == size
                dist.destroy_process_group()
        """,
        ranks=3,
        mpi="hand",
    )
    assert (job.status, job.output) == (0, "")


@thorough
@pytest.mark.parametrize("backend", ["cpu:gloo", "gloo"])
def test_other_back_ends_work_as_before_and_may_have_rondels_groups(program, backend):
    job = program(
        f"""{START}
        dist.init_process_group("{backend}")
        dist.all_reduce(total := torch.ones(1))
        dist.barrier(), dist.all_gather_object([0, 0], 0)
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))(total).backward()
        assert "rondel" not in sys.modules
        dist.all_reduce(total, group=dist.new_group(backend="rondel"))
        assert total.item() == 4
        dist.destroy_process_group()
        """,
        mpi="hand",
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert job.status == 0, job.output


@thorough
def test_three_kinds_of_parallelism_give_one_processs_losses(tmp_path):
    script = shlex.quote(str(EXAMPLES / "parallel_gpt.py"))
    losses = []
    for command in (
        f"rondel run --start-timeout 200 -np 8 python {script}",
        f"python {script} --alone",
    ):
        job = shell.run(f"{command} --steps 5", tmp_path, timeout=280)
        assert job.status == 0, job.output
        losses.append([float(loss) for loss in re.findall(r"step \d+: loss ([\d.]+)", job.output)])
    assert len(losses[0]) == 5 and losses[0] == pytest.approx(losses[1], abs=2e-4)
    assert losses[0][-1] < losses[0][0]
