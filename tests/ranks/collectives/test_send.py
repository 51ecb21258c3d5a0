"""Messages from one rank to another."""

import numpy as np
import pytest
import torch
from harness import data
from harness.layouts import FEW

import rondel
import rondel.torch as hvd

pytestmark = [pytest.mark.layouts(*FEW), pytest.mark.several_ranks]


@pytest.mark.parametrize("length", [0, 3, 300_001])
def test_a_tensor_goes_down_a_chain(api, length, rank, size):
    sent = data.sample(0, length, torch.int16)
    own = api.array(sent if rank == 0 else torch.zeros_like(sent))
    if rank > 0:
        assert api.recv(own, rank - 1) is own
    if rank < size - 1:
        assert api.send(own, rank + 1) is None
    data.assert_equal(own, sent)


def test_all_ranks_send_to_all_at_once_and_messages_keep_their_order(api, rank, size):
    others = [other for other in range(size) if other != rank]

    def message(sender, receiver, index):
        return data.sample(sender, 50_000**index, seed=receiver)

    sends = [
        api.send_async(api.array(message(rank, other, index)), other)
        for other in others
        for index in (1, 0)
    ]
    for other in others:
        for index in (1, 0):
            expected = message(other, rank, index)
            data.assert_equal(api.recv(api.array(torch.zeros_like(expected)), other), expected)
    assert [api.synchronize(handle) for handle in sends] == [None] * len(sends)


def test_named_messages_come_in_any_order_and_land_in_views(rank):
    if rank == 0:
        sends = [
            hvd.send_async(torch.full([3], v), 1, name) for name, v in (("a", 1.0), ("b", 2.0))
        ]
        for handle in sends:
            hvd.synchronize(handle)
    elif rank == 1:
        matrix = torch.zeros(3, 2)
        hvd.recv(matrix[:, 0], 0, "b")
        hvd.synchronize(hvd.recv_async(matrix[:, 1], 0, "a"))
        assert matrix.tolist() == [[2, 1]] * 3


@pytest.mark.gpu(None)
def test_memory_that_cannot_be_written_can_be_sent(rank, tmp_path):
    if rank == 0:
        np.save(tmp_path / "array.npy", np.arange(5))
        rondel.send(np.load(tmp_path / "array.npy", mmap_mode="r"), 1)
    elif rank == 1:
        assert rondel.recv(np.zeros(5, int), 0).tolist() == [0, 1, 2, 3, 4]


def test_another_shape_is_a_mismatch_on_both_sides(rank, size):
    call, peer = (hvd.send, size - 1) if rank == 0 else (hvd.recv, 0)
    if rank in (0, size - 1):
        with pytest.raises(hvd.MismatchError, match=f"message from rank 0 to rank {size - 1}"):
            call(torch.ones(2 + rank), peer)
        call(own := torch.full([2], float(rank + 1)), peer)
        assert own.tolist() == [1, 1]


@pytest.mark.layouts("openmpi-2-shm")
def test_two_ranks_that_both_send_first_get_an_error(rank):
    if rank < 2:
        with pytest.raises(hvd.MismatchError, match="_async"):
            hvd.send(torch.ones(1), 1 - rank)


def test_bad_peers_are_refused(rank, size):
    for peer, complaint in ((rank, "itself"), (size, "the ranks are"), (-1, "the ranks are")):
        with pytest.raises(ValueError, match=complaint):
            hvd.send(torch.ones(1), peer)
