"""`rondel run` with real launchers: on this host, over ssh and in a Slurm allocation."""

import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
from harness import launcher, shell
from harness.shell import OWN

from rondel._bootstrap.topology import Place
from rondel.launch import cpu_binding

REPORT = """
    import json, os, socket, sys
    NAMES = "HOROVOD_", "OMP_", "NCCL_SOCKET", "SLURM_CPUS", "CUDA_VISIBLE", "ODD", "EMPTY"
    before = dict(os.environ)
    cpus = sorted(os.sched_getaffinity(0))
    import numpy, rondel

    rondel.init()
    for name in ("rank", "size", "local_rank", "local_size", "cross_rank", "cross_size"):
        assert before[f"HOROVOD_{name.upper()}"] == str(getattr(rondel, name)()), name
    total = rondel.allreduce(numpy.full(50_000, rondel.rank() + 1), op=rondel.Sum)
    facts = dict(host=socket.gethostname(), total=int(total[-1]), cpus=cpus, argv=sys.argv[1:])
    shown = {k: v for k, v in before.items() if k.startswith(NAMES)}
    print(json.dumps(facts | dict(env=shown, folder=os.getcwd())))
"""


def reports(script, tmp_path, files=None, **options):
    job = shell.run(script, tmp_path, files={"report.py": REPORT} | (files or {}), **options)
    assert job.status == 0, job.output
    return [json.loads(lines[0]) for _, lines in sorted(shell.said(job).items())]


@shell.each_way
def test_more_ranks_than_cores_get_their_arguments_and_settings(mpi, tmp_path):
    cpu = min(os.sched_getaffinity(0))
    found = reports(
        f"""taskset -c {cpu} rondel run -np 3 --fusion-threshold-mb 1 python report.py \\
            : '' 'a  b' '"q"' '$(date)' --mca x y -np 7 é""",
        tmp_path,
        mpi=mpi,
    )
    assert [report["total"] for report in found] == [6] * 3
    for report in found:
        assert report["argv"][:5] == [":", "", "a  b", '"q"', "$(date)"]
        assert report["argv"][5:] == ["--mca", "x", "y", "-np", "7", "é"]
        assert (report["folder"], report["cpus"]) == (str(tmp_path), [cpu])
        assert report["env"]["HOROVOD_FUSION_THRESHOLD"] == "1048576"
        assert report["env"]["OMP_NUM_THREADS"] == "1"


@pytest.mark.parametrize("mpi", ["openmpi", shell.THOROUGH_OWN])
def test_ranks_share_the_cores_unless_the_user_wants_more_threads(mpi, tmp_path):
    machine = cpu_binding.cores_of(os.sched_getaffinity(0))
    if len(machine) < 2 or Place.here().quota < 2:
        pytest.skip("needs two whole cores")
    first, second = machine[0][0], machine[1][0]
    show = "sh -c 'echo $OMP_NUM_THREADS $(taskset -cp $$ | cut -d: -f2)'"
    start = f"taskset -c {first},{second} rondel run -np 2 {show}"
    said = shell.said(shell.run(f"{start}; OMP_NUM_THREADS=2 {start}", tmp_path, mpi))
    both = f"2 {min(first, second)},{max(first, second)}"
    assert said == {0: [f"1 {first}", both], 1: [f"1 {second}", both]}


@shell.each_way
def test_output_is_tagged_whole_timed_and_filed(mpi, tmp_path):
    program = """
        import os, sys
        rank = os.environ["HOROVOD_RANK"]
        for i in range(1000):
            for piece in ("line ", str(i), " of ", rank, "\\n"):
                os.write(1, piece.encode())
        print(rank * 100_000)
        print("trouble", input() if rank == "0" else "", file=sys.stderr, end="")
    """
    flags = "--output-filename logs --prefix-output-with-timestamp"
    script = f"echo typed | rondel run -np 2 {flags} python p.py >out 2>err"
    job = shell.run(script, tmp_path, mpi, files={"p.py": program})
    assert job.status == 0, (tmp_path / "err").read_text()

    def texts(path, rank, stream):
        stamp = r"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}"
        return re.findall(rf"(?m)^{stamp}\[{rank}\]<{stream}>:(.*)$", (tmp_path / path).read_text())

    assert len((tmp_path / "out").read_text().splitlines()) == 2002
    for rank in (0, 1):
        lines = [*(f"line {i} of {rank}" for i in range(1000)), str(rank) * 100_000]
        for path in ("out", f"logs/rank.{rank}/stdout"):
            assert texts(path, rank, "stdout") == lines
        for path in ("err", f"logs/rank.{rank}/stderr"):
            assert texts(path, rank, "stderr") == [["trouble typed", "trouble "][rank]]


@pytest.mark.parametrize(
    ("mpi", "ending", "status", "words"),
    [
        ("openmpi", "exit 7", 7, "exited with status 7"),
        ("mpich", "exit 7", 7, "exited with status 7"),
        ("openmpi", "kill -9 $$", 137, "was ended by signal 9"),
        (OWN, "exit 7", 7, "exited with status 7"),
        (OWN, "kill -9 $$", 137, "was ended by signal 9"),
    ],
)
def test_a_failed_rank_ends_the_job_with_its_status(mpi, ending, status, words, tmp_path):
    rank = f"[ $HOROVOD_RANK = 1 ] || exec sleep 50; {ending}"
    job = shell.run(f"rondel run -np 2 sh -c '{rank}'", tmp_path, mpi, timeout=30)
    assert job.status == status
    assert re.match(rf"rondel run: rank 1 on \S+ {words}", job.output.splitlines()[-1]), job.output


@shell.each_way
def test_an_exception_after_init_is_shown_and_ends_the_job(mpi, tmp_path):
    program = "import rondel, time; rondel.init(); 1 / (rondel.rank() - 1); time.sleep(50)"
    job = shell.run(f"rondel run -np 2 python -c '{program}'", tmp_path, mpi, timeout=30)
    assert job.status == 1, job.output
    assert "ZeroDivisionError: division by zero" in shell.said(job, "stderr")[1]
    assert "rank 0 on" not in job.output


def test_a_command_that_cannot_run_is_named(tmp_path):
    job = shell.run("rondel run -np 1 train.py", tmp_path, "mpich")
    assert job.status == 127 and "cannot run 'train.py'" in job.output
    assert "Put `python` before it" in job.output


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("mpi", "number", "status", "heard"),
    [
        ("openmpi", signal.SIGINT, 130, "INT"),
        ("openmpi", signal.SIGUSR1, 0, "USR1"),
        ("openmpi", signal.SIGTERM, 143, "TERM"),
        ("mpich", signal.SIGINT, 130, "INT"),
        ("mpich", signal.SIGTERM, 143, "TERM"),
        ("mpich", signal.SIGUSR1, 0, "USR1"),
        ("openmpi", signal.SIGKILL, -9, None),
        (OWN, signal.SIGINT, 130, "INT"),
        pytest.param(OWN, signal.SIGTERM, 143, "TERM", marks=pytest.mark.thorough),
        pytest.param(OWN, signal.SIGUSR1, 0, "USR1", marks=pytest.mark.thorough),
    ],
)
def test_a_signal_reaches_every_rank_and_leaves_none(mpi, number, status, heard):
    rank = 'for s in INT TERM USR1; do trap "sleep 0.4; echo $s; exit 0" $s; done; echo $$; '
    rank += "for i in $(seq 500); do sleep 0.1; done"
    process = subprocess.Popen(
        [launcher.PROGRAMS / "rondel", "run", "-np", "2", "sh", "-c", rank],
        env=shell.environment(mpi),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        pids = [int(process.stdout.readline().partition(":")[2]) for _ in range(2)]
        os.killpg(process.pid, number)  # as a terminal does
        rest = process.stdout.read()
        assert process.wait(20) == status
    finally:
        launcher._stop(process)
    if heard:
        assert f"[0]<stdout>:{heard}" in rest and f"[1]<stdout>:{heard}" in rest
    deadline = time.monotonic() + 10
    while any(map(is_alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_alive, pids))


@pytest.mark.parametrize("mpi", ["mpich", shell.THOROUGH_OWN])
def test_a_closed_pipe_ends_the_job(mpi, tmp_path):
    rank = "while sleep 0.01; do echo y; done"
    script = f"rondel run -np 1 sh -c '{rank}' | head -1; echo ${{PIPESTATUS[0]}}"
    assert shell.run(script, tmp_path, mpi, timeout=30).output == "[0]<stdout>:y\n141\n"


@pytest.mark.parametrize("mpi", ["openmpi", OWN])
def test_the_dry_runs_command_works_when_pasted(mpi, tmp_path):
    script = "rondel run --dry-run -np 2 --log-level info printenv HOROVOD_LOG_LEVEL >c; sh c"
    job = shell.run(script, tmp_path, mpi)
    assert job.status == 0 and job.output.count("INFO") == len(job.output.splitlines()) == 2


BRIDGES = """
    for host in h1 h2 h3; do
      ip -n $host link add docker0 type bridge
      ip -n $host addr add 172.17.0.1/16 dev docker0
      ip -n $host link set docker0 up
      ip -n $host link add in0 type veth peer name in1
      ip -n $host link set in0 master docker0 up
      ip -n $host link set in1 up
    done
"""
SBIN = "PATH=$PATH:/usr/sbin:/sbin"


@shell.each_way
def test_hosts_fill_in_order_over_ssh_despite_dockers_bridges(mpi, tmp_path):
    value = 'two  words; "$(date)"\n=é'
    flags = "-np 4 --hostfile hosts --tcp -p 2222 -i key"
    found = reports(
        f"{SBIN}\n{BRIDGES}\nrondel run {flags} python report.py",
        tmp_path,
        mpi=mpi,
        hosts=3,
        env={"ODD": value, "EMPTY": "", "CUDA_VISIBLE_DEVICES": "3"},
        files={"hosts": "h2 slots=1\r\nlocalhost # here\r\nh1\r\nh3:4\r\n", "key": ""},
    )
    assert [report["host"] for report in found] == ["h2", "h1", "h1", "h3"]
    for report in found:
        assert (report["total"], report["folder"]) == (10, str(tmp_path))
        assert (report["env"]["ODD"], report["env"]["EMPTY"]) == (value, "")
        assert ("CUDA_VISIBLE_DEVICES" in report["env"]) == (report["host"] == "h1")
    logins = (tmp_path / "ssh.log").read_text().splitlines()
    assert len(logins) == 2 and all(f"-p2222 -i{tmp_path}/key" in line for line in logins)


@shell.each_way_if_thorough
def test_a_subnet_takes_the_traffic_whatever_its_interfaces_are_called(mpi, tmp_path):
    script = f"""{SBIN}
        ip -n h1 link add second1 type veth peer name second2 netns h2
        for i in 1 2; do
          ip -n h$i addr add 10.88.0.$i/24 dev second$i
          ip -n h$i link set second$i up
        done
        for i in 1 2; do  # UCX passes over a link that the kernel has not marked as running yet
          until ip -n h$i link show second$i | grep -q "state UP"; do sleep 0.05; done
        done
        rondel run -np 2 -H h1,h2 --network-interfaces 10.88.0.0/24 python report.py
        cat /sys/class/net/eth0/statistics/tx_bytes >unwanted
        cat /sys/class/net/second1/statistics/tx_bytes >wanted"""
    found = reports(script, tmp_path, mpi=mpi, hosts=2)
    assert [report["env"]["NCCL_SOCKET_IFNAME"] for report in found] == ["second1", "second2"]
    assert [report["total"] for report in found] == [3, 3]
    assert int((tmp_path / "unwanted").read_text()) < 10_000  # the allreduce sends 400,000
    assert int((tmp_path / "wanted").read_text()) > 300_000


@pytest.mark.parametrize(
    ("mpi", "host", "words"),
    [
        ("openmpi", "absent", "mpirun failed"),
        ("mpich", "silent", "1 s have passed"),
        (OWN, "absent", "ssh exited with status 255, and ranks have not started on absent."),
        (OWN, "silent", "1 s have passed"),
    ],
)
def test_a_host_that_cannot_be_reached_is_named(mpi, host, words, tmp_path):
    timeout = "--start-timeout 1" if host == "silent" else ""
    job = shell.run(f"rondel run -np 2 -H h1,{host} {timeout} true", tmp_path, mpi, hosts=2)
    last = job.output.splitlines()[-1]
    assert job.status != 0 and words in last and f"{host}. Check that `ssh" in last, job.output


@shell.each_way
def test_an_allocation_of_one_task_a_node_takes_any_number_of_ranks(mpi, tmp_path):
    found = reports(
        "rondel run -np 3 python report.py",
        tmp_path,
        mpi=mpi,
        hosts=2,
        env=shell.allocation("1(x2)"),
        files={"bin/srun": shell.SRUN},
    )
    assert [(r["host"], r["total"]) for r in found] == [("h1", 6), ("h1", 6), ("h2", 6)]
    assert [report["env"]["SLURM_CPUS_PER_TASK"] for report in found] == ["1"] * 3
    assert (tmp_path / "srun.log").read_text() == "CPUs for a task: all\n"
    assert not (tmp_path / "ssh.log").exists()


@pytest.mark.thorough
@shell.each_way
def test_root_in_a_container_with_a_small_dev_shm_and_no_ptrace_rights(mpi, tmp_path):
    program = """
        import os, numpy, rondel

        rondel.init()
        assert os.getuid() == 0
        total = rondel.allreduce_(numpy.ones(80 << 20, numpy.uint8), op=rondel.Sum)
        assert (total == 2).all()
    """
    small = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    if shell.run(f"unshare -rm {small}", tmp_path).status:
        pytest.skip("this machine cannot make mount namespaces")
    start = "setpriv --bounding-set -sys_ptrace rondel run -np 2 python p.py"
    script = f"RONDEL_TRANSPORT=shm unshare -rm sh -c '{small} && {start}'"
    job = shell.run(script, tmp_path, mpi, files={"p.py": program})
    assert job.status == 0, job.output


@pytest.mark.thorough
@shell.each_way
@pytest.mark.parametrize("name", ["INT", "TERM"])
def test_a_signal_amid_collectives_leaves_no_process_file_or_segment(name, mpi, tmp_path):
    program = """
        import os, pathlib, numpy, rondel

        rondel.init()
        maps = pathlib.Path("/proc/self/maps").read_text()
        pathlib.Path(f"{os.getpid()}.maps").write_text(maps)
        rondel.barrier()
        pathlib.Path("ready").touch()
        while True:
            rondel.allreduce(numpy.ones(100_000))
    """
    script = f"""
        mkdir tmp
        TMPDIR=$PWD/tmp env --default-signal=INT rondel run -np 2 python p.py &
        until [ -e ready ]; do sleep 0.05; done
        kill -{name} $!
        wait $!
    """
    job = shell.run(script, tmp_path, mpi, files={"p.py": program}, timeout=30)
    assert job.status == 128 + signal.Signals[f"SIG{name}"], job.output
    records = list(tmp_path.glob("*.maps"))
    assert [is_alive(record.stem) for record in records] == [False, False]
    segments = re.findall(r"/dev/shm/\S+", "".join(record.read_text() for record in records))
    assert not list(filter(os.path.exists, segments))
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize("left", ["ompi.{}/pmix.h1.tool", "prted.{}/pmix.h2.tool"])
def test_the_files_of_a_killed_daemon_do_not_stop_one_with_its_process_id(left, tmp_path):
    # A new process namespace counts from 1, so every id that a daemon can get has such a file.
    files = {"tmp/" + left.format(pid): "" for pid in range(500)}
    script = f"""
        unset {launcher.NO_CONTACT_FILES}
        export PRTE_MCA_prte_tmpdir_base=$PWD/tmp
        anew="unshare --pid --fork --mount-proc"
        $anew mpirun --allow-run-as-root -n 2 -H h1,h2 true || echo mpirun has failed
        $anew rondel run -np 2 -H h1,h2 hostname
    """
    job = shell.run(script, tmp_path, hosts=2, files=files)
    assert job.status == 0 and "mpirun has failed" in job.output, job.output
    assert shell.said(job) == {0: ["h1"], 1: ["h2"]}


def test_a_rank_counts_as_started_before_its_first_line_is_shown(tmp_path):
    """A signal that answers this line must reach the rank, and not end a job that is starting."""
    program = """
        import subprocess, time
        from rondel.launch import config, job, output, plan

        class Output(output.JobOutput):
            def write(self, stream, lines):
                for line in lines:
                    print(line.data.decode().strip(), "starting:", running.is_starting)

        planned = plan.make(config.LaunchConfig(command=["echo", "ready"], num_proc=1))
        running = job.Job(planned, subprocess.DEVNULL, Output(None, timestamps=False))
        time.sleep(3)  # The rank's message and its line then come in one read.
        running.run()
    """
    job = shell.run("python p.py", tmp_path, files={"p.py": program})
    assert job.status == 0 and "ready starting: False" in job.output, job.output
