"""The launcher's logs lose no line that they have, and a full disk never costs the job."""

import pytest
from harness import elastic, shell
from harness.elastic import assert_trained, launches

from rondel.launch.mpirun_output import Line
from rondel.launch.output import JobOutput

FULL = "No space left on device"


def opened(folder, ranks, *, resumes=False):
    output = JobOutput(str(folder), resumes=resumes)
    output.create_files(ranks)
    return output


def log(folder, ranks, line, *, resumes=False):
    opened(folder, ranks, resumes=resumes).write("stdout", [Line(0, line)])


def contents(folder):
    files = (path for path in folder.glob("*/*") if path.stat().st_size)
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def test_a_fresh_job_sets_earlier_logs_aside(tmp_path):
    for line in b"a\n", b"b\n", b"c\n":
        log(tmp_path, 2, line)
    names = {"stdout.1": "a", "stdout.2": "b", "stdout": "c"}
    assert contents(tmp_path) == {f"rank.0/{n}": f"[0]<stdout>:{x}\n" for n, x in names.items()}


@pytest.mark.parametrize(("before", "after", "name"), [(2, 11, "rank.0"), (11, 2, "rank.00")])
def test_a_resumed_job_adds_to_the_same_files_on_a_new_line(tmp_path, before, after, name):
    log(tmp_path, before, b"cut")
    log(tmp_path, after, b"more\n", resumes=True)
    assert contents(tmp_path) == {f"{name}/stdout": "[0]<stdout>:cut\n[0]<stdout>:more\n"}
    assert len(list(tmp_path.iterdir())) == 11


def test_a_bad_folder_is_refused_only_before_the_job_begins(tmp_path, capsys):
    (blocker := tmp_path / "rank.1").touch()
    with pytest.raises(ValueError, match="cannot write the output"):
        opened(tmp_path, 2)
    output = opened(tmp_path, 1)
    output.create_files(2)
    output.write("stdout", [Line(1, b"lost\n")])
    blocker.unlink()
    output.write("stdout", [Line(1, b"kept\n")])
    assert contents(tmp_path) == {"rank.1/stdout": "[1]<stdout>:kept\n"}
    assert capsys.readouterr().err.count(f"{blocker}/stdout: File exists") == 1


def test_a_full_disk_under_the_logs_and_the_launchers_stdout(tmp_path):
    """There is no room for the folder of the rank that joins either."""
    disturb = """
        print("x" * 9000)
        if (step, size) == (4, 1): hosts("localhost:2"), until_the_launch_ends(state)
    """
    inner = (
        "mount -t tmpfs -o size=8k,nr_inodes=5 none logs; rondel run -np 1 --output-filename logs "
        "--host-discovery-script ./discover python train.py >logs/all"
    )
    script = f"mkdir logs; unshare -rm sh -ec '{inner}'"
    job = elastic.run(script, tmp_path, disturb, {"hosts": "localhost:1"})
    assert_trained(job, tmp_path)
    for name in "logs/all", "logs/rank.0/stdout", "logs/rank.1/stdout":
        assert job.output.count(f"{name}: {FULL}") == 1, job.output


@pytest.mark.thorough
def test_a_full_disk_under_the_launchers_stderr(tmp_path):
    script = "rondel run -np 1 --min-np 1 --gloo --verbose python train.py 2>/dev/full"
    job = elastic.run(script, tmp_path, "if step == 5 and once(step): time.sleep(0.3), die()")
    assert_trained(job, tmp_path)
    assert launches(job) == [(0, 1), (5, 1)] and job.output.count(f"/dev/full: {FULL}") == 1


def test_the_status_is_the_jobs_when_no_stream_can_be_written(tmp_path):
    script = "rondel run -np 1 sh -c 'echo a; echo b >&2; exit 3' >/dev/full 2>&1"
    assert shell.run(script, tmp_path).status == 3
