"""Lets ranks compare notes through mpi4py or files, so that no check needs the code under test."""

import collections
import hashlib
import os
import pickle
import socket
import sys
import time

import torch

folder = None
"""In a job with no MPI, the ranks leave their notes here."""
_gathers = collections.Counter()


def gather(value, tag=0):
    """Every rank's `value`, in rank order. Also a barrier. Tag 1 marks the end of a case."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized():
        return _gather_in_files(value, tag) if folder and "WORLD_SIZE" in os.environ else [value]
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


def _gather_in_files(value, tag):
    name = f"note-{_gathers[1]}-{tag}-{0 if tag else _gathers[0]}"
    _gathers[tag] += 1
    if tag:  # A failed case may have left the ranks' counts apart.
        _gathers[0] = 0
    notes = [folder / f"{name}-{rank}" for rank in range(int(os.environ["WORLD_SIZE"]))]
    own = notes[int(os.environ["RANK"])]
    own.with_suffix(".new").write_bytes(pickle.dumps(value))
    own.with_suffix(".new").rename(own)
    for note in notes:
        while not note.exists():
            time.sleep(2e-4)
    return [pickle.loads(note.read_bytes()) for note in notes]


def meet():
    """Wait for every rank."""
    gather(None)


def on_first(action):
    """Run the action on rank 0, while the other ranks stand still."""
    own = os.getpid(), socket.gethostname()
    if gather(own)[0] == own:
        action()
    meet()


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
