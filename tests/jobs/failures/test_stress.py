"""A few seconds of stress.py. `make stress` and `make sanitize` run it for longer."""

import re

import pytest
from harness.launcher import TESTS


@pytest.mark.parametrize(
    "layout", [{"ranks": 4}, {"mpi": "mpich", "hosts": ["h1", "h1", "h2"]}], ids=["shm", "hosts"]
)
def test_every_result_is_right(launch, layout):
    job = launch([TESTS / "stress.py", "4"], **layout)
    assert job.status == 0, job.output
    assert int(re.search(r"(\d+) results were right", job.output)[1]) > 0
