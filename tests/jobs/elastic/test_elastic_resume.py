"""An elastic job that does not finish keeps its last commit, and says how to go on from it."""

import stat

import pytest
from harness import elastic, shell
from harness.elastic import assert_trained, launches, resuming

thorough = pytest.mark.thorough
ONE = "rondel run -np 1 --min-np 1"
BUG = "if step == 5 and once(step): settle(), 1 / 0"
_SIGNAL = """
    if step == 5 and once(f"signal-{rank}"):
        if rank == 0:
            os.kill(int(open("launcher").read()), signal.%s)
        until_the_launch_ends(state)
"""
_SETTLE = "if step == 5 and once(f'settle-{rank}'): settle(), "


def assert_resumes(job, folder, ranks, **options):
    """The command runs in another folder, as from a new shell."""
    __tracebackhide__ = True
    again = elastic.run(f"cd /; {resuming(job)}", folder, **options)
    assert_trained(again, folder)
    assert launches(again) == [(5, ranks)], again.output
    return again


def test_the_command_is_quoted_and_resumes_as_often_as_need_be(tmp_path):
    (folder := tmp_path / "it's $(a) folder").mkdir()
    disturb = """
        assert sys.argv[1:] == ["a 'b' $c", "", "--resume"]
        if step in (3, 5) and once(step): 1 / 0
    """
    script = f"""{ONE} --output-filename logs python train.py "a 'b' \\$c" '' --resume"""
    first = elastic.run(script, folder, disturb)
    assert first.status == 1 and first.output.endswith("division by zero\n"), first.output
    (kept,) = elastic.left_in(folder)
    for path in (folder / kept, *(folder / kept).rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
    second = elastic.run(resuming(first), folder, disturb)
    assert launches(second) == [(3, 1)] and resuming(second) == resuming(first)
    assert_resumes(second, folder, 1, disturb=disturb, env={"TMPDIR": tmp_path})
    assert list(tmp_path.rglob("rondel-*")) == []
    assert (folder / "logs/rank.0/stdout").read_text().count("from step") == 3

    late = elastic.run(resuming(first), folder)
    assert late.status == 1 and "cannot resume, since none of the hosts has a commit" in late.output
    assert launches(late) == [] and elastic.left_in(folder) == []


@pytest.mark.parametrize(
    ("flags", "disturb", "status", "said"),
    [
        pytest.param("", _SIGNAL % "SIGTERM", 143, "stopped at a commit", id="SIGTERM"),
        *(
            pytest.param(*case, marks=thorough, id=name)
            for name, case in {
                "Ctrl-C": ("", _SIGNAL % "SIGINT", 130, "KeyboardInterrupt"),
                "SIGHUP": ("", _SIGNAL % "SIGHUP", 129, ""),
                "reset limit": ("--reset-limit 0", f"{_SETTLE}die()", 1, "reset limit of 0"),
            }.items()
        ),
    ],
)
@pytest.mark.parametrize("mpi", ["openmpi", shell.THOROUGH_OWN])
def test_a_job_that_is_stopped_resumes(tmp_path, flags, disturb, status, said, mpi):
    script = f"echo $$ >launcher; exec rondel run -np 2 --min-np 1 {flags} python train.py"
    job = elastic.run(script, tmp_path, disturb, mpi=mpi)
    assert job.status == status and said in job.output, job.output
    assert_resumes(job, tmp_path, 2, mpi=mpi)
    assert elastic.left_in(tmp_path) == []


@thorough
def test_exiting_with_0_after_ctrl_c_is_no_success(tmp_path):
    disturb = "signal.signal(signal.SIGINT, lambda *_: sys.exit(0))\n" + (
        f"{_SETTLE}os.kill(int(open('launcher').read()), signal.SIGINT), time.sleep(20)"
    )
    job = elastic.run(f"echo $$ >launcher; exec {ONE} python train.py", tmp_path, disturb)
    assert job.status == 130, job.output
    assert_resumes(job, tmp_path, 1)


@thorough
def test_too_few_hosts(tmp_path):
    disturb = """
        if (step, rank) == (5, 0): hosts("localhost:1")
        if step == 5: until_the_launch_ends(state)
    """
    script = "rondel run -np 2 --elastic-timeout 2 --host-discovery-script discover python train.py"
    job = elastic.run(script, tmp_path, disturb, {"hosts": "localhost:2"})
    assert job.status == 1 and "the job needs 2 slots" in job.output, job.output
    assert_resumes(job, tmp_path, 2, files={"hosts": "localhost:2"})


@thorough
def test_a_closed_pipe(tmp_path):
    disturb = f"{_SETTLE}print('more'), time.sleep(20)"
    job = elastic.run(f"set -o pipefail; {ONE} python train.py | head -1", tmp_path, disturb)
    assert job.status == 141, job.output
    assert_resumes(job, tmp_path, 1)


@thorough
def test_an_error_in_the_launcher(tmp_path):
    """Its `mpirun` is gone when it launches again."""
    files = {"own": '#!/bin/sh\nexec mpirun "$@"\n'}
    disturb = f"{_SETTLE}os.remove('own'), die()"
    job = elastic.run(f"RONDEL_MPIRUN=$PWD/own {ONE} python train.py", tmp_path, disturb, files)
    assert job.status == 1 and "rondel run: error:" in job.output, job.output
    assert_resumes(job, tmp_path, 1)


@thorough
def test_a_state_directory_from_the_environment_is_in_the_command(tmp_path):
    script = "RONDEL_STATE_DIR='a b' python -m rondel.cli run -np 1 python train.py"
    assert_resumes(elastic.run(script, tmp_path, BUG), tmp_path, 1)
    assert list(tmp_path.glob("a b/commits/state-1/commit-12-*"))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--resume .", "takes the rondel-* folder"),
        (f"--resume rondel-{'0' * 16} --state-dir s", "not both"),
    ],
)
def test_no_folder_of_the_users_is_taken_for_a_default_one(tmp_path, flags, said):
    job = elastic.run(f"rondel run -np 1 {flags} true", tmp_path)
    assert job.status == 2 and said in job.output and (tmp_path / "train.py").exists()


_CALLER = """
    import os, signal, sys, time, rondel
    from rondel._elastic.commits import store
    from rondel.common.elastic import ObjectState, run_fn

    @run_fn
    def count(state, caller):
        first = state.step
        for state.step in range(first + 1, 9):
            state.commit()
            while (first, state.step) == (0, 5):
                store.wait_until_written(), time.sleep(0.5)
                %s
                for _ in range(400):
                    state.check_host_updates(), time.sleep(0.05)
        return first

    caller = os.getpid()
    print(rondel.run(lambda: count(ObjectState(step=0), caller), min_num_proc=1%s))
"""


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("os.kill(caller, signal.SIGTERM)", -15),
        pytest.param("os.kill(caller, signal.SIGINT)", -2, marks=thorough),
        pytest.param("1 / 0", 1, marks=thorough),
        pytest.param("os._exit(0)", 1, marks=thorough),
    ],
)
def test_a_function_resumes(tmp_path, fault, status):
    job = elastic.run("exec python f.py", tmp_path, files={"f.py": _CALLER % (fault, "")})
    assert job.status == status, job.output
    added = resuming(job).removeprefix("rondel.run(...").removesuffix(")")
    job = elastic.run("python f.py", tmp_path, files={"f.py": _CALLER % (fault, added)})
    assert job.output.endswith("\n[5]\n") and elastic.left_in(tmp_path) == [], job.output


def _own_folders(suffix):
    """Shell code after which a login on h2 sets `TMPDIR` to `tmp-h2` and this suffix, and so on.

    Only the ranks' hosts have such a folder, and the launcher finds its own by `TEMP`.
    """
    own = f"$DISK-$1{suffix}"
    edit = f"""sed -i 's|"cd; |"mkdir -p {own}; export TMPDIR={own}; cd; |' bin/ssh"""
    return f"{edit}; export TEMP=$TMPDIR; unset TMPDIR\n"


@pytest.mark.parametrize(
    "mpi", ["mpich", pytest.param("openmpi", marks=thorough), shell.THOROUGH_OWN]
)
def test_hosts_whose_temporary_folders_differ(tmp_path, mpi):
    """The launcher's host has no rank, and the others' folders change between the two jobs."""
    command = "rondel run -np 2 --min-np 2 -H h2,h3 python train.py"
    first = f"{_own_folders('a')}{command}"
    job = elastic.run(first, tmp_path, BUG, hosts=3, mpi=mpi)
    assert len(list(tmp_path.glob("tmp-h[23]a/rondel-*/commits/state-1/commit-5-*"))) == 2
    again = elastic.run(_own_folders("b") + resuming(job), tmp_path, hosts=3, mpi=mpi)
    assert_trained(again, tmp_path)
    assert launches(again) == [(5, 2)] and elastic.left_in(tmp_path) == []


@thorough
def test_the_commit_is_fetched_from_the_host_that_the_job_had_moved_to(tmp_path):
    disturb = """
        if (step, host) == (2, "h2"): settle(), hosts("h3:1"), until_the_launch_ends(state)
        if step == 3 and size > 1: until_the_launch_ends(state)
        if step == 5: 1 / 0
    """
    script = "rondel run -np 1 --host-discovery-script ./discover python train.py"
    options = {"files": {"hosts": "h2:1"}, "hosts": 3, "mpi": "mpich"}
    job = elastic.run(script, tmp_path, disturb, **options)
    again = elastic.run(resuming(job), tmp_path, **options)
    assert_trained(again, tmp_path)
    assert launches(again)[0] == (5, 2) and elastic.left_in(tmp_path) == []


@thorough
def test_a_job_with_no_commit_leaves_nothing_on_any_host(tmp_path):
    program = "import rondel.common.elastic as e; e.run_fn(lambda _: 1 / 0)(e.ObjectState(a=1))"
    script = f"rondel run -np 2 --min-np 2 -H h1,h2 python -c '{program}'"
    job = elastic.run(script, tmp_path, hosts=2, mpi="mpich")
    assert "ZeroDivisionError" in job.output and "To resume" not in job.output
    assert elastic.left_in(tmp_path) == []


@pytest.mark.parametrize(
    "fault", ["1 / 0", *(pytest.param(text, marks=thorough) for text in ("sys.exit(3)", "die()"))]
)
def test_a_pipe_that_hides_a_lone_ranks_failure_costs_no_commit(tmp_path, fault):
    disturb = f"if step == 5 and once(step): settle(), {fault}"
    job = elastic.run(f"{ONE} bash -c 'python train.py | cat'", tmp_path, disturb)
    assert_resumes(job, tmp_path, 1, disturb=disturb)
    assert elastic.left_in(tmp_path) == []


@thorough
def test_a_resumed_job_keeps_the_earlier_timeline(tmp_path):
    job = elastic.run(f"{ONE} --timeline-filename trace.json python train.py", tmp_path, BUG)
    earlier = (tmp_path / "trace.json").read_text()
    assert_resumes(job, tmp_path, 1, disturb=BUG)
    assert (
        earlier == (tmp_path / "trace.json.1").read_text() != (tmp_path / "trace.json").read_text()
    )
