"""Elastic jobs on one host."""

import os
import stat

import pytest
from harness import elastic, launcher, shell
from harness.elastic import assert_trained, launches

THREE = "rondel run -np 3 --min-np 2 -H localhost:3"
TWO = "rondel run -np 2 --min-np 1"


@shell.each_way_if_thorough
def test_any_rank_may_be_killed(tmp_path, mpi):
    disturb = "if (step, rank) in [(3, 0), (7, 2)] and once(step): die()"
    job = elastic.run(f"{THREE} --output-filename out python train.py", tmp_path, disturb, mpi=mpi)
    assert_trained(job, tmp_path)
    (_, _), (second, ranks), (third, _) = launches(job)
    assert second in (2, 3) and third in (6, 7) and ranks == 3
    assert "blacklisted" not in job.output and "after 2 resets" in job.output
    assert "rank 2 on" in job.output and "signal 9" in job.output
    assert (tmp_path / "out/rank.0/stdout").read_text().count("from step") == 3
    assert elastic.left_in(tmp_path) == []


@shell.each_way_if_thorough
def test_so_may_what_stands_between_a_rank_and_the_launcher(tmp_path, mpi):
    disturb = """
        open(f"{FOLDER}/pids", "a").write(f"{os.getpid()}\\n")
        if (step, rank) == (3, 1) and once(step):
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(60)
        if (step, rank) == (7, 1) and once(step):
            daemon = open(f"/proc/{os.getppid()}/stat").read().rpartition(")")[2].split()[1]
            os.kill(int(daemon), signal.SIGKILL)
            time.sleep(60)
    """
    job = elastic.run(f"{THREE} python train.py; sleep 1.5", tmp_path, disturb, mpi=mpi)
    assert "no host was heard from" not in job.output
    assert_trained(job, tmp_path)
    assert len(launches(job)) == 3
    for pid in set((tmp_path / "pids").read_text().split()):
        assert not os.path.exists(f"/proc/{pid}/cwd")


@pytest.mark.parametrize("mpi", ["openmpi", shell.THOROUGH_OWN])
def test_a_shell_in_between_and_a_rank_alone(tmp_path, mpi):
    inner = "TMPDIR=$(mktemp -d) python train.py >>log </dev/null; exit"
    script = f"rondel run -np 1 --min-np 1 bash -c '{inner}'"
    job = elastic.run(script, tmp_path, "if step == 5 and once(step): settle(), die()", mpi=mpi)
    assert_trained(job, tmp_path)
    assert "from step 5 on 1 ranks" in (tmp_path / "log").read_text()
    assert list(tmp_path.rglob("rondel-*")) == []


@pytest.mark.parametrize(
    ("fault", "status", "said", "mpi"),
    [
        ("1 / 0", 1, "ZeroDivisionError", "openmpi"),
        ("sys.exit(3)", 3, "status 3", "mpich"),
        ("sys.exit(0)", 1, "PeerError", "openmpi"),
        ("rondel.allreduce(np.zeros(3))", 1, "MismatchError", "mpich"),
        ("1 / 0", 1, "ZeroDivisionError", shell.OWN),
        pytest.param("sys.exit(3)", 3, "status 3", shell.OWN, marks=pytest.mark.thorough),
        pytest.param("sys.exit(0)", 1, "PeerError", shell.OWN, marks=pytest.mark.thorough),
    ],
)
def test_a_bug_ends_the_job(tmp_path, fault, status, said, mpi):
    disturb = f"if (step, rank) == (3, 1): {fault}"
    job = elastic.run(f"{TWO} python train.py", tmp_path, disturb, mpi=mpi)
    assert job.status == status and said in job.output, job.output
    (kept,) = elastic.left_in(tmp_path)
    assert launches(job) == [(0, 2)] and f"--resume {tmp_path / kept} " in elastic.resuming(job)


def test_a_script_that_cannot_start_is_not_tried_again(tmp_path):
    job = elastic.run(f"{TWO} python -c 'import nothing_at_all'", tmp_path)
    assert job.status == 1 and "ModuleNotFoundError" in job.output
    assert "launching again" not in job.output and "resume" not in job.output
    assert elastic.left_in(tmp_path) == []


@pytest.mark.parametrize("mpi", ["openmpi", shell.THOROUGH_OWN])
def test_a_crash_that_comes_every_time_ends_the_job(tmp_path, mpi):
    job = elastic.run(f"{TWO} python train.py", tmp_path, "if rank: die(signal.SIGSEGV)", mpi=mpi)
    assert job.status == 139 and len(launches(job)) == 3, job.output
    assert "in disturb" in job.output and "3 failures with no progress" in job.output


@pytest.mark.parametrize("mpi", ["openmpi", shell.THOROUGH_OWN])
def test_an_internal_error_is_tried_again_up_to_the_reset_limit(tmp_path, mpi):
    disturb = "if rank and step % 4 == 0 and once(step): raise rondel.HorovodInternalError('x')"
    job = elastic.run(f"{TWO} --reset-limit 1 python train.py", tmp_path, disturb, mpi=mpi)
    assert job.status == 1 and len(launches(job)) == 2 and "reset limit of 1" in job.output
    assert "--resume" in elastic.resuming(job)


@shell.each_way_if_thorough
def test_growing_and_shrinking_lose_no_step(tmp_path, mpi):
    disturb = """
        if step in (4, 8):
            state.weights += 0  # as yet uncommitted
            state.resets += 100
            if rank == 0:
                hosts("localhost:3" if step == 4 else "\\r\\nLocalhost:1 # one\\r\\n\\r\\n")
            until_the_launch_ends(state)
    """
    script = "rondel run -np 2 --min-np 1 --host-discovery-script discover "
    script += "sh -c 'python train.py && echo $HOROVOD_RANK >>finished'"
    job = elastic.run(script, tmp_path, disturb, {"hosts": "localhost:2"}, mpi=mpi)
    assert_trained(job, tmp_path)
    assert launches(job) == [(0, 2), (4, 3), (8, 1)] and "after 202 resets" in job.output
    assert (tmp_path / "finished").read_text() == "0\n"


def test_a_bad_discovery_script_leaves_a_healthy_job_alone(tmp_path):
    discover = """#!/bin/bash
        echo >>calls
        case $(wc -l <calls) in
          1) echo localhost:2 ;;
          2) printf '\\n \\n' ;;
          3) printf 'localhost:1\\n<html> $(touch hacked)\\n' ;;
          4) echo 'quota is used up' >&2; exit 7 ;;
          5) sleep 100 ;;
          6) yes ;;
          *) touch enough; echo localhost:2 ;;
        esac
    """
    disturb = "while not os.path.exists('enough'): time.sleep(0.1)"
    script = f"{TWO} --host-discovery-script ./discover --host-timeout 2 python train.py"
    job = elastic.run(script, tmp_path, disturb, {"discover": discover})
    assert_trained(job, tmp_path)
    assert launches(job) == [(0, 2)] and not (tmp_path / "hacked").exists()
    for words in "no host", "bad line 2: '<html>", "7: 'quota is used up'", "in 2 s", "1024 KiB":
        assert words in job.output, job.output


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("false", "the discovery script failed with status 1"),
        ("./hosts", "chmod +x"),
        ("'echo a'", "--slots-per-host"),
        ("'echo localhost:1'", "timed out after 0.5 s (--elastic-timeout): the job needs 2 slots"),
    ],
)
def test_a_job_that_cannot_find_its_hosts_says_why(tmp_path, script, said):
    command = f"{TWO} --host-discovery-script {script} touch started"
    job = elastic.run(command, tmp_path, files={"hosts": ""}, env={"HOROVOD_ELASTIC_TIMEOUT": 0.5})
    assert job.status == 1 and said in job.output and not (tmp_path / "started").exists()


_SIGTERM = """
    if step == 5 and once(f"sigterm-{rank}"):
        line, pid = [], os.getpid()
        while pid != int(open("launcher").read()):
            line.append(pid := int(open(f"/proc/{pid}/stat").read().rpartition(")")[2].split()[1]))
        for pid in %s:
            os.kill(pid, signal.SIGTERM)
        until_the_launch_ends(state)
"""


@pytest.mark.parametrize(
    ("mpi", "targets"),
    [
        ("mpich", "line[-1:]"),
        *((mpi, "[os.getpid(), *line]") for mpi in shell.MPIS),
        pytest.param(shell.OWN, "[os.getpid(), *line]", marks=pytest.mark.thorough),
    ],
    ids=["to the launcher", *(f"to every process of {mpi}" for mpi in shell.WAYS)],
)
def test_sigterm_stops_at_a_commit_and_the_next_job_resumes(tmp_path, mpi, targets):
    script = "echo $$ >launcher; exec rondel run -np 2 --state-dir a/state python train.py"
    job = elastic.run(script, tmp_path, _SIGTERM % targets, mpi=mpi)
    assert job.status == 143 and "stopped at a commit" in job.output, job.output
    assert elastic.resuming(job).endswith("rondel run -np 2 --state-dir a/state python train.py")
    for path in (tmp_path / "a").rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
    job = elastic.run("RONDEL_STATE_DIR=a/state rondel run -np 3 python train.py", tmp_path)
    assert_trained(job, tmp_path)
    assert launches(job) == [(5, 3)] and "after 1 resets" in job.output


def test_a_process_with_no_launcher_stops_and_resumes_too(tmp_path):
    disturb, env = "if step == 5: die(signal.SIGTERM)", {"RONDEL_STATE_DIR": "state"}
    assert elastic.run("python train.py", tmp_path, disturb, env=env).status == 143
    job = elastic.run("python train.py", tmp_path, env=env)
    assert_trained(job, tmp_path)
    assert launches(job) == [(6, 1)]


def test_a_state_directory_serves_one_job_at_a_time(tmp_path):
    script = "mkdir -p s/commits; flock s/commits/lock rondel run -np 1 --state-dir s true"
    job = elastic.run(script, tmp_path)
    assert job.status == 2 and "another job is using the state directory" in job.output


def test_a_new_job_never_takes_an_old_jobs_state(tmp_path):
    disturb = "if step == 5: os.kill(int(open('launcher').read()), 9), time.sleep(20)"
    script = "echo $$ >launcher; exec rondel run -np 1 --min-np 1 python train.py"
    assert elastic.run(script, tmp_path, disturb).status == -9
    (old,) = elastic.left_in(tmp_path)
    job = elastic.run(script, tmp_path)
    assert_trained(job, tmp_path)
    assert launches(job) == [(0, 1)] and elastic.left_in(tmp_path) == [old]


@pytest.mark.parametrize("mpi", ["openmpi", shell.THOROUGH_OWN])
def test_a_function_is_called_again_and_gives_the_last_results(tmp_path, mpi):
    caller = """
        import os, time, rondel
        from rondel._elastic.commits import store
        from rondel.common.elastic import ObjectState, run_fn

        @run_fn
        def count(state):
            first = state.step
            for state.step in range(state.step + 1, 9):
                state.commit()
                if (first, state.step, rondel.rank()) == (0, 3, 1):
                    store.wait_until_written(), time.sleep(0.5), os.kill(os.getpid(), 9)
                if (state.step, rondel.size()) == (6, 2):
                    open("hosts", "w").write("localhost:1")
                    while True:
                        state.check_host_updates(), time.sleep(0.05)
            return first

        work = lambda: count(ObjectState(step=0))
        print(rondel.run(work, num_proc=2, min_num_proc=1, host_discovery_script="cat hosts"))
        rondel.run(lambda: {}["key"], num_proc=2, min_num_proc=1)
    """
    job = elastic.run(
        "python caller.py", tmp_path, files={"caller.py": caller, "hosts": "localhost:2"}, mpi=mpi
    )
    assert "\n[6]\n" in job.output and job.output.count("launching again") == 2, job.output
    assert job.status == 1 and job.output.endswith("KeyError: 'key'\n")


@pytest.mark.parametrize("mpi", ["openmpi", shell.THOROUGH_OWN])
def test_a_short_run_of_chaos(tmp_path, mpi):
    job = shell.run(f"python {launcher.TESTS}/chaos.py 2", tmp_path, mpi, timeout=240)
    assert job.status == 0 and "the weights are one process's" in job.output, job.output


def test_commits_that_have_vanished_end_the_job(tmp_path):
    disturb = "if step == 5: settle(), os.system('rm -r tmp/rondel-*'), die()"
    job = elastic.run("rondel run -np 1 --min-np 1 python train.py", tmp_path, disturb)
    assert job.status == 1 and "commit 5 has counted, but is on none of the hosts" in job.output
    assert launches(job) == [(0, 1)] and "To resume" not in job.output


@shell.each_way
def test_a_script_that_never_commits_gets_its_sigterm(tmp_path, mpi):
    program = "trap 'touch saved; exit' TERM; kill $(cat launcher); sleep 20 & wait"
    script = "echo $$ >launcher; exec rondel run -np 1 --state-dir s bash program"
    assert elastic.run(script, tmp_path, files={"program": program}, mpi=mpi).status == 143
    assert (tmp_path / "saved").exists()
