"""`rondel.spark.run`, on a real Spark."""

import io
import os
import re
import signal
import sys
import time

import cluster_work as work
import pytest
from harness import shell

import rondel

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("spark")]


@pytest.fixture
def run(spark):
    from rondel.spark import run

    return run


def test_ranks_train_like_one_process(run):
    results = run(lambda: (work.train_with_rondel(), work.place()), env={"MINE": 7}, nics=["lo"])
    weights, places = zip(*results, strict=True)
    work.assert_like_one_process(weights, 3)
    work.assert_places(places, 3)
    for _, variables, _ in places:
        assert (variables["MINE"], variables["NCCL_SOCKET_IFNAME"]) == ("7", "lo")


def test_jobs_follow_each_other_and_leave_sparks_workers_as_they_were(run, spark):
    def traces(_):
        return "RANK" in os.environ, "RONDEL_SECRET" in os.environ, rondel.is_initialized()

    assert run(work.total, (10,), {"offset": 5}, num_proc=3) == [65, 66, 67]
    assert run(work.total, num_proc=1, use_gloo=True) == [1]
    first, second = (run(work.secret_and_command_lines, num_proc=2) for _ in range(2))
    assert first[0][0] == first[1][0] != second[0][0]
    assert not any(secret in lines for secret, lines in first)
    assert set(spark.parallelize(range(3), 3).map(traces).collect()) == {(False,) * 3}


def test_large_values_and_added_files_reach_the_ranks(run, spark, tmp_path, monkeypatch):
    (tmp_path / "added.py").write_text("NAME = 'added'")
    spark.addPyFile(str(tmp_path / "added.py"))
    root = sys.modules["pyspark"].SparkFiles.getRootDirectory()
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder != root])
    data = os.urandom(5 << 20)
    assert run(lambda: (__import__("added").NAME, data[::-1]), num_proc=2) == 2 * [
        ("added", data[::-1])
    ]


def test_output_reaches_the_callers_streams_from_the_chosen_python(run, tmp_path, capsys):
    def talk():
        print("rank", os.environ["RANK"], "of", os.environ["THROUGH"])
        print("café", end="", file=sys.stderr)

    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nTHROUGH=mine exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    out, err = io.StringIO(), io.BytesIO()
    options = {"prefix_output_with_timestamp": True, "verbose": 2, "executable": python}
    run(talk, num_proc=2, stdout=out, stderr=err, **options)
    for rank in range(2):
        assert re.search(
            rf"(?m)^\w.*\d{{4}}\[{rank}\]<stdout>:rank {rank} of mine$", out.getvalue()
        )
        assert f"[{rank}]<stderr>:café\n" in err.getvalue().decode()
    assert "Spark's task 1 is rank 1 on" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("how", "error", "text"),
    [
        *work.FAILURES,
        ("kill", rondel.RondelError, r"rank 1 on \S+ was ended by signal 9"),
        ("return", rondel.PeerError, "rank 1"),
    ],
)
def test_the_caller_gets_the_cause_of_a_failure(run, how, error, text):
    out = io.StringIO()
    with pytest.raises(error, match=text) as caught:
        run(lambda: (print(os.getpid()), work.fail(how)), num_proc=2, stdout=out)
    if error is KeyError:
        assert re.search(r"(?s)rank 1 on .*cluster_work.py.* in fail", str(caught.value.__cause__))
    pids = re.findall(r"<stdout>:(\d+)", out.getvalue())
    assert pids
    work.assert_ended(map(int, pids))


def test_drift_that_is_found_at_the_end_keeps_its_cause(run):
    with pytest.raises(rondel.MismatchError, match="bias"):
        run(work.drift, num_proc=2)


def test_a_slow_stream_holds_back_the_output_but_not_a_failure(run, tmp_path):
    written = tmp_path / "written"

    class Slow(io.StringIO):
        def write(self, text):
            time.sleep(0.05)
            return super().write(text)

    def flood():
        rondel.init()
        if rondel.rank() == 1:
            time.sleep(1)
            print("last words")
            raise KeyError("no such shard")
        with written.open("wb", 0) as count:
            for _ in range(1000):
                print("x" * (1 << 15), flush=True)
                count.write(b".")
        time.sleep(60)

    with pytest.raises(KeyError, match="no such shard"):
        run(flood, num_proc=2, stdout=(out := Slow()))
    shown = out.getvalue().count("x") >> 15
    assert 10 < shown < 500 and written.stat().st_size < shown + 16
    assert "last words" in out.getvalue()


def test_a_task_that_is_lost_before_python_starts_leaves_no_rank(run, tmp_path):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\necho $$ > {tmp_path}/pid\nkill -9 $PPID\nexec sleep 60\n")
    python.chmod(0o755)
    with pytest.raises(rondel.RondelError, match=r"is lost|Spark's job has failed"):
        run(work.total, num_proc=1, executable=python)
    work.assert_ended([int((tmp_path / "pid").read_text())])


def test_a_lost_task_ends_the_job(run):
    def lose_task():
        rondel.init()
        if rondel.rank() == 1:
            os.kill(os.getppid(), signal.SIGKILL)
        while True:
            rondel.barrier()

    with pytest.raises(rondel.RondelError, match=r"rank 1 on \S+ is lost|Spark's job has failed"):
        run(lose_task, num_proc=2)


def test_too_few_slots_are_an_error_after_the_timeout_and_are_freed(run):
    with pytest.raises(TimeoutError, match=r"started [0-3] of 4 tasks within 3 s"):
        run(work.total, num_proc=4, start_timeout=3)
    assert run(work.total, num_proc=3, start_timeout=60) == [6, 7, 8]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"use_mpi": True}, ValueError, "no MPI"),
        ({"extra_mpi_args": "-x A"}, ValueError, "no MPI"),
        ({"num_proc": 0}, ValueError, "num_proc must be"),
        ({"env": {"RANK": 0}}, ValueError, "env cannot set RANK"),
        ({"stdout": "log"}, TypeError, "stdout must be an open file"),
        ({"nics": ["missing0"]}, ValueError, "no network interface matches missing0"),
        ({"executable": "/no/python"}, FileNotFoundError, "/no/python"),
    ],
)
def test_bad_arguments_are_refused(run, options, error, text):
    with pytest.raises(error, match=text):
        run(work.total, **{"num_proc": 1} | options)


def test_the_elastic_form_is_refused():
    from rondel.spark import run_elastic

    with pytest.raises(NotImplementedError, match="rondel run --min-np"):
        run_elastic(work.total, num_proc=2)


def test_the_manuals_sample_prints_what_it_says(spark, capsys):
    for code, printed in work.samples("Spark"):
        exec(code, {"__name__": "__main__"})
        assert printed in capsys.readouterr().out


def test_a_script_that_imports_horovod_needs_no_edit(spark_settings, tmp_path):
    script = """
        import os, horovod.spark, pyspark

        def work():
            horovod.init()
            return horovod.allgather_object(horovod.rank()), os.environ["RONDEL_CONVENTIONS"]

        with pyspark.SparkContext("local[2]"):
            print(horovod.spark.run(work))
        try:
            import horovod.spark.torch
        except ImportError as error:
            print(error)
    """
    command = "rondel run --as-horovod -np 1 python p.py"
    job = shell.run(command, tmp_path, files={"p.py": script}, timeout=180)
    assert job.status == 0 and repr([([0, 1], "horovod")] * 2) in job.output, job.output
    assert "Rondel has no estimators" in job.output


def test_the_example_learns(spark_settings, launch, tmp_path):
    job = launch(work.ROOT / "examples/spark_regression.py", mpi=None, cwd=tmp_path, timeout=180)
    assert job.status == 0, job.output
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", job.output)]
    assert len(losses) == 5 and losses[-1] < 0.02 < losses[0]
