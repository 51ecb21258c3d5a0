"""Ranks that disagree all get a MismatchError that shows both sides, and the job goes on."""

import re

import pytest
import torch
from harness import data

import rondel.torch as hvd
from rondel._collectives.labels import Label

pytestmark = pytest.mark.several_ranks


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


# What most ranks call and what the odd one calls, each with a pattern for its side of the message.
DISAGREEMENTS = {
    "length": (
        (lambda name: hvd.allreduce(ones(128), name=name), r"\[128\]"),
        (lambda name: hvd.allreduce(ones(96), name=name), r"\[96\]"),
    ),
    "short_and_long": (
        (lambda name: hvd.allreduce(ones(3), name=name), r"\[3\]"),
        (lambda name: hvd.allreduce(ones(500_000), name=name), r"\[500000\]"),
    ),
    "empty": (
        (lambda name: hvd.allreduce(ones(1), name=name), r"\[1\]"),
        (lambda name: hvd.allreduce(ones(0), name=name), r"\[0\]"),
    ),
    "shape": (
        (lambda name: hvd.allreduce(ones(2, 3), name=name), r"\[2, 3\]"),
        (lambda name: hvd.allreduce(ones(3, 2), name=name), r"\[3, 2\]"),
    ),
    "dimensions": (
        (lambda name: hvd.allreduce(ones(1), name=name), r"\[1\]"),
        (lambda name: hvd.allreduce(ones(), name=name), r"\[\]"),
    ),
    "dtype": (
        (lambda name: hvd.allreduce(ones(4), name=name), "float32"),
        (lambda name: hvd.allreduce(ones(4, dtype=torch.int32), name=name), "int32"),
    ),
    "half_types": (
        (lambda name: hvd.allreduce(ones(4, dtype=torch.float16), name=name), r"\bfloat16"),
        (lambda name: hvd.allreduce(ones(4, dtype=torch.bfloat16), name=name), "bfloat16"),
    ),
    "bool_and_bytes": (
        (lambda name: hvd.allreduce(ones(4, dtype=torch.bool), name=name, op=hvd.Max), "bool"),
        (lambda name: hvd.allreduce(ones(4, dtype=torch.uint8), name=name, op=hvd.Max), "uint8"),
    ),
    "complex_and_real": (
        (lambda name: hvd.allreduce(ones(4, dtype=torch.complex64), name=name), "complex64"),
        (lambda name: hvd.allreduce(ones(4, 2), name=name), "float32"),
    ),
    "reduction": (
        (lambda name: hvd.allreduce(ones(4), name=name, op=hvd.Sum), "sum"),
        (lambda name: hvd.allreduce(ones(4), name=name, op=hvd.Max), "max"),
    ),
    "prescale": (
        (lambda name: hvd.allreduce(ones(4), name=name, prescale_factor=0.5), r"0\.5"),
        (lambda name: hvd.allreduce(ones(4), name=name, prescale_factor=0.25), r"0\.25"),
    ),
    "postscale": (
        (lambda name: hvd.allreduce(ones(4), name=name, postscale_factor=0.5), r"0\.5"),
        (lambda name: hvd.allreduce(ones(4), name=name, postscale_factor=0.25), r"0\.25"),
    ),
    "algorithm": (
        (lambda name: hvd.allreduce(ones(9001), name=name, algorithm="ring"), "ring"),
        (lambda name: hvd.allreduce(ones(9001), name=name, algorithm="tree"), "tree"),
    ),
    "root": (
        (lambda name: hvd.broadcast(ones(4), 0, name), r"root\D+0"),
        (lambda name: hvd.broadcast(ones(4), 1, name), r"root\D+1"),
    ),
    "broadcast_length": (
        (lambda name: hvd.broadcast(ones(4), 0, name), r"\[4\]"),
        (lambda name: hvd.broadcast(ones(50_000), 0, name), r"\[50000\]"),
    ),
    "allgather_row": (
        (lambda name: hvd.allgather(ones(2, 3), name), r", 3\]"),
        (lambda name: hvd.allgather(ones(3, 2), name), r", 2\]"),
    ),
    "reducescatter_rows": (
        (lambda name: hvd.reducescatter(ones(10), name), r"\[10\]"),
        (lambda name: hvd.reducescatter(ones(11), name), r"\[11\]"),
    ),
}

# Nothing pairs these with each other, so they fail only when every rank is seen to be stuck.
DEADLOCKS = {
    "names": (
        (lambda: hvd.allreduce(ones(4), name="loss"), "loss"),
        (lambda: hvd.allreduce(ones(4), name="accuracy"), "accuracy"),
    ),
    "collectives": (
        (lambda: hvd.allgather(ones(4)), "allgather"),
        (lambda: hvd.barrier(), "barrier"),
    ),
}


def assert_shows_both_sides(error, usual, odd, odd_rank):
    for (call, pattern), who in (usual, r"ranks? \d"), (odd, rf"rank {odd_rank}\b"):
        line = rf"{who}.*{pattern}.*test_mismatch\.py:{call.__code__.co_firstlineno}\b"
        assert re.search(line, str(error), re.IGNORECASE), f"no {line} in:\n{error}"


def assert_job_is_usable(name=None):
    rank, size = hvd.rank(), hvd.size()
    for length in 5, 9001:
        inputs = data.samples(size, length)
        result = hvd.allreduce(inputs[rank].to(torch.get_default_device()), name=name)
        data.assert_reduced(result, inputs, hvd.Average)


@pytest.mark.parametrize("what", DISAGREEMENTS)
def test_one_rank_disagrees(what, rank, size):
    usual, odd = DISAGREEMENTS[what]
    for name, odd_rank in ("the name", size - 1), (None, 0):
        call, _ = odd if rank == odd_rank else usual
        with pytest.raises(hvd.MismatchError, match=name) as caught:
            call(name)
        assert_shows_both_sides(caught.value, usual, odd, odd_rank)
        assert_job_is_usable(name)


@pytest.mark.layouts("openmpi-3-shm", "mpich-h1h1h2-auto")
@pytest.mark.parametrize("what", DEADLOCKS)
def test_ranks_wait_in_different_calls(what, rank):
    usual, odd = DEADLOCKS[what]
    call, _ = odd if rank == 1 else usual
    with pytest.raises(hvd.MismatchError) as caught:
        call()
    assert_shows_both_sides(caught.value, usual, odd, 1)
    assert_job_is_usable()
    assert_job_is_usable("loss")


def test_every_rank_differs(api, rank, size):
    with pytest.raises(api.MismatchError) as caught:
        api.allreduce(api.array(data.sample(rank, 10 + rank)))
    for other in range(size):
        assert re.search(rf"rank {other}\b.*\[{10 + other}\].*test_mismatch.py", str(caught.value))
    assert isinstance(caught.value, api.RondelError)
    assert isinstance(caught.value, RuntimeError)


@pytest.mark.parametrize("length", [5, 9001])
def test_an_input_in_place_is_left_as_it_was(api, length, rank, size):
    tensor = data.sample(rank, length + (rank == size - 1))
    for call in api.allreduce_, lambda array: api.broadcast_(array, 0):
        array = api.array(tensor)
        with pytest.raises(api.MismatchError):
            call(array)
        data.assert_equal(array, tensor)


def test_it_surfaces_at_synchronize_and_spares_other_calls(rank, size):
    shapes = {"before": 5, "bad": 5 + (rank == 0), "after": 9001}
    names = list(shapes)[:: -1 if rank % 2 else 1]
    handles = {name: hvd.allreduce_async(ones(shapes[name]) * rank, name=name) for name in names}
    with pytest.raises(hvd.MismatchError, match=r"(?s)bad.*test_mismatch\.py:\d+"):
        hvd.synchronize(handles.pop("bad"))
    for name, handle in handles.items():
        torch.testing.assert_close(hvd.synchronize(handle), ones(shapes[name]) * (size - 1) / 2)
    assert_job_is_usable("bad")


@pytest.mark.parametrize("is_labelled", [True, False])
def test_the_remedy_comes_from_a_label_and_not_from_a_name(rank, is_labelled):
    name = "save(), which every rank must call"
    name = Label(name, remedy="Save on every rank.") if is_labelled else name
    with pytest.raises(hvd.MismatchError, match="different calls") as error:
        hvd.allreduce(ones(1), name=name if rank == 0 else "loss")
    remedy = str(error.value).splitlines()[-1]
    assert remedy.startswith("Save on every rank." if is_labelled else "Every rank must make the")
