"""More elements than a 32-bit count can hold."""

import pytest
import torch
from harness import data

import rondel.torch as hvd

# The period is prime, so an offset that wraps round at a power of two lands on another value.
PERIOD = 1_000_003
ROWS = 2**31 // PERIOD + 1


def rows_that_differ(tensor, row):
    return [index for index, own in enumerate(tensor.view(ROWS, PERIOD)) if (own ^ row).max()]


@pytest.mark.thorough
@pytest.mark.layouts("openmpi-2-shm", "openmpi-2-mpi", "store-2-tcp")
@pytest.mark.gpu(None, "cuda")
def test_allreduce_and_broadcast(rank, size, device):
    rows = [row.to(device) for row in data.samples(size, PERIOD, torch.uint8)]
    tensor = rows[rank].repeat(ROWS)
    assert tensor.numel() > 2**31

    hvd.allreduce_(tensor, op=hvd.Sum)
    total = (sum(row.long() for row in rows) % 256).byte()
    assert rows_that_differ(tensor, total) == []

    tensor += rank
    hvd.broadcast_(tensor, size - 1)
    assert rows_that_differ(tensor, total + (size - 1)) == []


@pytest.mark.thorough
@pytest.mark.layouts("openmpi-2-mpi")
@pytest.mark.gpu(None)
def test_an_object(rank):
    row = data.sample(0, PERIOD, torch.uint8).numpy().tobytes()
    whole = hvd.broadcast_object(row * ROWS if rank == 0 else None)
    assert len(whole) == PERIOD * ROWS
    assert all(whole.startswith(row, index * PERIOD) for index in range(ROWS))
