"""Collectives among some of the ranks."""

import copy
import itertools
import pickle
import random
import sys

import pytest
import torch
from harness import data, peers
from harness.layouts import FEW, GPUS
from harness.training import OneProcess, network, sgd

import rondel
import rondel.torch as hvd

pytestmark = [pytest.mark.layouts(*FEW, "openmpi-h1h2h1h2-auto"), pytest.mark.several_ranks]


def test_every_collective_stays_within_its_set(api, added, rank, size):
    halves = [added(range(parity, size, 2)) for parity in (0, 1)]
    for members in (halves[rank % 2], added([size - 1, *range(1, size - 1)])):
        if not members.included():
            continue
        place, count, options = members.rank(), members.size(), {"process_set": members}
        inputs = [data.sample(r, (count, 20_001)) for r in members.ranks]
        own = api.array(inputs[place])
        data.assert_reduced(api.allreduce(own, **options), inputs, hvd.Average)
        data.assert_reduced(api.grouped_allreduce([own], **options)[0], inputs, hvd.Average)
        data.assert_equal(api.broadcast(own, members.ranks[-1], **options), inputs[-1])
        data.assert_equal(api.allgather(own, **options), torch.cat(inputs))
        rows = [tensor[place : place + 1] for tensor in inputs]
        data.assert_reduced(api.reducescatter(own, **options), rows, hvd.Average)
        data.assert_equal(api.alltoall(own, **options), torch.cat(rows))
        assert api.broadcast_object(rank, members.ranks[-1], **options) == members.ranks[-1]
        assert api.allgather_object(rank, **options) == members.ranks
        api.barrier(members)


@pytest.mark.parametrize("seed", range(5))
def test_overlapping_sets_take_calls_in_any_order(added, seed, rank, size, device):
    sets = [added(pair) for pair in itertools.islice(itertools.combinations(range(size), 2), 4)]
    sets = list(dict.fromkeys([*sets, hvd.global_process_set]))
    calls = [(members, index) for members in sets for index in range(4) if members.included()]
    random.Random(seed * size + rank).shuffle(calls)

    def inputs(members, index):
        return [data.sample(r, 30**index, seed=members.process_set_id) for r in members.ranks]

    handles = [
        hvd.allreduce_async(
            inputs(members, index)[members.rank()].to(device), name=str(index), process_set=members
        )
        for members, index in calls
    ]
    for call, handle in zip(calls, handles, strict=True):
        data.assert_reduced(hvd.synchronize(handle), inputs(*call), hvd.Average)


def test_a_set_that_waits_holds_up_no_other(added, rank, size):
    first_two = added([0, 1])
    if rank == 0:
        handle = hvd.allreduce_async(torch.ones(2), name="late", op=hvd.Sum, process_set=first_two)
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum).item() == size
    if rank == 1:
        handle = hvd.allreduce_async(torch.ones(2), name="late", op=hvd.Sum, process_set=first_two)
    if rank < 2:
        assert hvd.synchronize(handle).tolist() == [2, 2]


def test_the_life_of_a_set(rank, size):
    last = hvd.ProcessSet(iter([size - 1]))
    assert (last.process_set_id, last.size(), last.rank()) == (None, None, None)
    assert not hvd.remove_process_set(last)
    assert not hvd.remove_process_set(hvd.global_process_set)
    with pytest.raises(ValueError, match="unknown process set"):
        hvd.barrier(last)

    assert hvd.add_process_set(last) is last is copy.deepcopy(last)
    assert (last.process_set_id, last.ranks, last.size()) == (1, [size - 1], 1)
    assert pickle.loads(pickle.dumps(last)).process_set_id == 1
    assert last.included() == (rank == size - 1)
    for ranks in ([size - 1], range(size)):
        with pytest.raises(ValueError, match="added already"):
            hvd.add_process_set(ranks)
    if last.included():
        with pytest.raises(ValueError, match="root_rank is 0, but the process set has rank"):
            hvd.broadcast(torch.ones(1), 0, process_set=last)
    else:
        with pytest.raises(ValueError, match=f"rank {rank} is not in"):
            hvd.allreduce(torch.ones(1), process_set=last)

    assert hvd.remove_process_set(last)
    first = hvd.add_process_set([0])
    assert (last.process_set_id, first.process_set_id) == (None, 1)
    assert hvd.remove_process_set(first)


def test_bad_and_disputed_sets_are_refused(rank, size):
    for ranks in ([0, 0], [size], [-1], [0.5], 3):
        with pytest.raises(ValueError, match="ranks"):
            hvd.add_process_set(ranks)
    with pytest.raises(hvd.MismatchError, match=r"(?s)add_process_set.*rank 1 +\[1\]"):
        hvd.add_process_set([rank])
    hvd.barrier()


def test_errors_name_ranks_of_the_job(added, rank, size):
    members = added([size - 2, size - 1])
    if members.included():
        with pytest.raises(hvd.MismatchError, match=f"rank {size - 1} .*root_rank={size - 1}"):
            hvd.broadcast(torch.ones(1), rank, process_set=members)


def test_an_optimizer_trains_within_its_set(added, run, rank, size, device):
    members = added([0, size - 1])
    torch.manual_seed(0)
    twin = network()
    torch.manual_seed(rank if members.included() else 0)
    model = network()
    run.steps(model, run.wrap(model, sgd(model.parameters()), process_set=members))
    whose = members.ranks if members.included() else [rank]
    OneProcess(device).steps(twin, sgd(twin.parameters()), ranks=whose)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-11)


@pytest.mark.layouts("openmpi-3-shm", "mpich-h1h1h2-auto", GPUS[0])
class TestInit:
    @pytest.fixture(autouse=True)
    def between_worlds(self, restart):
        rondel.shutdown()

    @pytest.fixture
    def world(self):
        return sys.modules["mpi4py.MPI"].COMM_WORLD

    def test_with_a_communicator_or_with_ranks(self, world):
        half = world.Split(world.rank % 2, -world.rank)
        ranks = list(range(world.rank % 2, world.size, 2))[::-1]
        for comm in (half, ranks):
            hvd.init(comm)
            assert (hvd.rank(), hvd.size()) == (ranks.index(world.rank), len(ranks))
            assert hvd.allgather(torch.tensor([world.rank])).tolist() == ranks
            hvd.shutdown()
        half.Free()
        for comm in ([world.size], [(world.rank + 1) % world.size], "all"):
            with pytest.raises(ValueError, match="comm"):
                hvd.init(comm)

    def test_with_process_sets(self, world):
        half = world.Split(world.rank % 2, world.rank)
        by_ranks, by_comm = hvd.ProcessSet([1, 0]), hvd.ProcessSet(half)
        hvd.init(world, [by_ranks, by_comm])
        assert hvd.global_process_set.mpi_comm is world
        assert by_comm.ranks == list(range(world.rank % 2, world.size, 2))
        assert hvd.allgather_object(world.rank, process_set=by_comm) == by_comm.ranks
        assert by_ranks.process_set_id == 1
        hvd.shutdown()
        assert by_ranks.process_set_id is None
        hvd.init(process_sets="dynamic")
        half.Free()

    def test_a_rank_that_leaves_fails_those_that_wait_for_it_in_any_group(self, world):
        hvd.init()
        members = hvd.add_process_set([0, 1])
        if world.rank == 0:
            with pytest.raises(hvd.PeerError, match="rank 1 called shutdown"):
                hvd.allreduce(torch.ones(1), process_set=members)
            with pytest.raises(hvd.PeerError, match="message from rank 2 to rank 0"):
                hvd.recv(torch.ones(1), 2)
        elif world.rank == 1:
            hvd.send_async(torch.ones(1), 2)
        hvd.shutdown()
        peers.meet()
