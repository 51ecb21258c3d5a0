import pytest

from harness import launcher


@pytest.fixture(scope="session")
def launch():
    """`launch(command, ranks=2, mpi="openmpi", env={}, hosts=None, timeout=120)` runs a job.

    It returns the job's `status` and `output`. See `harness.launcher.launch`.
    """
    return launcher.launch
