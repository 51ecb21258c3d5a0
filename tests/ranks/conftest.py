"""Every test in this folder runs on each rank of a job, after `rondel.init()`."""

import contextlib
import functools
import importlib
import os

import pytest
import standin
import torch
from harness import outside, training
from harness.layouts import Layout
from standin import posing

import rondel
import rondel.torch
from rondel.bench.device import nccl_on_one_gpu


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector):
    found = yield
    if collector.config.getoption("rank_folder") or not (found and isinstance(found, list)):
        return found
    return outside.at_their_layouts(found)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if isinstance(item, outside.Case):
        report.duration += item.seconds[report.when]
    return report


@pytest.fixture
def rank():
    return rondel.rank()


@pytest.fixture
def size():
    return rondel.size()


@pytest.fixture(scope="session")
def layout(pytestconfig):
    return Layout.parse(pytestconfig.getoption("layout")[0])


@pytest.fixture(autouse=True, scope="session")
def device(layout):
    """The device under test. It is torch's default too, so cases seldom need to name it."""
    if layout.gpu == "standin":
        standin.install_cupy()
        posing.install()
    if layout.gpu:
        chosen = rondel.torch.select_gpu()
    if layout.gpu != "cuda":
        return torch.device("cpu")
    if layout.transport == "nccl" and torch.cuda.device_count() < rondel.local_size():
        os.environ.update(nccl_on_one_gpu(rondel.rank()))
    torch.set_default_device(chosen)
    return chosen


@pytest.fixture
def xp(device):
    """The array library of the device under test."""
    return importlib.import_module("numpy" if device.type == "cpu" else "cupy")


class Api:
    """One of Rondel's two interfaces, and `array`, which copies a tensor into its kind of array."""

    def __init__(self, module, array):
        self.module, self.array = module, array

    def __getattr__(self, name):
        return getattr(self.module, name)

    def has(self, dtype):
        return self.module is rondel.torch or dtype is not torch.bfloat16


@pytest.fixture(params=["tensors", "arrays"])
def api(request, device, xp):
    """Runs the case on `rondel.torch` and again on `rondel`."""
    if request.param == "tensors":
        return Api(rondel.torch, lambda tensor: tensor.to(device, copy=True))
    return Api(rondel, lambda tensor: xp.array(tensor.cpu().numpy()))


@pytest.fixture
def counted():
    """After `with counted() as counts:`, it holds what the block added to the engine's counters."""

    @contextlib.contextmanager
    def count():
        statistics = rondel._runtime.world.current().engine.statistics
        before, counts = statistics(), {}
        yield counts
        counts |= {name: value - before[name] for name, value in statistics().items()}
        counts["sent"] = counts["shm_bytes"] + counts["network_bytes"] + counts["nccl_bytes"]

    return count


@pytest.fixture
def restart():
    """`restart(RONDEL_ALGORITHM="tree")` calls `init()` anew. The next case gets a new world."""
    with pytest.MonkeyPatch.context() as patch:

        def start(**settings):
            rondel.shutdown()
            for name, value in settings.items():
                patch.setenv(name, value)
            rondel.init()

        yield start
    start()


@pytest.fixture
def added():
    """`added(ranks)` is the process set of those ranks, which is added until the case ends."""
    sets = {frozenset(range(rondel.size())): rondel.global_process_set}

    def add(ranks):
        if frozenset(ranks) not in sets:
            sets[frozenset(ranks)] = rondel.add_process_set(ranks)
        return sets[frozenset(ranks)]

    yield add
    for process_set in sets.values():
        rondel.remove_process_set(process_set)


@pytest.fixture
def like_one_process(device):
    """`like_one_process(train)`: see `harness.training.compare`."""
    return functools.partial(training.compare, device=device)


@pytest.fixture
def run(device):
    """This rank's side of a training loop, for cases that need no reference."""
    with contextlib.closing(training.OneRank(device)) as side:
        yield side
