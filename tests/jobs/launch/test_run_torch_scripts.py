"""A script that was written for torchrun starts unchanged under `rondel run`."""

import pytest
from harness import shell
from harness.shell import OWN

thorough = pytest.mark.thorough
SCRIPT = """
    import os, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
    print(total.item(), *(os.environ[n] for n in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")))
    dist.destroy_process_group()
"""
SHOW = "sh -c 'echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK $MASTER_ADDR'"


@pytest.mark.parametrize(
    ("mpi", "hosts"),
    [
        (OWN, "h2:1,h1:1"),
        *(pytest.param(mpi, "h2:1,h1:1", marks=thorough) for mpi in shell.MPIS),
        *(pytest.param(mpi, "h1:1,h2:1", marks=thorough) for mpi in shell.WAYS),
    ],
)
def test_on_several_hosts(mpi, hosts, tmp_path):
    script = f"rondel run -np 2 -H {hosts} python p.py"
    job = shell.run(script, tmp_path, mpi, hosts=2, files={"p.py": SCRIPT})
    assert shell.said(job) == {0: ["3 0 1 0"], 1: ["3 0 1 1"]}, job.output
    assert job.status == 0 and "separate copies" not in job.output, job.output


@thorough
@shell.each_way
def test_two_jobs_at_once_on_one_host(mpi, tmp_path):
    script = "rondel run -np 2 python p.py & rondel run -np 2 python p.py; wait $!"
    job = shell.run(script, tmp_path, mpi, files={"p.py": SCRIPT}, timeout=120)
    assert shell.said(job) == {0: ["3 0 2 0"] * 2, 1: ["3 1 2 0"] * 2}, job.output
    assert job.status == 0 and "separate copies" not in job.output, job.output


@pytest.mark.parametrize("mpi", ["mpich", OWN, pytest.param("openmpi", marks=thorough)])
def test_the_variables_replace_a_loopback_that_other_hosts_cannot_reach(mpi, tmp_path):
    script = f"MASTER_ADDR=localhost rondel run -np 3 -H h1:2,h2:1 {SHOW}"
    job = shell.run(script, tmp_path, mpi, hosts=2)
    places = "0 3 0 2 0", "1 3 1 2 0", "2 3 0 1 1"
    assert shell.said(job) == {i: [f"{place} 10.77.0.1"] for i, place in enumerate(places)}


@pytest.mark.parametrize("mpi", [OWN, *(pytest.param(mpi, marks=thorough) for mpi in shell.MPIS)])
def test_the_users_address_counts_and_an_inner_job_gets_its_own_port(mpi, tmp_path):
    show = "sh -c 'echo $WORLD_SIZE $MASTER_ADDR $MASTER_PORT'"
    script = f"""
        MASTER_ADDR=mine MASTER_PORT=1234 rondel run -np 1 {show}
        rondel run -np 1 ./outer
    """
    outer = f"#!/bin/sh\n{show}\nrondel run -np 2 {show} | cut -d: -f2"
    job = shell.run(script, tmp_path, mpi, files={"outer": outer})
    chosen, first, second, third = (line.split() for line in shell.said(job)[0])
    assert chosen == ["1", "mine", "1234"] and first[:2] == ["1", "127.0.0.1"], job.output
    assert second == third and second[:2] == ["2", "127.0.0.1"] and second[2] != first[2]
