"""The barrier."""

import time

import pytest
import torch
from harness import peers

import rondel.torch as hvd

pytestmark = pytest.mark.several_ranks


def test_no_rank_leaves_before_the_last_has_come(api, rank, size):
    for late in range(size):
        if rank == late:
            time.sleep(0.02)
        came = time.monotonic()  # The hosts of a test share one clock.
        api.barrier()
        left = time.monotonic()
        assert left > max(peers.gather(came))


def test_a_call_that_only_some_have_made_does_not_hold_it_up(rank, size):
    def start():
        return hvd.allreduce_async(torch.tensor([rank]), name="straddles", op=hvd.Sum)

    if rank == 0:
        handle = start()
    hvd.barrier()
    if rank != 0:
        handle = start()
    assert hvd.synchronize(handle).item() == sum(range(size))
