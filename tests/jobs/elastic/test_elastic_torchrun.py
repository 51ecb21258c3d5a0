"""Under torchrun, its agents restart the ranks, and Rondel's commits resume them."""

import pytest
from harness import elastic, launcher
from harness.elastic import assert_trained, launches

thorough = pytest.mark.thorough
ONE_HOST = "torchrun --standalone --nproc-per-node 2"
KILL = "if step == 5 and rank == size - 1 and once(step): settle(), die()"


def commits_in(folder):
    return sorted(folder.glob("tmp*/torchelastic_*/*/rondel"))


def test_a_restart_resumes_and_success_leaves_no_commit(tmp_path):
    job = elastic.run(f"{ONE_HOST} --max-restarts 1 train.py", tmp_path, KILL)
    assert_trained(job, tmp_path)
    assert launches(job) == [(0, 2), (5, 2)] and "after 1 resets" in job.output
    assert commits_in(tmp_path) == []


@thorough
def test_a_failed_job_keeps_its_commit_for_a_later_one(tmp_path):
    assert elastic.run(f"{ONE_HOST} train.py", tmp_path, KILL).status == 1
    (kept,) = commits_in(tmp_path)
    script = "torchrun --standalone --nproc-per-node 3 train.py"
    again = elastic.run(script, tmp_path, env={"RONDEL_STATE_DIR": kept})
    assert_trained(again, tmp_path)
    assert launches(again) == [(5, 3)]


@thorough
def test_a_single_rank_that_exits_with_a_failure_keeps_its_commit(tmp_path):
    script = "torchrun --standalone --nproc-per-node 1 --max-restarts 1 train.py"
    job = elastic.run(script, tmp_path, "if step == 5 and once(step): settle(), sys.exit(3)")
    assert_trained(job, tmp_path)
    assert launches(job) == [(0, 1), (5, 1)] and commits_in(tmp_path) == []


@thorough
def test_a_failure_after_shutdown_keeps_the_commits(tmp_path):
    after = "\nrondel.shutdown()\nif rank == 1 and once('after'): time.sleep(1), sys.exit(3)"
    script = f"cat after >>train.py; {ONE_HOST} --max-restarts 1 train.py"
    job = elastic.run(script, tmp_path, files={"after": after})
    assert_trained(job, tmp_path)
    assert launches(job) == [(0, 2), (elastic.STEPS, 2)] and commits_in(tmp_path) == []


@thorough
def test_restarts_with_nowhere_to_keep_commits_are_refused(tmp_path):
    job = elastic.run(f"{ONE_HOST} --max-restarts 1 --log-dir /dev/null train.py", tmp_path)
    assert job.status == 1 and "Name a folder in RONDEL_STATE_DIR" in job.output, job.output


@thorough
@pytest.mark.parametrize("hosts", [("h1", "h2"), ("h1", "h1")], ids=["two hosts", "one host"])
def test_two_agents_resume_though_only_one_may_count_the_restart(tmp_path, hosts):
    flags = "--nnodes 2 --nproc-per-node 1 --max-restarts 3 --rdzv-backend c10d --rdzv-id job"
    agent = f"torchrun {flags} --rdzv-endpoint h1:29400 train.py"
    script = "".join(f"{launcher.TESTNET} on {h} {agent} & p{n}=$!\n" for n, h in enumerate(hosts))
    job = elastic.run(script + "wait $p0; wait $p1", tmp_path, KILL, hosts=2, timeout=150)
    assert_trained(job, tmp_path)
    assert launches(job) == [(0, 2), (5, 2)] and commits_in(tmp_path) == []


@thorough
def test_a_job_grows_when_another_agent_arrives(tmp_path):
    flags = "--nnodes 1:2 --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint h1:29400"
    agent = f"torchrun {flags} --rdzv-conf last_call_timeout=1 --monitor-interval 0.1 train.py"
    disturb = "if step == 5 and size == 1: once('waiting'), until_the_launch_ends(state)"
    script = f"""
        {agent} & first=$!
        until [ -e waiting.done ]; do sleep 0.1; done
        {launcher.TESTNET} on h2 {agent}
        wait $first
    """
    # While they share their store with the ranks, torch 2.13's agents fail to take a new one in.
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
    job = elastic.run(script, tmp_path, disturb, env=env, hosts=2, timeout=150)
    assert_trained(job, tmp_path)
    assert launches(job) == [(0, 1), (5, 2)] and "stopped at a commit" in job.output, job.output
