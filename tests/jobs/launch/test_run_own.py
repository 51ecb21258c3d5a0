"""What only Rondel's own launcher does. The other files run their cases under it too, as `own`."""

import json
import re
import socket

import pytest
from harness import shell

thorough = pytest.mark.thorough
SBIN = "PATH=$PATH:/usr/sbin:/sbin"
# Each rank leaves a child in the background, and files its own, its wrapper's and its daemon's ids.
RANK = """#!/bin/bash
sleep 50 &
read -r _ _ _ daemon _ </proc/$PPID/stat
echo $daemon >daemon.$RANK
echo $$ $! $PPID $daemon >new.$RANK && mv new.$RANK pids.$RANK
wait
"""
ALL_END = """
    for i in $(seq 100); do
      left=$(for pid in $(cat pids.*) $front; do ls -d /proc/$pid/cwd/ 2>&- || true; done)
      [[ -n $left ]] || break
      sleep 0.1
    done
    echo "left: [$left]"
"""


def run(script, folder, **options):
    __tracebackhide__ = True
    return shell.run(script, folder, shell.OWN, **{"timeout": 40} | options)


def disturbed(action, tmp_path):
    """Runs `action` once the ranks on h1 and h2 are running, and checks that none is left."""
    script = f"""
        rondel run -np 2 -H h1,h2 ./rank & launcher=$!
        until [[ -e pids.0 && -e pids.1 ]]; do sleep 0.05; done
        read -r _ _ _ front _ </proc/$(<daemon.0)/stat
        {action}
        wait $launcher || echo "status $?"
    """
    job = run(script + ALL_END, tmp_path, hosts=2, files={"rank": RANK})
    assert job.output.endswith("left: []\n"), job.output
    return job.output


@pytest.mark.parametrize(
    ("victim", "words"),
    [
        ("$launcher", "status 137"),
        ("$(<daemon.1)", "the ranks on h2 are lost: ssh was ended by signal 9"),
        pytest.param("$front", "the launcher was ended by signal 9", marks=thorough),
        pytest.param("$(<daemon.0)", "on h1 are lost: Rondel's daemon was ended", marks=thorough),
    ],
)
def test_no_process_outlives_a_killed_part_of_the_launcher(victim, words, tmp_path):
    output = disturbed(f"kill -9 {victim}", tmp_path)
    assert words in output and "status 137" in output and "mpirun" not in output, output


def test_a_failed_rank_leaves_no_child_but_its_tee_may_finish(tmp_path):
    rank = "sleep 50 & echo $! >pids.0; echo words > >(sleep 0.2; cat); exit 3"
    job = run(f"rondel run -np 1 bash -c '{rank}' 2>&- || true\n{ALL_END}", tmp_path)
    assert job.output == "[0]<stdout>:words\nleft: []\n"


def test_what_a_successful_rank_has_started_may_finish(tmp_path):
    rank = "(sleep 3; touch uploaded) &>/dev/null & echo words > >(sleep 1.5; cat)"
    script = f"rondel run -np 1 bash -c '{rank}'; until [[ -e uploaded ]]; do sleep 0.1; done"
    assert run(script, tmp_path).output == "[0]<stdout>:words\n"


def test_each_launch_has_a_secret_that_only_its_ranks_see(tmp_path):
    rank = """#!/bin/bash
        echo $RONDEL_SECRET >>secret.$RANK
        cat /proc/[0-9]*/cmdline >>commands.$RANK 2>&- || true
    """
    script = """
        for i in 1 2; do rondel run --verbose -np 2 -H h2,h1 --output-filename logs ./rank; done
        rondel run --dry-run -np 2 -H h2,h1 ./rank
    """
    value = f"/{tmp_path.name}/private"
    env = {"RONDEL_SECRET": "stale", "MY_TOKEN": value, "LD_LIBRARY_PATH": value}
    job = run(script, tmp_path, hosts=2, files={"rank": rank}, env=env)
    assert job.status == 0, job.output
    secrets = (tmp_path / "secret.0").read_text().split()
    assert secrets == (tmp_path / "secret.1").read_text().split() and len(set(secrets)) == 2
    files = [p for p in tmp_path.rglob("*") if p.is_file() and not p.name.startswith("secret")]
    seen = job.output + "".join(path.read_text(errors="replace") for path in files)
    assert "own.daemon" in (tmp_path / "commands.1").read_text(errors="replace")
    assert all(re.fullmatch("[0-9a-f]{64}", secret) and secret not in seen for secret in secrets)
    assert value not in seen


def test_the_launcher_listens_on_no_port_and_hosts_start_together(tmp_path):
    """Each login waits for the other, and then greets with a line that has no end."""
    meet = "touch $1.in; until [[ -e h2.in && -e h3.in ]]; do sleep 0.05; done; printf Welcome"
    script = f"""{SBIN}
        sed -i '/!= silent/c {meet}' bin/ssh
        rondel run -np 3 -H h1,h2,h3 sh -c 'echo $_RONDEL_STORE $(ss -Hltn)'
    """
    job = run(script, tmp_path, hosts=3)
    (store,) = {line for lines in shell.said(job).values() for line in lines}
    assert re.fullmatch(r"\d+ 10\.77\.0\.1", store) and len(shell.said(job)) == 3, job.output
    assert job.status == 0 and job.output.splitlines().count("Welcome") == 2, job.output


@pytest.mark.parametrize("wanted", ["fd00:88::/64", pytest.param("six", marks=thorough)])
def test_an_ipv6_network_is_chosen_by_subnet_or_by_name(wanted, tmp_path):
    report = """
        import json, os, numpy, rondel
        rondel.init()
        total = rondel.allreduce(numpy.ones(100_000), op=rondel.Sum)[0]
        names = "MASTER_ADDR", "RONDEL_NETWORK_INTERFACE", "GLOO_SOCKET_IFNAME"
        print(json.dumps([total, *map(os.environ.get, names)]))
    """
    script = f"""{SBIN}
        ip -n h1 link add six type veth peer name six netns h2
        for i in 1 2; do
          ip -n h$i addr add fd00:88::$i/64 dev six nodad || exit 77
          ip -n h$i link set six up
        done
        rondel run -np 2 -H h2,h1 --network-interface {wanted} python report.py
        cat /sys/class/net/eth0/statistics/tx_bytes >unwanted
    """
    job = run(script, tmp_path, hosts=2, files={"report.py": report})
    if job.status == 77:
        pytest.skip("this machine has no IPv6")
    expected = [json.dumps([2.0, "fd00:88::2", wanted, "six"])]
    assert shell.said(job) == {0: expected, 1: expected}, job.output
    assert int((tmp_path / "unwanted").read_text()) < 10_000


@pytest.mark.parametrize(
    ("start", "words"),
    [
        ("rondel run --network-interface ib7", "on h2, no network interface matches ib7"),
        ("rondel run --network-interface lo", "on h2, lo is loopback"),
        ("OMPI_MCA_plm_rsh_agent=absent rondel run", "cannot run absent: No such file"),
        ("OMPI_MCA_plm_rsh_agent=./deaf rondel run", "not passed on its standard input"),
    ],
)
def test_a_job_that_cannot_start_says_why(start, words, tmp_path):
    files = {"deaf": '#!/bin/sh\nexec ssh "$@" </dev/null'}
    job = run(f"{start} -np 2 -H h2,h1 sleep 30", tmp_path, hosts=2, files=files, timeout=20)
    assert job.status == 1 and words in job.output and "Traceback" not in job.output, job.output


@thorough
def test_a_remote_python_gets_the_path_of_its_libraries(tmp_path):
    rank = "read -r _ _ _ daemon _ </proc/$PPID/stat; grep -z ^LD_LIB /proc/$daemon/environ"
    env = {"LD_LIBRARY_PATH": "/a b:/$c\\d"}
    job = run(f"rondel run -np 1 -H h2 sh -c '{rank}'", tmp_path, hosts=2, env=env)
    assert shell.said(job) == {0: ["LD_LIBRARY_PATH=/a b:/$c\\d\0"]}, job.output


def test_gloo_leaves_an_installed_mpi_alone(tmp_path):
    source = """
        import os, sys, rondel

        def work():
            rondel.init()
            return rondel.size(), "mpi4py" in sys.modules, "OMPI_COMM_WORLD_RANK" in os.environ

        print(rondel.run(work, num_proc=2, use_gloo=True))
    """
    job = shell.run("python p.py", tmp_path, files={"p.py": source})
    assert job.output == "[(2, False, False), (2, False, False)]\n"


@thorough
def test_ranks_need_not_be_bound(tmp_path):
    show = "grep Cpus_allowed: /proc/self/status"
    job = run(f"{show}; rondel run -np 2 --binding-args='--bind-to none' {show}", tmp_path)
    assert shell.said(job) == {rank: job.output.splitlines()[:1] for rank in (0, 1)}, job.output


@thorough
def test_a_schedulers_sigterm_to_every_process_leaves_the_ranks_their_time(tmp_path):
    rank = RANK.replace("\n", "\ntrap 'sleep 2; echo saved' TERM\n", 1)
    script = """
        rondel run -np 1 ./rank & launcher=$!
        until [[ -e pids.0 ]]; do sleep 0.05; done
        read -r _ _ _ front _ </proc/$(<daemon.0)/stat
        kill $front $(<daemon.0) $launcher
        wait $launcher
    """
    job = run(script, tmp_path, files={"rank": rank})
    assert (job.status, shell.said(job)) == (143, {0: ["saved"]}), job.output


@thorough
def test_a_reader_that_pauses_loses_no_output(tmp_path):
    job = run("rondel run -np 2 seq 40000 2>&- | (sleep 5; wc -l)", tmp_path)
    assert job.output == "80000\n"


@thorough
def test_many_ranks_on_one_host_with_few_open_files(tmp_path):
    job = run("ulimit -Sn 64; rondel run -np 40 printenv RANK HOROVOD_HOSTNAME", tmp_path)
    assert shell.said(job) == {rank: [str(rank), socket.gethostname()] for rank in range(40)}
