"""Lets ranks compare notes through mpi4py, so that no check depends on the code under test."""

import hashlib
import sys
import time

import torch


def gather(value, tag=0):
    """Every rank's `value`, in rank order. Also a barrier."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized():
        return [value]
    world = mpi.COMM_WORLD
    sends = [world.isend(value, rank, tag) for rank in range(world.size)]
    values = []
    for rank in range(world.size):
        # MPI's own waits spin, which starves the other ranks when they outnumber the cores.
        while not (message := world.improbe(rank, tag)):
            time.sleep(1e-4)
        values.append(message.recv())
    mpi.Request.waitall(sends)
    return values


def meet():
    """Wait for every rank."""
    gather(None)


def fingerprint(*tensors):
    digest = hashlib.sha256()
    for tensor in tensors:
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        flat.copy_(tensor.detach().flatten())
        digest.update(flat.view(torch.uint8).numpy())
    return digest.hexdigest()[:16]


def assert_same_bits(*tensors):
    __tracebackhide__ = True
    by_rank = gather(fingerprint(*tensors))
    assert len(set(by_rank)) == 1, f"ranks hold different bits: {by_rank}"


def wait_until(condition, seconds=20):
    """Whether `condition()` came true within the time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(1e-3)
    return True
