"""Elements match by index however they lie in memory, and a result in place lands in the view."""

import numpy as np
import pytest
import torch
from harness import data
from harness.layouts import FEW

import rondel
import rondel.torch as hvd

pytestmark = pytest.mark.layouts(*FEW)

# Each is the shape of a base array, and a view of it.
VIEWS = {
    "column": ((41, 5), lambda base: base[:, 2]),
    "long_column": ((40_001, 2), lambda base: base[:, 1]),
    "block": ((90, 70), lambda base: base[3:80, 5:66]),
    "every_third": ((100,), lambda base: base[1::3]),
    "transposed": ((70, 90), lambda base: base.T),
    "offset": ((9002,), lambda base: base[1:]),
    "new_axis": ((7, 3), lambda base: base[:, None, :1]),
    "empty": ((7, 3), lambda base: base[:0, ::2]),
}


def check_every_collective(api, array, inputs):
    """Those that leave `array`, this rank's of `inputs`, as it is."""
    rank, size = api.rank(), api.size()
    data.assert_reduced(api.allreduce(array), inputs, api.Average)
    data.assert_reduced(api.synchronize(api.allreduce_async(array)), inputs, api.Average)
    data.assert_equal(api.allgather(array), torch.cat(inputs), "allgather")
    for root in 0, size - 1:
        data.assert_equal(api.broadcast(array, root), inputs[root], "broadcast")
    rows = data.share(len(array), rank, size)
    data.assert_reduced(api.reducescatter(array), [each[rows] for each in inputs], api.Average)
    data.assert_equal(array, inputs[rank], "the input")


def check_in_place(api, make, inputs):
    """`make()` gives a new array with this rank's input."""
    for call in api.allreduce_, lambda array: api.synchronize(api.allreduce_async_(array)):
        array = make()
        assert call(array) is array
        data.assert_reduced(array, inputs, api.Average)
    for call in api.broadcast_, lambda *both: api.synchronize(api.broadcast_async_(*both)):
        for root in 0, api.size() - 1:
            array = make()
            assert call(array, root) is array
            data.assert_equal(array, inputs[root], "broadcast")


@pytest.mark.parametrize("view", VIEWS)
def test_views(api, view, rank, size):
    shape, cut = VIEWS[view]
    bases = data.samples(size, shape)
    inputs = [cut(base) for base in bases]
    check_every_collective(api, cut(api.array(bases[rank])), inputs)
    check_in_place(api, lambda: cut(api.array(bases[rank])), inputs)

    base = api.array(bases[rank])
    api.allreduce_(cut(base))
    data.assert_reduced(cut(base), inputs, api.Average)
    cut(base)[...] = cut(bases[rank])[...] = 0
    data.assert_equal(base, bases[rank], "outside the view")


@pytest.mark.parametrize("shape", [(4, 4), (3, 5), (150, 301)], ids=str)
def test_one_ranks_input_is_transposed(api, shape, rank, size):
    inputs = data.samples(size, shape)

    def make():
        return api.array(inputs[0].T.contiguous()).T if rank == 0 else api.array(inputs[rank])

    check_every_collective(api, make(), inputs)
    check_in_place(api, make, inputs)


@pytest.mark.parametrize("everyone", [True, False], ids=["all", "one"])
def test_channels_last(everyone, rank, size, device):
    inputs = data.samples(size, (6, 8, 9, 7))
    order = torch.channels_last if everyone or rank == size - 1 else torch.contiguous_format

    def make():
        return inputs[rank].to(device, memory_format=order, copy=True)

    check_every_collective(hvd, make(), inputs)
    check_in_place(hvd, make, inputs)
    assert hvd.allreduce_(make()).is_contiguous(memory_format=order)


def test_broadcast_views(rank, size, device, xp):
    rows = data.samples(size, (1, 7))
    inputs = [row.expand(5, 7) for row in rows]
    check_every_collective(hvd, rows[rank].to(device).expand(5, 7), inputs)
    check_every_collective(rondel, xp.broadcast_to(xp.array(rows[rank].numpy()), (5, 7)), inputs)


def test_negative_strides(rank, size, xp):
    inputs = data.samples(size, (70, 90))

    def make():
        axes = [(0,), (0, 1), (1,)][rank % 3]
        return xp.flip(xp.array(inputs[rank].flip(axes).numpy()), axes)

    assert min(make().strides) < 0
    check_every_collective(rondel, make(), inputs)
    check_in_place(rondel, make, inputs)


def test_read_only_arrays(rank, size):
    inputs = data.samples(size, 9001)
    array = np.frombuffer(inputs[rank].numpy().tobytes(), np.float32)
    assert not array.flags.writeable
    check_every_collective(rondel, array, inputs)


def test_arrays_at_odd_addresses(rank, size):
    inputs = data.samples(size, 9001, torch.float64)

    def make():
        return np.frombuffer(bytearray(b"x" + inputs[rank].numpy().tobytes()), offset=1)

    assert not make().flags.aligned
    check_every_collective(rondel, make(), inputs)
    check_in_place(rondel, make, inputs)


def test_views_that_torch_conjugates_or_negates_lazily(rank, size, device):
    bases = data.samples(size, 37, torch.complex64)
    for cut in torch.conj, lambda base: base.conj().imag:
        inputs = [cut(base).resolve_conj().resolve_neg() for base in bases]
        check_every_collective(hvd, cut(bases[rank].to(device)), inputs)
        check_in_place(hvd, lambda cut=cut: cut(bases[rank].to(device, copy=True)), inputs)
