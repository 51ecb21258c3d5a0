"""What follows from where ranks are, and from who started them."""

import math

import pytest

from rondel._bootstrap import launchers, topology
from rondel._bootstrap.topology import Place


def place(cores, host="a", kernel="k", quota=math.inf):
    return Place(host, kernel, frozenset(cores), quota)


@pytest.mark.parametrize(
    ("places", "spins"),
    [
        ([place({0, 1})] * 2, True),
        ([place({0, 1})] * 3, False),
        ([place({0}), place({1})], True),
        ([place({0}), place({0}), place({1, 2, 3})], False),
        ([place(range(64), quota=1.5)] * 2, False),
        ([place({0}), place({0}, host="container")], False),
        ([place({0}), place({0}, host="b", kernel="other")], True),
    ],
)
def test_a_rank_spins_only_on_a_core_of_its_own(places, spins):
    assert topology.has_own_core(places, 0) == spins


def test_hosts_and_local_ranks_however_ranks_are_dealt_out():
    hosts = topology.host_numbers([place({0}, host=name) for name in "bacab"])
    assert hosts == [0, 1, 2, 1, 0]
    assert topology.local_ranks(hosts) == [0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("environment", "size"),
    [
        ({}, None),
        ({"SLURM_NTASKS": "8", "WORLD_SIZE": "8"}, None),
        ({"SLURM_STEP_NUM_TASKS": "2", "OMPI_COMM_WORLD_SIZE": "16"}, 16),
    ],
)
def test_the_innermost_launcher_gives_the_size(environment, size):
    assert (launchers.launched_size(environment) or (None, None))[1] == size


@pytest.mark.parametrize(
    ("cores", "threads", "advice"),
    [
        ([{0}, {1}], 1, "--bind-to none"),
        ([range(16)] * 2, 16, "OMP_NUM_THREADS=8"),
        ([range(16)] * 2, 8, None),
        ([range(8), range(8, 16)], 8, None),
    ],
)
def test_plain_mpirun_is_told_if_it_wastes_cores(cores, threads, advice):
    places = [topology.Place("a", "boot", frozenset(own), float("inf")) for own in cores]
    text = topology.advice_on_cores(places, 0, threads, available=16)
    assert advice in text if advice else not text


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({}, math.inf),
        ({"job/task/cpu.max": "max 100000"}, math.inf),
        ({"job/task/cpu.max": "400000 100000", "job/cpu.max": "150000 100000"}, 1.5),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 0.5),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_the_quota_is_the_least_of_any_enclosing_cgroup(monkeypatch, files, quota):
    lines = {f"/sys/fs/cgroup/{name}": line for name, line in files.items()}
    lines["/proc/self/cgroup"] = "0::/job/task"
    monkeypatch.setattr(topology, "kernel", lambda: "k")  # Its cache would outlive the false files.
    monkeypatch.setattr(topology, "_first_line", lambda path: lines.get(path, ""))
    assert Place.here().quota == quota
