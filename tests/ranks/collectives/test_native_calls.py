"""The native path and the general one give the same results, and meet each other across ranks."""

import inspect
import random
import sys

import numpy as np
import pytest
import torch
from harness import data

import rondel
import rondel.torch as hvd

pytestmark = pytest.mark.gpu(None)


def python_calls(call):
    """Return how many of Rondel's Python functions a call runs, once it has been made before."""
    call()
    files = []
    sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_globals))
    try:
        call()
    finally:
        sys.setprofile(None)
    return sum(each["__name__"].startswith("rondel") for each in files)


def test_the_usual_options_run_no_python(size):
    hvd.init(process_sets=[everyone := hvd.ProcessSet(range(size))])
    tensor, array, whole = torch.zeros(size), np.zeros(size), torch.zeros(size * size)
    calls = [
        lambda: hvd.allreduce_(tensor, name="loss"),
        lambda: hvd.allreduce(tensor, prescale_factor=random.Random(0).random(), op=hvd.Sum),
        lambda: hvd.allreduce_(tensor, process_set=everyone),
        lambda: hvd.allreduce_(array),
        lambda: rondel.allreduce(array, None, "loss", rondel.Max),
        lambda: rondel.broadcast_(array, 0),
        lambda: hvd.allgather(tensor, out=whole),
        lambda: hvd.alltoall(whole, out=whole.clone()),
    ]
    assert [python_calls(call) for call in calls] == [0] * len(calls)


@pytest.mark.parametrize("seed", range(3))
def test_any_rank_may_take_either_path(api, rank, size, added, seed):
    common, own = random.Random(seed), random.Random(f"{seed} {rank}")
    for step in range(60):
        members = sorted(common.sample(range(size), common.choice([size, min(size, 2)])))
        ranks, length = added(members), common.choice([1, 3, 3000]) * len(members)
        inputs = data.samples(size, (length, 2), common.choice(data.FLOATS[2:]), seed=step)
        options = {"name": common.choice([None, "a", "é" * 40]), "process_set": ranks}
        kind, root = common.choice(["allreduce", "broadcast", "allgather"]), common.choice(members)
        pre, post = common.choice([1, 0.5, step + 1]), common.choice([1.0, 2.0])
        if rank not in members:
            continue
        suffix = "" if kind == "allgather" else own.choice(["", "_", "_async", "_async_"])
        function = getattr(api, kind + suffix)
        function = inspect.unwrap(function) if own.random() < 0.3 else function
        if kind == "allreduce":
            options |= {"op": api.Sum, "prescale_factor": pre, "postscale_factor": post}
        options |= {"root_rank": root} if kind == "broadcast" else {}
        if not suffix.endswith("_") and own.random() < 0.5:
            copies = len(members) if kind == "allgather" else 1
            options["out"] = api.array(inputs[rank].repeat(copies, 1))
        result = function(api.array(inputs[rank]), **options)
        result = api.synchronize(result) if "async" in suffix else result
        assert result is options.get("out", result)
        theirs = [inputs[member] for member in members]
        if kind == "allreduce":
            data.assert_reduced(result, [each * pre for each in theirs], api.Sum, factor=post)
        else:
            data.assert_equal(result, inputs[root] if kind == "broadcast" else torch.cat(theirs))


def test_a_call_that_finishes_at_once_keeps_its_name_and_its_handle(api, rank):
    for _ in range(20):
        own = api.array(torch.tensor([float(rank)]))
        api.barrier()
        named, unnamed = api.allreduce_async(own, name="x"), api.allreduce_async_(own * 0)
        for again in api.allreduce, api.allreduce_async:
            with pytest.raises(ValueError, match='"x" is still in flight'):
                again(own, name="x")
        assert api.synchronize(named).item() == pytest.approx((api.size() - 1) / 2)
        while not api.poll(unnamed):
            pass
        assert api.synchronize(unnamed).item() == 0
        assert api.synchronize(named) is api.synchronize(unnamed) is None


def test_arrays_that_are_not_plain_take_the_general_way(rank, size):
    values = np.arange(6, dtype=np.float32) * (rank + 1)
    expected = (np.arange(6) * size).tolist()
    unaligned = np.frombuffer(bytearray(25), np.float32, offset=1)
    unaligned[:] = values
    for _ in range(2):
        for array in values, values.astype(">f4"), values.repeat(2)[::2], unaligned:
            assert rondel.allreduce(array, op=rondel.Max).tolist() == expected
        with pytest.raises(ValueError, match="read-only"):
            rondel.allreduce_(np.frombuffer(bytes(8), np.float32))
        with pytest.raises(ValueError, match="must be finite"):
            rondel.allreduce(values, prescale_factor=float("inf"))
        with pytest.raises(ValueError, match="cannot be scaled"):
            rondel.allreduce(values > 0, op=rondel.Max, prescale_factor=2)


def test_a_transform_and_a_type_of_fewer_bits_take_the_general_way(size):
    constant = torch.ones(4)
    for _ in range(3):
        slope = torch.func.grad(lambda x: (x * hvd.allreduce(constant, name="c", op=hvd.Sum)).sum())
        assert slope(constant).tolist() == [size] * 4
        hvd.allreduce_(torch.zeros(4, dtype=torch.uint8), op=hvd.Sum)
        with pytest.raises(ValueError, match="Sum of uint4"):
            hvd.allreduce_(torch.zeros(4, dtype=torch.uint8).view(torch.uint4), op=hvd.Sum)
