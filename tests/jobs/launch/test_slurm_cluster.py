"""Jobs under a real Slurm and a real ssh. All cases share one cluster: see tests/slurm-cluster."""

import json
import re

import pytest
from harness import cluster, launcher, shell
from harness.shell import OWN

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("slurm"), pytest.mark.timeout(450)]

TRAIN = """
import json, os, socket
import numpy, rondel

rondel.init()
total = rondel.allreduce(numpy.ones(1), op=rondel.Sum)[0]
gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "")
facts = json.dumps([rondel.rank(), int(total), socket.gethostname(), gpus])
os.write(1, f"facts {facts}\\n".encode())
"""
RUN = "rondel run python train.py"
each_way = pytest.mark.parametrize("mpi", cluster.WAYS)


@pytest.fixture(scope="module")
def on_cluster(tmp_path_factory):
    with cluster.started(tmp_path_factory.mktemp("cluster")) as run:
        yield run


@pytest.fixture
def run(on_cluster, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    return lambda script, mpi="openmpi", **options: on_cluster(script, tmp_path, mpi, **options)


def batch(request, command):
    """A script that submits a job, and ends with its output and its status."""
    return f"""
        sbatch -Q -t 2 -o out {request} --wrap '{command}; echo $? >status'
        until [[ -s status ]]; do sleep 0.1; done
        cat out; exit $(<status)"""


def facts(job):
    return sorted(json.loads(text) for text in re.findall(r"facts (\[.*\])", job.output))


def places(job):
    """Each rank's host and GPUs, in a job whose ranks have all met."""
    assert job.status == 0, job.output
    found = facts(job)
    assert [f[:2] for f in found] == [[i, len(found)] for i in range(len(found))], job.output
    return " ".join(f"{host}:{gpus}".rstrip(":") for _, _, host, gpus in found)


TWO_FULL_NODES = "h1:0,1 h1:0,1 h2:0,1 h2:0,1"


@each_way
def test_a_batch_job_with_a_gpu_for_each_task(mpi, run):
    job = run(batch("-N2 --ntasks-per-node=2 --gpus-per-task=1", RUN), mpi)
    assert places(job) == TWO_FULL_NODES


@pytest.mark.parametrize(
    ("mpi", "gpus"),
    [
        ("openmpi", "-n4 --gpus=4"),
        ("openmpi", "--gpus=4 --ntasks-per-gpu=1"),
        ("mpich", "--gpus=4 --ntasks-per-gpu=1"),
        ("openmpi", "-n4 --gpus-per-node=2"),
        ("mpich", "-n4 --gres=gpu:2"),
        ("mpich", "-n4 --gpus=4 --cpus-per-gpu=1 --gres=nic:1"),
        (OWN, "--gpus=4 --ntasks-per-gpu=1"),
        (OWN, "-n4 --gpus-per-node=2"),
        (OWN, "-n4 --gpus=4 --cpus-per-gpu=1 --gres=nic:1"),
    ],
)
def test_the_other_ways_to_ask_for_gpus(mpi, gpus, run):
    assert places(run(batch(f"-N2 {gpus}", RUN), mpi)) == TWO_FULL_NODES


@each_way
def test_unequal_nodes_keep_their_gpus(mpi, run):
    job = run(batch("-N3 -n5 --gpus-per-task=1", RUN), mpi)
    assert places(job) == f"{TWO_FULL_NODES} h3:0"


@pytest.mark.parametrize(
    ("mpi", "nodes", "expected"),
    [
        ("mpich", "-N3", "h1:0,1 h2:0,1"),
        ("openmpi", "-w h2,h3", "h2:0,1 h3:0,1"),
        ("openmpi", "-N3", "h1:0,1 h2:0,1"),
        (OWN, "-w h2,h3", "h2:0,1 h3:0,1"),
        (OWN, "-N3", "h1:0,1 h2:0,1"),
    ],
)
def test_salloc_on_a_node_or_a_login_host_with_fewer_ranks_than_tasks(mpi, nodes, expected, run):
    request = f"{nodes} --ntasks-per-node=2 --gpus-per-task=1"
    assert places(run(f"salloc -t 2 {request} rondel run -np 2 python train.py", mpi)) == expected


def test_a_job_that_exports_no_variables(run):
    request = "-N2 -n2 --gpus-per-task=1 --export=NONE"
    assert places(run(batch(request, f"{launcher.PROGRAMS}/{RUN}"))) == "h1:0 h2:0"


@pytest.mark.parametrize("mpi", ["openmpi", "mpich", OWN])
def test_an_elastic_job_gets_the_gpus_too(mpi, run):
    command = "srun -n1 rondel run --min-np 2 python train.py"
    assert places(run(batch("-N2 -n4 --gpus-per-task=1", command), mpi)) == TWO_FULL_NODES


ELASTIC = """
import os, numpy, rondel
from rondel.common.elastic import ObjectState, run_fn

@run_fn
def train(state):
    if rondel.rank() == 0:
        print("from step", state.step)
    while state.step < 9:
        state.total += rondel.allreduce(numpy.ones(1), op=rondel.Sum)[0]
        state.step += 1
        state.commit()
        if state.step in (3, 6) and rondel.rank() == 1 and not os.path.exists(f"{state.step}.done"):
            open(f"{state.step}.done", "w")
            os.abort() if state.step == 3 else exit(5)
    if rondel.rank() == 0:
        print("total", state.total)

rondel.init()
train(ObjectState(step=0, total=0))
"""


@pytest.mark.parametrize("mpi", ["openmpi", OWN])
def test_an_elastic_job_survives_a_crash_and_resumes_after_a_bug(mpi, run, tmp_path):
    (tmp_path / "train.py").write_text(ELASTIC)
    script = batch("-N2 -n2", "rondel run --state-dir state python train.py")
    failed = run(script, mpi)
    assert failed.status == 5 and failed.output.count("from step") == 2, failed.output
    resumed = run(f"rm status\n{script}", mpi)
    assert resumed.status == 0 and "total 18.0" in resumed.output, resumed.output
    assert re.search("from step [4-6]", resumed.output), resumed.output


@pytest.mark.parametrize("start", ["env SLURM_MPI_TYPE=pmix", "srun -n1 --mpi=pmix"])
def test_mpich_where_slurm_uses_pmix(start, run):
    assert places(run(batch("-N2 -n2", f"{start} {RUN}"), "mpich")) == "h1 h2"


@each_way
@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ("-N1 -n2 --gpus-per-task=1", "h1:0,1 h1:0,1"),
        ("-N2 -n4 --gpus-per-task=1", TWO_FULL_NODES),
    ],
    ids=["one-node", "two-nodes"],
)
def test_a_step_of_one_task_starts_the_whole_allocation(mpi, request_, expected, run):
    assert places(run(batch(request_, f"srun -n1 {RUN}"), mpi)) == expected


def test_a_step_places_a_given_number_of_ranks_evenly(run):
    job = run(batch("-N2 -n4", "srun -n1 rondel run -np 4 python train.py"))
    assert places(job) == "h1 h1 h2 h2"


def test_a_smaller_job_stays_inside_its_step(run):
    job = run(batch("-N1 -n2 --gpus=2", "srun -n1 --gpus=1 rondel run -np 1 python train.py"))
    assert places(job) == "h1:0"


@each_way
def test_ssh_with_an_environment_that_is_not_activated(mpi, run):
    script = f"PATH=/usr/bin:/bin {launcher.PROGRAMS}/rondel run -np 2 -H h1,h2 python train.py"
    assert places(run(script, mpi)) == "h1 h2"


@pytest.mark.parametrize("mpi", ["openmpi", OWN])
def test_a_job_that_does_not_start_is_told_to_check_srun(mpi, run):
    job = run(batch("-N2 -n2", f"SLURM_GRES=gpu:9 {RUN}"), mpi)
    assert job.status and "Check that `srun" in job.output, job.output
    assert "ssh HOST" not in job.output


def test_srun_with_pmix_starts_open_mpi_without_a_banner(run):
    job = run("srun -t 2 -N2 --mpi=pmix python train.py")
    assert places(job) == "h1 h2" and len(job.output.splitlines()) == 2, job.output


def test_srun_with_pmi2_starts_mpich(run):
    assert places(run("srun -t 2 -N2 --mpi=pmi2 python train.py", "mpich")) == "h1 h2"


def test_rondel_run_under_several_tasks_is_refused(run):
    job = run("srun -t 2 -n2 rondel run -np 2 python train.py")
    assert job.status and "itself one rank" in job.output and not facts(job), job.output


@pytest.mark.parametrize("mpi", ["openmpi", OWN])
def test_srun_with_no_mpi_plugin_needs_no_launcher(mpi, run):
    job = run("srun -t 2 -N2 -n3 --mpi=none python train.py", mpi)
    assert places(job) == "h1 h1 h2" and len(job.output.splitlines()) == 3, job.output


def test_torchrun_under_one_task_of_an_mpi_plugin(run):
    job = run("srun -t 2 -n1 --mpi=pmi2 torchrun --nproc-per-node 2 train.py", "mpich")
    assert places(job) == "h1 h1"


def test_torchrun_under_one_task_on_each_node(run):
    start = "torchrun --nnodes 2 --nproc-per-node 2 --node-rank $SLURM_NODEID --master-addr h1"
    job = run(f"srun -t 2 -N2 --ntasks-per-node=1 sh -c '{start} train.py'", OWN)
    assert places(job) == "h1 h1 h2 h2"


by_srun_and_ssh = pytest.mark.parametrize(
    "start",
    ["salloc -Q -t 2 -w h2,h3 -n2 rondel run", "rondel run -np 2 -H h2,root@h3"],
    ids=["srun", "ssh"],
)


@by_srun_and_ssh
def test_rondels_own_launcher_carries_input_and_long_lines_whole(start, run, tmp_path):
    (tmp_path / "data").write_text(data := "".join(map(str, range(60_000))))
    job = run(f"{start} sh -c 'if [ $RANK = 0 ]; then cat; else cat data; fi; echo' <data", OWN)
    assert job.status == 0, job.output
    assert {rank: "".join(lines) for rank, lines in shell.said(job).items()} == {0: data, 1: data}


@by_srun_and_ssh
@pytest.mark.parametrize("victim", ["carrier", "front", "daemon"])
def test_no_rank_outlives_what_connects_it_to_the_launcher(start, victim, run):
    script = f"""
        {start} sh -c 'echo $$ >new.$RANK; mv new.$RANK pid.$RANK; exec sleep 80' & job=$!
        until [[ -e pid.0 && -e pid.1 ]]; do sleep 0.1; done
        parent() {{ cut -d' ' -f4 /proc/$1/stat; }}
        child() {{ ps -o pid= --ppid $1 | awk 'NR == 1 {{ print $1 }}'; }}
        front=$job; until grep -q own.front /proc/$front/cmdline; do front=$(child $front); done
        carrier=$(child $front) daemon=$(parent $(parent $(<pid.1)))
        kill -9 ${victim}
        wait $job || echo "status $?"
        while [[ -e /proc/$(<pid.0)/cwd || -e /proc/$(<pid.1)/cwd ]]; do sleep 0.1; done
    """
    job = run(script, OWN, timeout=40)
    words = "the launcher was ended" if victim == "front" else "are lost: s"
    assert job.status == 0 and words in job.output and "\nstatus " in job.output, job.output


def test_a_node_gives_all_its_cpus_without_mpi(run):
    job = run(batch("-N2 -n2 -c2", "srun -n1 rondel run env -u OMP_NUM_THREADS nproc"), OWN)
    assert shell.said(job) == {0: ["2"], 1: ["2"]}, job.output


@pytest.mark.parametrize(("command", "expected"), [("python train.py", "h1"), (RUN, "h1 h1")])
def test_an_interactive_shell(command, expected, run):
    srun = f"srun -t 2 -N1 -n2 --pty sh -c 'test $SLURM_PROCID != 0 || {command}'"
    terminal = "import pty, sys; sys.exit(bool(pty.spawn(sys.argv[1:])))"
    assert places(run(f"python -c '{terminal}' {srun}")) == expected
