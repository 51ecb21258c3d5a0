"""Rank 0 reads the launcher's input to its end, and the other ranks read nothing."""

import hashlib
import os
import pty
import random
import select
import subprocess

import pytest
from harness import launcher, shell

thorough = pytest.mark.thorough
EMPTY = hashlib.sha256().hexdigest()


def digests(job):
    assert job.status == 0, job.output
    return [lines[0].split()[0] for _, lines in sorted(shell.said(job).items())]


@shell.each_way
@pytest.mark.parametrize("hosts", [pytest.param("h1,h2", marks=thorough), "h2,h1"])
def test_a_large_input_reaches_a_slow_reader_whole(hosts, mpi, tmp_path):
    (tmp_path / "data").write_bytes(data := random.Random(0).randbytes(300_000))
    script = f"cat data | rondel run -np 2 -H {hosts} sh -c 'sleep 0.3; sha256sum'"
    job = shell.run(script, tmp_path, mpi, hosts=2, timeout=30)
    assert digests(job) == [hashlib.sha256(data).hexdigest(), EMPTY]


@pytest.mark.parametrize(
    "mpi", ["openmpi", pytest.param("mpich", marks=thorough), shell.THOROUGH_OWN]
)
@pytest.mark.parametrize(
    ("redirection", "data"),
    [
        ("</dev/null", b""),
        pytest.param("<file", b"no newline", marks=thorough),
        pytest.param("< <(true)", b"", marks=thorough),
        pytest.param("<&-", b"", marks=thorough),
        pytest.param("0>/dev/null", b"", marks=thorough),
    ],
)
def test_every_kind_of_input_ends(redirection, data, mpi, tmp_path):
    script = f"rondel run -np 2 sha256sum {redirection}"
    job = shell.run(script, tmp_path, mpi, files={"file": "no newline"}, timeout=30)
    assert digests(job) == [hashlib.sha256(data).hexdigest(), EMPTY]


@thorough
@pytest.mark.parametrize(("mpi", "flag"), [("openmpi", "--output tag"), ("mpich", "-l")])
def test_the_input_ends_when_the_user_takes_over_the_output(mpi, flag, tmp_path):
    script = f"printf abc | rondel run -np 2 --mpi-args='{flag}' sha256sum"
    job = shell.run(script, tmp_path, mpi, timeout=30)
    assert job.status == 0 and EMPTY in job.output, job.output
    assert hashlib.sha256(b"abc").hexdigest() in job.output


@thorough
@shell.each_way
@pytest.mark.parametrize("command", ["head -1", "echo y"])
def test_an_input_that_is_not_read_to_its_end_does_no_harm(command, mpi, tmp_path):
    job = shell.run(f"yes | rondel run -np 1 {command}", tmp_path, mpi, timeout=30)
    assert (job.status, job.output) == (0, "[0]<stdout>:y\n")


@pytest.mark.parametrize(
    "mpi", ["mpich", pytest.param("openmpi", marks=thorough), shell.THOROUGH_OWN]
)
@pytest.mark.parametrize("hosts", ["h1:2", pytest.param("h2,h1", marks=thorough)])
def test_input_that_comes_after_rank_0_has_ended_does_not_end_the_others(hosts, mpi, tmp_path):
    rank = """
        [ $RANK = 1 ] || { sleep 0.2; echo $PPID >wrapper; exit; }
        until [ -e typed ]; do sleep 0.02; done
        sleep 0.5
        echo finished
    """
    script = f"""
        type_late() {{
          until [ -s wrapper ] && [ ! -e /proc/$(cat wrapper)/fd/0 ]; do sleep 0.02; done
          touch typed
          echo late
        }}
        type_late | rondel run -np 2 -H {hosts} sh rank.sh
    """
    job = shell.run(script, tmp_path, mpi, hosts=2, files={"rank.sh": rank}, timeout=30)
    assert (job.status, shell.said(job)) == (0, {1: ["finished"]}), job.output


@pytest.mark.parametrize(
    ("hosts", "stall"), [("h1:2", 1), pytest.param("h2,h1", 3, marks=thorough)]
)
def test_rank_0_outlasts_input_that_a_stalled_launcher_may_still_send(hosts, stall, tmp_path):
    rank = f"""
        if [ $RANK = 0 ]; then
          until [ -e stalled ]; do sleep 0.02; done
          exec echo $PPID >wrapper
        fi
        kill -STOP $(cat launcher); touch stalled
        until [ -s wrapper ]; do sleep 0.02; done
        sleep {stall}
        [ ! -e /proc/$(cat wrapper)/fd/0 ] || echo waits
        kill -CONT $(cat launcher)
        sleep 0.5
    """
    script = f"echo $$ >launcher; exec rondel run -np 2 -H {hosts} sh rank.sh"
    job = shell.run(script, tmp_path, "mpich", hosts=2, files={"rank.sh": rank}, timeout=25)
    assert (job.status, shell.said(job)) == (0, {1: ["waits"]}), job.output
    assert "error" not in job.output, job.output


@pytest.mark.parametrize(
    "mpi", ["openmpi", pytest.param("mpich", marks=thorough), shell.THOROUGH_OWN]
)
def test_a_terminal_serves_input_and_pdb_until_ctrl_d(mpi):
    source = "import sys; name = input('Name? '); breakpoint()\nprint(repr(sys.stdin.read()), 0)"
    command = [launcher.PROGRAMS / "rondel", "run", "-np", "1", "python", "-c", source]
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(["setsid", "-wc", *command], env=shell.environment(mpi), **streams)
    dialogue = {b"Name? ": b"ada\n", b"(Pdb) ": b"name * 2\n", b"adaada": b"c\nend\n\x04"}
    try:
        seen = b""
        for prompt, answer in (*dialogue.items(), (rb"'end\n' 0", b"")):
            while prompt not in seen:
                assert select.select([ours], [], [], 30)[0], seen
                seen += os.read(ours, 4096)
            os.write(ours, answer)
        assert process.wait(30) == 0
    finally:
        launcher._stop(process)
        os.close(ours)
        os.close(theirs)
