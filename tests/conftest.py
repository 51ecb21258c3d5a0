import gc
import os
import textwrap

import pytest
from harness import launcher, layouts

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers and their jobs need the cores


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="add the slow tests, and every layout")
    group = parser.getgroup("ranks", "the cases under tests/ranks")
    group.addoption(
        "--layout",
        action="append",
        help="run them at this layout in place of their own, such as alone, openmpi-3-shm or "
        "mpich-h1h1h2-auto; may be repeated",
    )
    group.addoption("--case-seconds", type=float, default=90, help="when one counts as hung")
    group.addoption("--rank-folder", help="set by the harness: this process is a rank of a job")


def pytest_configure(config):
    config.addinivalue_line("markers", "layouts(*names): where a case under tests/ranks runs")
    config.addinivalue_line("markers", "several_ranks: the case means nothing on one rank")
    config.addinivalue_line("markers", "thorough: too slow for every run")
    config.addinivalue_line("markers", "gpu(*kinds): 'standin', 'cuda', or None for no GPU")
    config.addinivalue_line("markers", "xdist_group(name): these share a worker, and its fixtures")
    try:
        for name in config.getoption("layout") or []:
            layouts.Layout.parse(name)
    except ValueError as error:
        raise pytest.UsageError(error) from None
    if config.getoption("rank_folder"):
        from harness.inside import Rank

        config.pluginmanager.register(Rank(config))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector away from torch's and pytest's objects, which never die.

    Each of its full passes over them would take up to a second.
    """
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    if not config.getoption("thorough"):
        slow = [item for item in items if item.get_closest_marker("thorough")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


@pytest.fixture(scope="session")
def launch():
    """`launch(command, ranks=2, mpi="openmpi", env={}, hosts=None, timeout=120)` runs a job.

    It returns the job's `status` and `output`. See `harness.launcher.launch`.
    """
    return launcher.launch


@pytest.fixture
def program(tmp_path):
    """`program(source, **options)` launches the source as `program.py`, in `tmp_path`."""

    def run(source, timeout=60, **options):
        __tracebackhide__ = True
        path = tmp_path / "program.py"
        path.write_text(textwrap.dedent(source))
        return launcher.launch(path, timeout=timeout, cwd=tmp_path, **options)

    return run
