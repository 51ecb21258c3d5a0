"""The contract that every `Bootstrap` keeps. The layout decides which one is tested."""

import time

import numpy as np
import pytest
from harness import peers

from rondel import _core
from rondel._bootstrap.control_channel import ControlChannel, Topic
from rondel._runtime import world


@pytest.fixture
def bootstrap():
    own = world.current().bootstrap.duplicate()
    yield own
    own.close()


def wait(*requests):
    while requests:
        requests = [is_done for is_done in requests if not is_done()]


def test_collectives(bootstrap, rank, size):
    assert (bootstrap.rank, bootstrap.size) == (rank, size)
    assert bootstrap.allgather({"rank": rank}) == [{"rank": peer} for peer in range(size)]
    sent = [100 * rank + peer for peer in range(size)]
    assert bootstrap.incoming(sent) == sum(100 * peer + rank for peer in range(size))
    assert bootstrap.broadcast(b"from rank %d" % rank) == b"from rank 0"
    wait(bootstrap.start_allgather(np.array([rank + 1]), everyone := np.zeros(size, int)))
    assert everyone.tolist() == list(range(1, size + 1))


@pytest.mark.parametrize("spare", [-1, 0, 1])
def test_a_message_may_fill_whole_frames(bootstrap, rank, spare):
    data = np.random.default_rng(0).bytes(2 * _core.MOST_FRAME_BYTES + spare)
    assert bootstrap.broadcast(b"" if rank else data) == data


@pytest.mark.layouts("store-5-tcp")
def test_a_large_send_lasts_until_it_is_received(bootstrap, rank):
    chunk = np.full(1 << 20, rank, np.uint8)
    if rank == 0:
        is_done = bootstrap.send(chunk, 1, 3)
        time.sleep(0.1)
        assert not is_done()
    peers.meet()
    if rank < 2:
        wait(bootstrap.receive(chunk, 0, 3) if rank else is_done)
        assert not chunk.any()


def test_a_subgroup_numbers_its_ranks_from_zero(bootstrap, rank, size):
    ranks = list(range(size))[::-2][::-1]
    subgroup = bootstrap.subgroup(ranks)
    assert (subgroup is not None) == (rank in ranks)
    if subgroup is not None:
        assert (subgroup.rank, subgroup.allgather(rank)) == (ranks.index(rank), ranks)
        subgroup.close()
    assert bootstrap.subgroup([]) is None


@pytest.mark.several_ranks
def test_messages_are_kept_apart_by_tag_and_by_bootstrap(bootstrap, rank, size):
    other = bootstrap.duplicate()
    routes = [(bootstrap, 1), (bootstrap, 2), (other, 1)]
    sent, received = np.arange(3).reshape(3, 1), np.full((3, 1), -1)
    sends = [way.send(sent[i], (rank + 1) % size, tag) for i, (way, tag) in enumerate(routes)]
    for i, (way, tag) in reversed(list(enumerate(routes))):
        wait(way.receive(received[i], (rank - 1) % size, tag))
    wait(*sends)
    other.close()
    assert received.tolist() == sent.tolist()


def test_closing_a_control_channel_delivers_the_rest(bootstrap, rank, size):
    channel = ControlChannel(bootstrap)
    messages = ["small", bytes(1 << 20), bytes(9 << 20)] if size > 1 else []
    for message in messages:
        channel.send((rank + 1) % size, Topic.TRACE, message)
    assert channel.close() == {Topic.HELLO: [], Topic.TRACE: messages, Topic.TRACE_ENDS: []}
