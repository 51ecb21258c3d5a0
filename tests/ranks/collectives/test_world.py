"""Ranks and sizes, the paths that data takes, and starting again after `shutdown()`."""

import math
import os
import socket

import pytest
import torch
from harness import data, peers
from harness.layouts import FEW
from harness.training import network, sgd

import rondel
import rondel.torch as hvd
from rondel._bootstrap import topology
from rondel._runtime import world
from rondel._settings import ALGORITHMS
from rondel.torch._optimizer import cores

FORCED = [name for name in ALGORITHMS[1:] if name != "servers"]  # That setting needs servers.
LENGTH = 1 << 18


def test_ranks_and_sizes_follow_the_placement(api, layout):
    hosts = peers.gather(socket.gethostname())
    assert tuple(hosts) == (layout.hosts or (hosts[0],) * layout.ranks)
    assert peers.gather(api.rank()) == list(range(layout.ranks))
    assert api.size() == layout.ranks

    me = api.rank()
    local_ranks = [hosts[:rank].count(host) for rank, host in enumerate(hosts)]
    assert (api.local_rank(), api.local_size()) == (local_ranks[me], hosts.count(hosts[me]))
    # As in Horovod, the ranks across are those with the same local rank.
    across = [rank for rank, local in enumerate(local_ranks) if local == local_ranks[me]]
    assert (api.cross_rank(), api.cross_size()) == (across.index(me), len(across))


@pytest.mark.several_ranks
@pytest.mark.parametrize("length", [1, LENGTH])
def test_data_takes_the_transport_that_was_asked_for(layout, counted, length):
    with counted() as counts:
        hvd.allreduce(torch.ones(length), algorithm="ring")
    everyone = peers.gather(counts)
    hosts = len(set(layout.hosts or ["here"]))
    shm, network = (sum(each[f"{way}_bytes"] for each in everyone) for way in ("shm", "network"))
    assert (shm > 0) == (layout.transport not in ("mpi", "tcp") and hosts < layout.ranks)
    assert (network > 0) == (layout.transport in ("mpi", "tcp") or hosts > 1)


@pytest.mark.several_ranks
def test_describe_names_the_transports(layout):
    hosts = len(set(layout.hosts or ["here"]))
    text = rondel.describe()
    assert f"{layout.ranks} ranks" in text
    if layout.transport in ("mpi", "tcp") or hosts == layout.ranks:
        assert "shared memory" not in text
    elif rondel.local_size() > 1:
        assert "shared memory" in text
    if layout.transport in ("mpi", "tcp") or hosts > 1:
        is_mpi = layout.has_mpi and layout.transport != "tcp"
        assert ("MPI," if is_mpi else f"TCP on {'eth0' if hosts > 1 else 'lo'},") in text


@pytest.mark.several_ranks
def test_vendor_leaves_the_data_to_its_library_and_what_that_lacks_to_ring(counted, layout):
    with counted() as floats:
        hvd.allreduce(torch.ones(LENGTH), algorithm="vendor")
    with counted() as shorts:
        hvd.allreduce(torch.ones(LENGTH, dtype=torch.int16), op=hvd.Sum, algorithm="vendor")
    assert (shorts["vendor"], shorts["ring"]) == (0, 1) and shorts["sent"] > LENGTH / 10
    if layout.transport == "nccl" or (layout.has_mpi and layout.transport != "tcp"):
        assert (floats["vendor"], floats["ring"]) == (1, 0) and floats["sent"] < LENGTH / 10
    else:
        assert (floats["vendor"], floats["ring"]) == (0, 1)


@pytest.mark.several_ranks
@pytest.mark.parametrize("algorithm", [name for name in FORCED if name != "vendor"])
def test_an_algorithm_runs_when_asked_and_sends_what_its_formula_says(algorithm, counted, size):
    with counted() as counts:
        hvd.allreduce(torch.ones(LENGTH), algorithm=algorithm)
    assert {name: counts[name] for name in FORCED} == {name: name == algorithm for name in FORCED}
    assert (counts["operations"], counts["negotiations"]) == (1, 0)

    rounds = size.bit_length() - 1
    doubling = 2**rounds * rounds + 2 * (size - 2**rounds)
    copies = doubling if algorithm == "doubling" else 2 * (size - 1)
    sent = sum(peers.gather(counts["sent"]))
    assert sent == pytest.approx(copies * 4 * LENGTH, rel=0.01)


@pytest.mark.layouts("openmpi-3-shm", "openmpi-5-mpi")
@pytest.mark.gpu(None)
def test_auto_suits_the_algorithm_to_the_size(counted):
    with counted() as small:
        hvd.allreduce(torch.ones(1))
    with counted() as large:
        hvd.allreduce(torch.ones(1 << 21))
    assert (small["doubling"], large["direct"]) == (1, 1)


def test_a_second_init_changes_nothing(api, rank):
    handle = api.allreduce_async(api.array(torch.tensor([float(rank)])), op=rondel.Min)
    api.init()
    assert api.is_initialized()
    assert api.synchronize(handle).tolist() == [0]


def test_init_works_again_after_shutdown(rank, size):
    for seed in range(2):
        hvd.shutdown()
        assert not hvd.is_initialized()
        assert not rondel.is_initialized()
        hvd.shutdown()
        hvd.init()
        assert (hvd.rank(), hvd.size()) == (rank, size)
        inputs = data.samples(size, 50_001, seed=seed)
        result = hvd.allreduce(inputs[rank].to(torch.get_default_device()))
        data.assert_reduced(result, inputs, hvd.Average)


@pytest.mark.layouts(*FEW)
def test_calls_without_a_world_ask_for_init(api, restart):
    api.shutdown()
    for name in "rank", "size", "local_rank", "local_size", "cross_rank", "cross_size":
        with pytest.raises(ValueError, match=r"init\(\)"):
            getattr(api, name)()
    with pytest.raises(rondel.RondelError, match=r"init\(\)"):
        api.allreduce(api.array(torch.ones(3)))
    with pytest.raises(rondel.RondelError, match=r"init\(\)"):
        api.barrier()


@pytest.mark.several_ranks
@pytest.mark.layouts("mpich-h1h1h2-auto")
@pytest.mark.parametrize("algorithm", FORCED)
def test_the_algorithm_setting_is_the_default(algorithm, restart, counted, rank):
    restart(RONDEL_ALGORITHM=[algorithm, algorithm.upper(), f" {algorithm.title()}\t"][rank % 3])
    other = next(name for name in FORCED if name != algorithm)
    with counted() as counts:
        hvd.allreduce(torch.ones(LENGTH))
        hvd.allreduce(torch.ones(LENGTH // 16))
        hvd.allreduce(torch.ones(LENGTH), algorithm=other)
    assert (counts[algorithm], counts[other]) == (2, 1)


@pytest.mark.layouts("openmpi-2-shm")
@pytest.mark.parametrize(
    ("setting", "used", "unused"),
    [
        (" MPI ", "network", "shm"),
        ("Tcp", "network", "shm"),
        ("Shm", "shm", "network"),
        ("AUTO\n", "shm", "network"),
    ],
    ids=["mpi", "tcp", "shm", "auto"],
)
@pytest.mark.gpu(None)
def test_the_transport_setting_ignores_case_and_space(restart, counted, setting, used, unused):
    restart(RONDEL_TRANSPORT=setting)
    with counted() as counts:
        hvd.allreduce(torch.ones(LENGTH))
    assert counts[f"{used}_bytes"] >= 4 * LENGTH
    assert counts[f"{unused}_bytes"] == 0


@pytest.mark.several_ranks
@pytest.mark.layouts("openmpi-2-shm")
def test_init_works_once_settings_that_differed_agree(restart, rank, size):
    with pytest.raises(rondel.MismatchError, match="RONDEL_ALGORITHM"):
        restart(RONDEL_ALGORITHM="ring" if rank else "tree")
    restart(RONDEL_ALGORITHM="ring")
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == size


@pytest.mark.several_ranks
@pytest.mark.layouts("openmpi-2-shm")
def test_plain_mpirun_gets_one_warning_about_its_binding(run, monkeypatch, capsys, rank, size):
    places = [topology.Place("a", "boot", frozenset({core}), math.inf) for core in range(size)]
    with monkeypatch.context() as patch:
        patch.setattr(world.current(), "places", places)
        patch.setattr(os, "sched_getaffinity", lambda pid: range(64))
        patch.setenv("OMPI_COMM_WORLD_SIZE", str(size))
        cores.advise.cache_clear()
        for model in network(), network():
            run.wrap(model, sgd(model.parameters()))
    assert capsys.readouterr().err.count("--bind-to none") == (rank == 0)


@pytest.mark.layouts("mpich-h1h1h2-auto")
@pytest.mark.parametrize("visible", [1, 8])
def test_a_ranks_gpu_is_one_of_those_that_it_sees(monkeypatch, visible):
    chosen = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    expected = torch.device("cuda", 0 if visible == 1 else hvd.local_rank())
    assert [hvd.select_gpu()] == chosen == [expected]
