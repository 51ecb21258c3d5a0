"""What the launcher makes of Slurm's variables and of an outer launcher's. No job runs here."""

import os
import socket

import pytest

import rondel
from rondel._bootstrap.mpi import has_munge
from rondel.launch import environment, hosts, mpirun, plan, slurm
from rondel.launch.config import LaunchConfig

LAUNCHERS = {
    "openmpi": mpirun.Mpirun("/mpirun", mpirun.OPEN_MPI, (5, 0)),
    "mpich": mpirun.Mpirun("/mpirun", mpirun.MPICH, (5, 0)),
}
SCONTROL = """JobId=8 ArrayJobId=7 ArrayTaskId=0 JobName=other
   NumNodes=1 NumCPUs=1 NumTasks=1 CPUs/Task=1
     Nodes=h9 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:0)

JobId=7 JobName=train
   NumNodes=3 NumCPUs=10 NumTasks=5 CPUs/Task=2 ReqB:S:C:T=0:0:*:*
   Socks/Node=* NtasksPerN:B:S:C=0:0:*:* CoreSpec=*
   JOB_GRES=nic:3,gpu:5
     Nodes=h1 CPU_IDs=0-1 Mem=0 GRES=nic(CNT:1),gpu:2080:1(IDX:3)
     Nodes=h[2-3] CPU_IDs=0-1,4-5 Mem=0 GRES=gpu:a100:1(IDX:0),gpu:v100:1(IDX:2),nic(CNT:1)
   TresPerNode=gres:nic:1
"""
JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "h[1-3]", "SLURM_TASKS_PER_NODE": "1,2(x2)"}
JOB |= {"SLURMD_NODENAME": "h1"}
STEP = {"SLURM_STEP_NUM_TASKS": "1", "SLURM_TASKS_PER_NODE": "1", "SLURM_CPU_BIND": "mask_cpu:1"}


@pytest.fixture
def planned(monkeypatch, tmp_path):
    """`planned(variables)` is the plan of a job that is launched from h1."""
    (tmp_path / "answer").write_text(SCONTROL)
    (tmp_path / "scontrol").write_text(f"#!/bin/sh\nexec /bin/cat {tmp_path}/answer")
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setattr(socket, "gethostname", lambda: "h1")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})

    def make(variables, mpi="openmpi", ranks=None, **config):
        with monkeypatch.context() as patch:
            patch.setattr(slurm, "_jobs", {})
            patch.setattr(mpirun, "find", lambda _: LAUNCHERS[mpi])
            patch.setattr(os, "environ", {"PATH": str(tmp_path)} | variables)
            return plan.make(LaunchConfig(["x"], ranks, **config))

    return make


def test_the_controllers_record_is_read():
    cpus, gpus = {"h1": 2, "h2": 4, "h3": 4}, {"h1": 1, "h2": 2, "h3": 2}
    assert slurm.parse_job(SCONTROL, "7") == (5, 2, 0, cpus, gpus, ["nic:1"])


@pytest.mark.parametrize("name", ["GPUS", "GPUS_PER_TASK", "GPUS_PER_SOCKET", "NTASKS_PER_GPU"])
@pytest.mark.parametrize(
    ("mpi", "asked"), [("openmpi", {"SLURM_GPUS_PER_NODE": "2"}), ("mpich", {"SLURM_GPUS": "5"})]
)
def test_the_daemons_ask_for_all_of_their_nodes_gpus(name, mpi, asked, planned):
    found = planned(JOB | {f"SLURM_{name}": "1"}, mpi).variables
    assert {k: v for k, v in found.items() if k.startswith("SLURM") and "GPU" in k} == asked
    assert (found[f"_RONDEL_KEPT_SLURM_{name}"], found["SLURM_GRES"]) == ("1", "nic:1")


def test_a_step_reads_the_jobs_tasks_and_leaves_its_binding_behind(planned):
    found = planned(JOB | STEP | {"SLURM_GPUS_ON_NODE": "1"})
    assert found.placement == hosts.parse_list("h1:1,h2:2,h3:2")
    assert found.variables["SLURM_TASKS_PER_NODE"] == "1,2,2"
    assert "SLURM_CPU_BIND" not in found.variables
    assert [node.name for node in found.step.nodes] == ["h2", "h3"]
    assert planned(JOB | STEP).step.nodes == found.placement  # this step lacks h1's GPU


def test_rondels_own_launcher_forks_here_and_takes_one_step_for_the_other_nodes(planned):
    found = planned(JOB | {"SLURM_GPUS": "5", "SLURM_LABELIO": "1"}, controller="gloo")
    assert {"hosts=h1:1,h2:2,h3:2", "local=h1", "srun=h2,h3"} < set(found.arguments)
    assert found.variables["SLURM_GPUS_PER_NODE"] == "2" and "SLURM_LABELIO" not in found.variables
    assert "srun" in found.advice and "ssh" not in found.advice
    assert "srun=h1,h2,h3" in planned(JOB | STEP, controller="gloo").arguments


def test_without_scontrol_nothing_is_guessed(planned):
    job = JOB | {"PATH": "/none", "SLURM_JOB_CPUS_PER_NODE": "2(x3)"}
    with pytest.raises(ValueError, match=r"scontrol.*-np 4"):
        planned(job | STEP)
    with pytest.raises(rondel.RondelError, match=r"SLURM_GPUS.*scontrol.*--gpus-per-node"):
        planned(job | {"SLURM_GPUS": "5"})
    assert planned(job | STEP, ranks=6).size == 6
    assert planned(job | {"SLURM_GPUS_PER_NODE": "2"}).variables["SLURM_GPUS_PER_NODE"] == "2"


def test_named_hosts_need_no_readable_allocation(planned):
    found = planned(JOB | {"SLURM_JOB_NODELIST": "h[x]"}, ranks=1, hosts=hosts.parse_list("h2"))
    assert found.placement == [("h2", 1)]


def test_mpich_gets_no_pmix_and_loses_no_variable(planned):
    found = planned(JOB | {"SLURM_MPI_TYPE": "pmix", environment.LAST: "1"}, "mpich").variables
    assert (found["SLURM_MPI_TYPE"], list(found)[-1]) == ("none", environment.LAST)


def test_the_advice_names_how_hosts_are_reached(planned):
    assert "srun" in (advice := planned(JOB).advice) and "ssh" not in advice
    assert "ssh HOST" in planned({}, ranks=2, hosts=hosts.parse_list("a,b")).advice
    assert "ssh HOST" in planned(JOB, "mpich", ssh_port=22).advice


def variables(text):
    return dict(word.split("=") for word in text.split())


@pytest.mark.parametrize(
    "text",
    [
        "WORLD_SIZE=2 RANK=0 TORCHELASTIC_RUN_ID=x PMI_SIZE=1",
        "WORLD_SIZE=2 LOCAL_RANK=0",
        "PALS_RANKID=1",
        "PALS_LOCAL_SIZE=2 PALS_RANKID=0",
        "PMI_ID=1",
        "PMIX_RANK=3",
        "MPI_LOCALNRANKS=2 PMI_ID=0",
        "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 SLURM_PTY_PORT=9",
    ],
)
def test_a_process_with_peers_is_refused(text):
    with pytest.raises(rondel.RondelError, match=rf"\({text.split()[0]}\).*without mpirun"):
        environment.outside_any_job(variables(text))


@pytest.mark.parametrize(
    ("dropped", "kept"),
    [
        ("RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=x MASTER_PORT=1", "RANKS=4"),
        ("RANK=0 WORLD_SIZE=1", "MASTER_ADDR=a"),
        ("PALS_RANKID=0 PALS_APID=x PMI_RANK=0", "A=1"),
        ("PMIX_RANK=0 PMIX_NAMESPACE=x", "PMIX_MCA_gds=hash SLURM_STEP_NUM_TASKS=1"),
        ("PMI_SIZE=2 PMI_RANK=0", "SLURM_STEP_NUM_TASKS=2 SLURM_PTY_PORT=9 SLURM_PROCID=0"),
        ("", "WORLD_SIZE=8 MASTER_ADDR=a"),
        ("", "RANK=16 RONDEL_SECRET=mine"),
        ("RANK=0 WORLD_SIZE=1 _RONDEL_STORE=1 RONDEL_SECRET=outer", "A=1"),
    ],
)
def test_a_lone_rank_does_not_pass_its_launchers_variables_on(dropped, kept):
    assert environment.outside_any_job(variables(f"{dropped} {kept}")) == variables(kept)


def test_munge_is_found_in_a_library_or_beside_it(tmp_path):
    (library := tmp_path / "libpmix.so.2").write_bytes(b"\0munge_encode\0")
    assert has_munge(library)
    library.write_bytes(b"\0native\0")
    assert not has_munge(library)
    (tmp_path / "pmix").mkdir()
    (tmp_path / "pmix/pmix_mca_psec_munge.so").touch()
    assert has_munge(library)
