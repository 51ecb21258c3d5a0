"""Elastic jobs on several hosts, each with a disk of its own. The launcher is on h1."""

import pytest
from harness import elastic, shell
from harness.elastic import assert_trained, launches

RUN = "rondel run -np 3 --min-np 2 -H h2,h3,h4"
DISCOVERED = "rondel run -np 2 --min-np 1 --host-discovery-script ./discover"


def after(signal, action):
    """Shell code that acts on the network once a rank has made a file."""
    return f"(until [[ -e {signal}.done ]]; do sleep 0.05; done; {action}) &\n"


@shell.each_way
def test_the_host_of_rank_0_is_lost_with_its_files(tmp_path, mpi):
    lose = after("lose", "touch h2.down; ip netns pids h2 | xargs kill -9; rm -rf tmp.h2")
    disturb = "if (step, host) == (5, 'h2'): settle(), once('lose'), time.sleep(60)"
    job = elastic.run(f"{lose}{RUN} python train.py", tmp_path, disturb, hosts=4, mpi=mpi)
    assert_trained(job, tmp_path)
    assert launches(job) == [(0, 3), (5, 2)] and "h2 is blacklisted" in job.output
    assert elastic.left_in(tmp_path) == []


@pytest.mark.parametrize(
    "mpi", ["openmpi", pytest.param("mpich", marks=pytest.mark.thorough), shell.THOROUGH_OWN]
)
def test_a_host_is_cut_off(tmp_path, mpi):
    # Rondel's own daemon speaks over ssh, whose stand-in uses no link. So it is silenced instead.
    silence = "ip netns pids h3 | xargs kill -STOP; " if mpi == shell.OWN else ""
    cut = after("cut", f"{silence}touch h3.down; ip -n h3 link set eth0 down")
    disturb = "if (step, host) == (5, 'h3'): settle(), once('cut'), time.sleep(1)"
    end = "ip netns pids h3 | xargs -r kill -9"
    script = f"trap '{end}' EXIT\n{cut}{RUN} --tcp --host-timeout 4 python train.py"
    job = elastic.run(script, tmp_path, disturb, hosts=4, mpi=mpi)
    assert_trained(job, tmp_path)
    assert launches(job) == [(0, 3), (5, 2)] and "h3 is lost: no word in 4 s" in job.output
    assert "h3 cannot be reached, so its temporary folder may still hold" in job.output


@pytest.mark.parametrize(
    "mpi", ["mpich", pytest.param("openmpi", marks=pytest.mark.thorough), shell.THOROUGH_OWN]
)
def test_a_host_is_added_and_then_all_are_replaced(tmp_path, mpi):
    disturb = """
        if (step, size) in [(3, 2), (6, 3)] and once(f"{step}-{rank}"):
            if rank == 0:
                hosts("h3:1\\nnowhere:1\\nh2:1\\nh1:1" if step == 3 else "h4:1")
            until_the_launch_ends(state)
        if step == 8 and size > 1:
            until_the_launch_ends(state)
    """
    files = {"hosts": "h1:1\nh2:1"}
    job = elastic.run(f"{DISCOVERED} python train.py", tmp_path, disturb, files, hosts=4, mpi=mpi)
    assert_trained(job, tmp_path)
    assert launches(job)[:3] == [(0, 2), (3, 3), (6, 2)] and launches(job)[3][1] == 1
    assert "on h1:1, h2:1, h3:1." in job.output and "again, on h4:1." in job.output
    assert "nowhere gets no ranks until it answers" in job.output
    assert elastic.left_in(tmp_path) == []


@pytest.mark.parametrize("mpi", ["mpich", shell.THOROUGH_OWN])
def test_a_blacklisted_host_comes_back_after_its_cool_down(tmp_path, mpi):
    disturb = """
        if (step, host) == (3, "h2") and once(step):
            die()
        if size == 1 and step >= 5:
            until_the_launch_ends(state)
    """
    script = "rondel run -np 2 --min-np 1 -H h2,h1 --blacklist-cooldown-range 1 2 python train.py"
    job = elastic.run(script, tmp_path, disturb, hosts=2, mpi=mpi)
    assert_trained(job, tmp_path)
    assert [ranks for _, ranks in launches(job)] == [2, 1, 2]
    assert "h2 is blacklisted for 2 s" in job.output and "on h1:1, h2:1." in job.output


@pytest.mark.parametrize("mpi", ["mpich", shell.THOROUGH_OWN])
def test_a_bug_on_one_host_blacklists_nothing(tmp_path, mpi):
    disturb = "if (step, host) == (3, 'h3'): 1 / 0"
    job = elastic.run(f"{RUN} python train.py", tmp_path, disturb, hosts=4, mpi=mpi)
    assert job.status == 1 and "ZeroDivisionError" in job.output and len(launches(job)) == 1
    assert "blacklisted" not in job.output and "--resume" in elastic.resuming(job)
    assert len(elastic.left_in(tmp_path)) == 4


def test_a_full_disk_costs_no_earlier_commit(tmp_path):
    """h2's holds two commits of 160 kB, and not a third. In the end it is filled up."""
    disturb = """
        if (step, host) == (8, "h2") and once(step):
            settle()
            subprocess.run("cat /dev/zero >>tmp/state/filling", shell=True)
        if (step, host) == (11, "h1") and once(step):
            settle(), sys.exit(9)
    """
    script = """
        mkdir -p tmp.h2/state; mount -t tmpfs -o size=400k none tmp.h2/state
        sed -i 's/mount --bind/mount --rbind/' bin/ssh
        rondel run -np 2 -H h1,h2 --state-dir tmp/state python train.py || echo "status $?"
        ls tmp/state/commits/state-1
        rondel run -np 2 -H h2,h1 --state-dir tmp/state python train.py
    """
    job = elastic.run(script, tmp_path, disturb, hosts=2, mpi="mpich")
    assert_trained(job, tmp_path)
    assert "commit 3 does not count, since h2 cannot write" in job.output
    assert "No space left on device. Commit 2 stands" in job.output and "status 9" in job.output
    assert launches(job) == [(0, 2), (11, 2)]


@shell.each_way_if_thorough
def test_a_job_that_is_not_elastic_fails_when_a_host_is_lost(tmp_path, mpi):
    lose = after("lose", "ip netns pids h2 | xargs kill -9")
    disturb = "if host == 'h2': once('lose'), time.sleep(60)"
    script = f"{lose}rondel run -np 2 -H h2,h3 python train.py"
    assert elastic.run(script, tmp_path, disturb, hosts=3, mpi=mpi, timeout=30).status != 0


@pytest.mark.parametrize("mpi", ["mpich", shell.THOROUGH_OWN])
def test_a_shared_state_directory_outlives_all_hosts(tmp_path, mpi):
    lose = after("lose", "touch h2.down; echo h3:2 >hosts; ip netns pids h2 | xargs kill -9")
    disturb = "if (step, host) == (5, 'h2'): settle(), once('lose'), time.sleep(60)"
    script = f"{lose}{DISCOVERED} --state-dir shared python train.py"
    job = elastic.run(script, tmp_path, disturb, {"hosts": "h2:2"}, hosts=3, mpi=mpi)
    assert_trained(job, tmp_path)
    assert launches(job) == [(0, 2), (5, 2)]


def test_a_move_takes_the_commits_of_every_state_along(tmp_path):
    program = """
        import os, pathlib, socket, time, rondel
        from rondel.common.elastic import ObjectState, run_fn

        @run_fn
        def count(state, name, end, moves):
            print(f"{name} from {state.step}.")
            while state.step < end:
                state.step += 1
                state.commit()
                if state.step in moves and open("hosts").read() != moves[state.step]:
                    rondel.barrier()
                    pathlib.Path("hosts").write_text(moves[state.step])
                    while True:
                        state.check_host_updates(), time.sleep(0.05)

        count(ObjectState(step=0), "A", 9, {})
        count(ObjectState(step=0), "B", 6, {2: "h2:1", 4: "h3:1"})
    """
    files = {"hosts": "h2:1\nh3:1", "two.py": program}
    job = elastic.run(f"{DISCOVERED} python two.py", tmp_path, files=files, hosts=3, mpi="mpich")
    assert job.status == 0 and "B from 4." in job.output, job.output
    assert job.output.count("A from 0.") == job.output.count("B from 0.") == 2
