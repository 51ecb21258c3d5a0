"""One script gives the same bits under every launcher, and needs MPI under none but MPI's own."""

import re
import sys
import textwrap

import numpy as np
import pytest
from harness import launcher, shell

from rondel._bootstrap import srun

thorough = pytest.mark.thorough
HOSTS = ["h1", "h1", "h2"]

TRAIN = """
import hashlib, sys
import torch
import rondel.torch as hvd

def train(rank=None):
    if rank is not None:
        store = f"file://{sys.argv[1]}"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=3)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.Tanh(), torch.nn.Linear(300, 1))
    optimizer = hvd.distribute(model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9))
    for step in range(4):
        optimizer.zero_grad()
        model(torch.randn(12, 300)[hvd.rank() :: hvd.size()]).square().mean().backward()
        optimizer.step()
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    weights.tofile(f"weights-{hvd.rank()}-of-{hvd.size()}")
    print(f"mpi4py: {'mpi4py' in sys.modules}; {hvd.describe()}\\n", end="")

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=3) if sys.argv[1:] else train()
"""


def trained(folder, *arguments, ranks=3, **options):
    (folder / "train.py").write_text(TRAIN)
    job = launcher.launch([folder / "train.py", *arguments], ranks=ranks, cwd=folder, **options)
    assert job.status == 0, job.output
    files = sorted(folder.glob("weights-*"))
    assert len(files) == ranks and len({file.read_bytes() for file in files}) == 1
    return np.fromfile(files[0], np.float32), job.output


@pytest.fixture(scope="module")
def under_mpirun(tmp_path_factory):
    known = {}

    def weights(hosts):
        if bool(hosts) not in known:
            known[bool(hosts)] = trained(tmp_path_factory.mktemp("mpirun"), hosts=hosts)[0]
        return known[bool(hosts)]

    return weights


@pytest.mark.xdist_group("same bits")
@pytest.mark.parametrize(
    ("way", "hosts", "variables", "path"),
    [
        ("torchrun", HOSTS, {}, "shared memory and TCP on eth0"),
        ("spawn", None, {"GLOO_SOCKET_IFNAME": "lo"}, "shared memory"),
        *(
            pytest.param(*case, marks=thorough)
            for case in [
                ("torchrun", None, {}, "shared memory"),
                ("hand", None, {"RONDEL_TRANSPORT": "tcp"}, "TCP on lo"),
                ("hand", HOSTS, {"RONDEL_TCP_FLOWS": 3}, "shared memory and TCP on eth0"),
                ("store", None, {}, "shared memory"),
                ("store", HOSTS, {"RONDEL_TRANSPORT": "tcp"}, "TCP on eth0"),
                ("mpich", HOSTS, {"RONDEL_TRANSPORT": "tcp"}, "TCP on eth0"),
            ]
        ),
    ],
)
def test_the_bits_are_those_under_mpirun(under_mpirun, tmp_path, way, hosts, variables, path):
    expected = under_mpirun(hosts)
    if way == "spawn":
        weights, output = trained(tmp_path, tmp_path / "store", mpi=None, env=variables)
    else:
        weights, output = trained(tmp_path, mpi=way, hosts=hosts, env=variables)
    assert weights.tobytes() == expected.tobytes()
    assert len(re.findall(rf"mpi4py: {way == 'mpich'}; .* hosts?, {path},", output)) == 3, output


@thorough
@pytest.mark.xdist_group("same bits")
def test_those_bits_are_one_processs_up_to_rounding(under_mpirun, tmp_path):
    alone, _ = trained(tmp_path, ranks=1, mpi=None)
    for hosts in (None, HOSTS):
        np.testing.assert_allclose(under_mpirun(hosts), alone, rtol=0, atol=1e-6)


@pytest.mark.parametrize("method", [pytest.param("spawn", marks=thorough), "fork"])
def test_mp_spawn_shows_the_error_of_the_rank_at_fault(program, method):
    job = program(
        f"""
        import os, time, torch
        import rondel.torch as hvd

        def work(rank, fails):
            store = f"file://{{os.getcwd()}}/store-{{fails}}"
            torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
            hvd.init()
            hvd.barrier()
            if rank == 1 and fails:
                raise KeyError("the first " + "error")
            assert hvd.allreduce(torch.ones(100_000), op=hvd.Sum).min() == 2
            time.sleep(0.3 * (rank == 0))

        if __name__ == "__main__":
            for fails in (False, True):
                torch.multiprocessing.start_processes(work, (fails,), 2, start_method="{method}")
                print("one has ended well")
        """,
        mpi=None,
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert job.output.count("one has ended well") == 1, job.output
    assert job.status == 1 and job.output.rstrip().endswith("KeyError: 'the first error'"), (
        job.output
    )


@pytest.mark.parametrize("way", [pytest.param("torchrun", marks=thorough), "hand"])
def test_torchs_group_may_begin_after_init(program, way):
    job = program(
        """
        import torch
        import rondel.torch as hvd

        hvd.init()
        torch.distributed.init_process_group("gloo")
        torch.distributed.all_reduce(total := torch.ones(1))
        hvd.shutdown()
        hvd.init()
        assert hvd.allreduce(total, op=hvd.Sum) == 4
        torch.distributed.destroy_process_group()
        """,
        mpi=way,
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert job.status == 0, job.output


@pytest.mark.parametrize(
    ("change", "words", "ranks"),
    [
        ({"RANK": "1"}, "more than one process claims to be rank 1", 3),
        pytest.param(
            {"WORLD_SIZE": "4"}, "WORLD_SIZE is 3 on rank 0, but 4 on rank 2", 3, marks=thorough
        ),
    ],
)
def test_variables_that_do_not_fit_together_are_named_on_every_rank(program, change, words, ranks):
    source = (
        f"import os, rondel\nif os.environ['RANK'] == '2': os.environ |= {change}\nrondel.init()"
    )
    job = program(source, ranks=ranks, mpi="hand")
    assert job.status == 1 and job.output.count(f"RondelError: {words}") == ranks, job.output


@thorough
def test_a_secret_keeps_another_jobs_rank_out_of_torchs_store(program):
    job = program(
        """
        import os, subprocess, sys
        import rondel

        if os.environ["RANK"] == "1" and not sys.argv[1:]:
            other = os.environ | {"RONDEL_SECRET": "the secret of another job"}
            assert subprocess.run([sys.executable, __file__, "other"], env=other).returncode == 1
        rondel.init()
        print("met", rondel.allgather_object(sys.argv[1:]))
        """,
        mpi="hand",
        env={"RONDEL_SECRET": "the secret of this job"},
    )
    assert job.status == 0 and job.output.count("met [[], []]") == 2, job.output
    assert "rank 0 has another RONDEL_SECRET than rank 1" in job.output


@pytest.mark.parametrize("has_group", [False, pytest.param(True, marks=thorough)])
def test_a_ranks_child_cannot_take_its_place(program, has_group):
    job = program(
        f"""
        import subprocess, sys
        import rondel

        if {has_group}:
            import torch
            torch.distributed.init_process_group("gloo")
        rondel.init()
        assert subprocess.run([sys.executable, "-c", "import rondel; rondel.init()"]).returncode
        """,
        mpi="hand" if has_group else "store",
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert job.status == 0 and job.output.count("was started by a rank") == 2, job.output


@thorough
def test_each_new_group_may_have_new_processes_that_train_in_a_thread(program):
    job = program(
        """
        import multiprocessing, os, threading, time, torch
        import rondel.torch as hvd

        def join(rank, trial):
            store = f"file://{os.getcwd()}/store-{trial}"
            torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
            hvd.init()

        def guest(trial):
            join(1, trial)
            threading.Thread(target=lambda: (time.sleep(0.5), hvd.allgather_object(trial))).start()

        if __name__ == "__main__":
            for trial in range(2):
                child = multiprocessing.get_context("spawn").Process(target=guest, args=(trial,))
                child.start()
                join(0, trial)
                print(hvd.allgather_object("host"))
                hvd.shutdown()
                torch.distributed.destroy_process_group()
                child.join()
        """,
        mpi=None,
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert (job.status, job.output) == (0, "['host', 0]\n['host', 1]\n")


@thorough
def test_ctrl_c_ends_the_wait_for_ranks_that_never_start(program):
    job = program(
        """
        import os, signal, threading, torch
        import rondel

        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                rondel.init()
            except KeyboardInterrupt:
                print("interrupted")
        """,
        mpi="hand",
    )
    assert (job.status, job.output) == (0, "interrupted\n")


@thorough
def test_a_rank_with_no_descriptors_left_says_so(program):
    job = program(
        """
        import contextlib, os, resource
        import numpy as np
        import rondel

        rondel.init()
        rondel.allreduce(np.ones(1))  # That opens only the first of the flows.
        if rondel.rank() == 0:
            resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
            with contextlib.suppress(OSError):
                while True:
                    os.dup(0)
        rondel.allreduce(np.ones(500_000))
        """,
        mpi="store",
        env={"RONDEL_TRANSPORT": "tcp", "RONDEL_TCP_FLOWS": 4},
    )
    assert job.status == 1 and "Raise `ulimit -n`" in job.output, job.output


def test_mpi_is_not_replaced_in_silence(program):
    job = program("import rondel\nrondel.init()", mpi="store", env={"RONDEL_TRANSPORT": "mpi"})
    assert job.status == 1 and "RONDEL_TRANSPORT is mpi, but the ranks have met" in job.output


def test_worlds_of_some_ranks_end_at_different_times(program):
    job = program(
        """
        import os, time
        import numpy as np
        import rondel

        launched = int(os.environ["RANK"])
        ranks = [3, 1] if launched % 2 else [0, 2]
        rondel.init(ranks)
        time.sleep(launched % 2)
        assert rondel.allgather(np.array([launched])).tolist() == ranks
        """,
        ranks=4,
        mpi="store",
        env={"RONDEL_TRANSPORT": "tcp"},
    )
    assert (job.status, job.output) == (0, "")


def test_a_job_on_one_host_listens_on_loopback_alone_and_outlasts_strangers(program):
    job = program(
        """
        import contextlib, os, pickle, socket
        import numpy as np
        import psutil
        import rondel

        class Trap:
            def __reduce__(self):
                return os.mkdir, ("unpickled",)

        rondel.init()
        (own,) = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        assert own.ip == "127.0.0.1"
        silent = [socket.create_connection(own) for _ in range(300)]
        rondel.barrier()
        for step, words in enumerate([pickle.dumps(Trap()) * 9, os.urandom(1 << 20), b""]):
            with socket.create_connection(own) as stranger, contextlib.suppress(ConnectionError):
                stranger.sendall(words)
            members = rondel.add_process_set([step, (step + 1) % 3])  # It needs new connections.
            if members.included():
                total = rondel.allreduce(np.ones(100_000), op=rondel.Sum, process_set=members)
                assert total.min() == 2
        assert not os.path.exists("unpickled")
        """,
        ranks=3,
        mpi="store",
        env={"RONDEL_TRANSPORT": "tcp"},
    )
    assert (job.status, job.output) == (0, "")


SUM = """
import os, socket
import numpy as np
import psutil
import rondel

rondel.init()
assert rondel.allreduce(np.full(500_000, rondel.rank()), op=rondel.Sum).min() == 3
(own,) = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
print(f"{socket.gethostname()} listens on {own.ip}\\n", end="")
"""
# Each script runs on every host, with the host's number in $n.
DECOYS = """
ip link add docker0 type veth peer name inside; ip addr add 172.17.0.1/16 dev docker0
ip link add aaa type veth peer name nowhere; ip addr add 10.5.0.$n/24 dev aaa
for name in docker0 inside aaa nowhere; do ip link set $name up; done
ip addr add 10.6.0.$n/24 dev lo; ip addr add 127.0.1.1/8 dev lo label lo:1
"""
SECOND = "ip addr add 10.88.0.$n/24 dev eth0 label eth0:1; ip addr add fd77::$n/64 dev eth0 nodad"
ONLY_IPV6 = "ip addr del 10.77.0.$n/24 dev eth0; ip addr add fd77::$n/64 dev eth0 nodad"


def on_hosts(folder, setup, master="10.77.0.1", store=True, **variables):
    own = f"_RONDEL_STORE='29400 {master}' RONDEL_SECRET=0123456789abcdef" if store else ""
    script = f"""
        export MASTER_ADDR={master} MASTER_PORT=29500 WORLD_SIZE=3
        for n in 1 2 3; do ssh h$n "PATH=$PATH:/usr/sbin:/sbin n=$n sh -e $PWD/setup"; done
        for n in 1 2 3; do
          RANK=$((n - 1)) {own} {launcher.TESTNET} on h$n {sys.executable} sum.py &
        done
        wait
    """
    files = {"sum.py": SUM, "setup": textwrap.dedent(setup)}
    return shell.run(script, folder, hosts=3, files=files, env=variables).output


@pytest.mark.parametrize(
    ("setup", "options", "address"),
    [
        (DECOYS, {}, "10.77.0."),
        (SECOND, {"RONDEL_NETWORK_INTERFACE": "10.88.0.0/16"}, "10.88.0."),
        (ONLY_IPV6, {"master": "fd77::1"}, "fd77::"),
        pytest.param(ONLY_IPV6, {"master": "fd77::1", "store": False}, "fd77::", marks=thorough),
        pytest.param(SECOND, {"RONDEL_NETWORK_INTERFACE": "fd77::/64"}, "fd77::", marks=thorough),
        pytest.param(SECOND, {"RONDEL_NETWORK_INTERFACE": "eth0:1"}, "10.88.0.", marks=thorough),
    ],
    ids=["decoys", "chosen", "IPv6", "IPv6 and torch", "IPv6 chosen", "an alias"],
)
def test_the_ranks_find_a_network_that_joins_all_hosts(tmp_path, setup, options, address):
    output = on_hosts(tmp_path, setup, **options)
    lines = sorted(line for line in output.splitlines() if "[c10d]" not in line)
    assert lines == [f"h{n} listens on {address}{n}" for n in (1, 2, 3)]


@pytest.mark.parametrize(
    ("chosen", "words"),
    [
        ("docker0", r"no network joins all 3 hosts.*\n  docker0 .* h1 cannot reach h2 at 172.17"),
        ("nil0", r"no network interface of h1 matches RONDEL_NETWORK_INTERFACE=nil0.*eth0"),
    ],
)
def test_a_chosen_interface_is_never_replaced(tmp_path, chosen, words):
    output = on_hosts(tmp_path, DECOYS, RONDEL_NETWORK_INTERFACE=chosen)
    assert len(re.findall(words, output)) == 3, output


def test_two_steps_of_srun_share_hosts_and_a_port(tmp_path):
    """The tasks get only what Slurm sets. These two steps have the same first port."""
    seen = {}
    jobs = next(
        (seen[port], job)
        for job in range(1, 10**4)
        if seen.setdefault(port := srun.ports(f" {job} 0 ")[0], job) != job
    )
    script = f"""
        export HOME=$PWD SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NODELIST='h[1-3]'
        for n in 1 2 3; do for job in {jobs[0]} {jobs[1]}; do
          export SLURM_JOB_ID=$job SLURM_PROCID=$((n - 1))
          {launcher.TESTNET} on h$n {sys.executable} p.py &
        done; sleep 0.5; done
        wait
    """
    source = """
        import os, rondel
        rondel.init()
        print(f"{rondel.allgather_object(int(os.environ['SLURM_JOB_ID']))}\\n", end="")
    """
    job = shell.run(script, tmp_path, hosts=3, files={"p.py": source})
    assert sorted(job.output.splitlines()) == sorted([str([number] * 3) for number in jobs] * 3)


@pytest.mark.parametrize("ranks", [8, pytest.param(64, marks=thorough)])
def test_sockets_grow_with_the_schedules(program, ranks):
    job = program(
        f"""
        import math, time
        import numpy as np
        import rondel
        import rondel._runtime.watchdog

        # A slow machine makes ranks wait, and the watchdog would then call every rank.
        rondel._runtime.world.Watchdog = lambda *_: None
        rondel.init()

        def open_sockets():
            # A rank that went on would dial those that have yet to count. The bootstrap holds it
            # back, over the tree's own sockets. Rank 0, which has the most, counts last.
            time.sleep(0.3 * (rondel.rank() == 0))
            count = rondel._core.socket_statistics()["open"]
            rondel._runtime.world.current().bootstrap.allgather(None)
            return count

        rounds = int(math.log2({ranks}))
        assert open_sockets() <= 1 + rounds
        for length in (1, 500_000):
            total = rondel.allreduce(np.ones(length), op=rondel.Sum, algorithm="ring")
            assert total.min() == {ranks}
        # These are the listener, the tree, the signatures' exchange, and the ring's flows.
        assert open_sockets() <= 1 + rounds + rounds + 2 * 4
        """,
        ranks=ranks,
        mpi="store",
        env={"RONDEL_TRANSPORT": "tcp", "RONDEL_TCP_FLOWS": 4},
        timeout=240,
    )
    assert (job.status, job.output) == (0, "")
