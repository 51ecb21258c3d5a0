"""`recv_any` takes the next message of its name from whichever rank has one."""

import random
import time

import pytest
import torch
from harness import data

import rondel.torch as hvd

pytestmark = pytest.mark.several_ranks


@pytest.mark.parametrize("length", [3, 200_001])
def test_every_message_comes_once_and_in_its_senders_order(api, length, rank, size):
    if rank > 0:
        for turn in range(4):
            time.sleep(random.Random(rank * turn).random() / 200)
            api.send(api.array(data.sample(rank, length, seed=turn)), 0)
        return
    turns = dict.fromkeys(range(1, size), 0)
    for _ in range(4 * (size - 1)):
        source = api.recv_any(array := api.array(torch.zeros(length)))
        data.assert_equal(array, data.sample(source, length, seed=turns[source]))
        turns[source] += 1
    assert set(turns.values()) == {4}


def test_all_ranks_may_send_and_receive_at_once(rank, size):
    rooms = [torch.zeros(2, 2).T for _ in range(size - 1)]
    receives = [hvd.recv_any_async(room) for room in rooms]
    for peer in set(range(size)) - {rank}:
        hvd.send(torch.arange(4.0).view(2, 2) + rank, peer)
    sources = list(map(hvd.synchronize, receives))
    assert sorted(sources) == sorted(set(range(size)) - {rank})
    for room, source in zip(rooms, sources, strict=True):
        assert room.tolist() == [[source, source + 1], [source + 2, source + 3]]


def test_it_needs_no_waiter_and_leaves_other_names_alone(rank, size):
    if rank == 0:
        handle = hvd.recv_any_async(room := torch.zeros(1), "wanted")
    elif rank == size - 1:
        other = hvd.send_async(torch.tensor([5.0]), 0, "other")
        hvd.send(torch.tensor([7.0]), 0, "wanted")
    hvd.barrier()
    if rank == 0:
        assert (hvd.synchronize(handle), room.item()) == (size - 1, 7)
        assert hvd.recv(room, size - 1, "other").item() == 5
    elif rank == size - 1:
        hvd.synchronize(other)


def test_silent_ranks_cost_nothing_afterwards(rank, size, counted):
    for turn in range(50):
        if rank == 0:
            assert hvd.recv_any(torch.zeros(1), f"turn {turn}") == 1
        elif rank == 1:
            hvd.send(torch.ones(1), 0, f"turn {turn}")
    hvd.barrier()
    with counted() as counts:
        for turn in range(20):
            if rank == 0:
                assert hvd.recv(torch.zeros(1), size - 1).item() == turn
            elif rank == size - 1:
                hvd.send(torch.tensor([float(turn)]), 0)
    assert counts["negotiations"] <= 1


def test_another_shape_is_a_mismatch(rank):
    if rank < 2:
        with pytest.raises(hvd.MismatchError, match=r"(?s)from rank 1 to rank 0.*\[2\].*\[3\]"):
            hvd.send(torch.ones(3), 0) if rank else hvd.recv_any(torch.ones(2))


def test_it_fails_once_all_other_ranks_have_left(rank, restart):
    if rank == 0:
        with pytest.raises(hvd.PeerError, match=r"called shutdown\(\) without making the message"):
            hvd.recv_any(torch.ones(2))
    restart()
