"""With `out=`, every collective gives the result that it would have put into a new array."""

import pytest
import torch
from harness import data

import rondel.torch as hvd
from rondel import MismatchError, Sum

CALLS = {
    "allreduce": {},
    "allgather": {},
    "broadcast": {"root_rank": 0},
    "reducescatter": {},
    "alltoall": {},
    "reduce": {"root_rank": 0},
    "gather": {"root_rank": 0},
    "scatter": {"root_rank": 0},
}


def result_of(api, call, array, suffix="", **options):
    outcome = getattr(api, call + suffix)(array, **CALLS[call], **options)
    outcome = api.synchronize(outcome) if suffix else outcome
    return outcome[0] if isinstance(outcome, tuple) else outcome


@pytest.mark.parametrize("call", CALLS)
def test_the_result_lands_in_out_whatever_its_strides(api, call, rank, size):
    for rows, suffix, step in (2, "", 1), (2, "_async", 2), (9001, "", 2), (9001, "_async", 1):
        array = api.array(data.sample(rank, (rows * size, 3)))
        expected = result_of(api, call, array)
        room = api.array(torch.zeros(len(expected), 3 * step))
        result = result_of(api, call, array, suffix, out=(out := room[:, ::step]))
        data.assert_equal(result, expected)
        assert result is out or (call in ("reduce", "gather") and rank > 0)


@pytest.mark.parametrize("call", CALLS)
def test_out_may_overlap_the_input_anywhere(api, call, rank, size):
    length = 30_000 * size
    own = data.sample(rank, length)
    expected = result_of(api, call, api.array(own))
    middle = (size + 1) * length
    for shift in 0, 1, -1, rank * length // size, -rank * length:
        memory = api.array(torch.zeros(2 * middle))
        memory[middle : middle + length] = api.array(own)
        out = memory[middle + shift : middle + shift + len(expected)]
        result = result_of(api, call, memory[middle : middle + length], out=out)
        data.assert_equal(result, expected, f"shifted by {shift}")


@pytest.mark.several_ranks
def test_out_may_overlap_the_input_where_equal_rows_would_have_put_it(api, rank, size):
    inputs = [data.sample(other, 150_000 if other == 0 else 100_000) for other in range(size)]
    for call, options in ("allgather", {}), ("gather", {"root_rank": 1}):
        out = api.array(torch.zeros(sum(map(len, inputs))))
        own = out[rank * len(inputs[rank]) :][: len(inputs[rank])]
        own[...] = api.array(inputs[rank])
        getattr(api, call)(own, out=out, **options)
        if rank == 1:
            data.assert_equal(out, torch.cat(inputs))


@pytest.mark.parametrize("call", ["allreduce", "allgather", "reducescatter"])
@pytest.mark.parametrize("suffix", ["", "_async"])
def test_grouped_calls(api, call, suffix, rank, size):
    arrays = [api.array(data.sample(rank, (size + 1, 2), d)) for d in (torch.float32, torch.int64)]
    expected = getattr(api, f"grouped_{call}")(arrays)
    outs = [api.array(torch.zeros_like(data.on_cpu(one))) for one in expected]
    outcome = getattr(api, f"grouped_{call}{suffix}")(arrays, out=iter(outs))
    results = api.synchronize(outcome) if suffix else outcome
    for result, out, wanted in zip(results, outs, expected, strict=True):
        assert result is out
        data.assert_equal(result, wanted)
    with pytest.raises(ValueError, match="out has 1 arrays, but must have 2"):
        getattr(api, f"grouped_{call}{suffix}")(arrays, out=outs[:1])


def test_a_compressors_result_lands_in_out(size):
    class Doubling:
        compress = staticmethod(lambda tensor: (2 * tensor.double(), None))
        decompress = staticmethod(lambda tensor, _: (tensor / 2).float())

    for compression in hvd.Compression.fp16, Doubling:
        out = torch.zeros(3)
        assert hvd.allreduce(torch.ones(3), compression=compression, op=Sum, out=out) is out
        assert out.tolist() == [size] * 3


def test_an_out_that_cannot_hold_the_result_is_refused_before_anything_is_sent(api, counted):
    array = api.array(torch.ones(2, 3))
    with counted() as counts:
        with pytest.raises(ValueError, match=r"out is float32 \[3, 2\], but .* float32 \[2, 3\]"):
            api.allreduce(array, out=api.array(torch.ones(3, 2)))
        with pytest.raises(ValueError, match=r"out is int64 \[6, 3\], but the result is float32"):
            api.allgather(array, out=api.array(torch.ones(6, 3, dtype=torch.int64)))
        with pytest.raises(TypeError, match="but got list"):
            api.broadcast(array, 0, out=[0.0] * 6)
    assert counts["operations"] == 0


def test_rows_that_do_not_fit_are_named_and_leave_out_alone(api, size):
    out = api.array(torch.zeros(2 * size + 1))
    with pytest.raises(
        MismatchError, match=f"out has {len(out)} rows, but {2 * size} came: 2 from"
    ):
        api.allgather(api.array(torch.ones(2)), out=out)
    assert not data.on_cpu(out).any()


@pytest.mark.parametrize("suffix", ["", "_async"])
@pytest.mark.parametrize("call", CALLS)
def test_out_does_not_drop_a_gradient_in_silence(call, suffix, size):
    tensor = torch.ones(size, requires_grad=True)
    with pytest.raises(ValueError, match="out= has no derivative"):
        result_of(hvd, call, tensor, suffix, out=torch.ones(size))
