"""The harness and the references must be able to fail, or the other tests mean nothing."""

import re
import shutil

import pytest
import torch
from harness import data
from harness.launcher import TESTS

from rondel import Average, Max, Sum

CASES = """
import time

import rondel


def test_fails_on_the_last_rank(rank, size):
    assert rank != size - 1, "only here"


def test_passes_after_a_failure(size):
    rondel.barrier()
    assert size == 2


def test_hangs_on_one_rank(rank):
    time.sleep(3600 * rank)
"""


def test_one_ranks_failure_or_hang_fails_the_case(launch, tmp_path):
    shutil.copytree(TESTS, tmp_path / "tests", ignore=shutil.ignore_patterns("test_*"))
    (tmp_path / "tests/ranks/test_cases.py").write_text(CASES)
    (tmp_path / "pytest.ini").write_text("[pytest]\ntestpaths = tests")
    options = ["-v", "--layout=openmpi-2-shm", "--case-seconds=3"]
    job = launch(["-m", "pytest", *options], mpi=None, cwd=tmp_path)
    assert re.findall(r"\] (PASSED|FAILED)", job.output) == ["FAILED", "PASSED", "FAILED"], (
        job.output
    )
    assert re.search(r"(?s)--- rank 1 ---.*only here", job.output)
    assert re.search(r'test_cases.py", line \d+ in test_hangs_on_one_rank', job.output)


@pytest.mark.parametrize("mpi", ["mpich", "torchrun", "hand"])
def test_no_ranks_text_lands_inside_anothers_line(program, mpi, tmp_path):
    """Each rank waits in the middle of a line until the other has begun one too."""
    source = """
        import os, pathlib, sys, time

        class Meeting:
            def __init__(self, folder):
                self.folder = pathlib.Path(folder)

            def __str__(self):
                self.folder.mkdir(exist_ok=True)
                (self.folder / str(os.getpid())).touch()
                while len(os.listdir(self.folder)) < 2:
                    time.sleep(0.01)
                return "ends"

        print("out\\nbegins", Meeting("out"))
        print("error\\nbegins", Meeting("error"), file=sys.stderr)
    """
    job = program(source, mpi=mpi, env={"PYTHONPATH": tmp_path})
    assert (job.status, job.output.splitlines().count("begins ends")) == (0, 4), job.output


def test_a_job_that_outlives_its_limit_fails(program):
    with pytest.raises(pytest.fail.Exception, match="not finished"):
        program("import time\ntime.sleep(3600)", mpi=None, timeout=0.2)


@pytest.mark.parametrize("dtype", data.DTYPES, ids=data.name_of)
def test_the_reference_notices_a_missing_rank(dtype):
    inputs = data.samples(5, 100, dtype)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    wide = wide if dtype.is_floating_point or dtype.is_complex else torch.int64
    stack = torch.stack([each.to(wide) for each in inputs])
    data.assert_reduced(stack.sum(0).to(dtype), inputs, Sum)
    with pytest.raises(AssertionError, match="wrong"):
        data.assert_reduced(stack[1:].sum(0).to(dtype), inputs, Sum)


def test_the_reference_truncates_averages_and_notices_nan():
    inputs = [torch.tensor([-3, 3, 127], dtype=torch.int8), torch.tensor([0, 0, 127]).char()]
    data.assert_reduced(torch.tensor([-1, 1, 127], dtype=torch.int8), inputs, Average)
    for op in Sum, Max:
        with pytest.raises(AssertionError, match="wrong"):
            data.assert_reduced(torch.tensor([torch.nan]), data.samples(2, 1), op)
