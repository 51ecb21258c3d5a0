"""Adasum, against its formula in float64."""

import copy

import pytest
import torch
from harness import data, peers
from harness.layouts import FEW, LOOPS
from harness.training import OneProcess, network, sgd

import rondel.torch as hvd

pytestmark = pytest.mark.layouts(*FEW)


def pair(a, b):
    dot = (a * b).sum()
    return sum((1 - dot / (2 * (x * x).sum()) if x.any() else 1) * x for x in (a, b))


def adasum(tensors):
    """Neighbours pair up until a power of two is left, and then in a balanced tree."""
    parts = [tensor.double() for tensor in tensors]
    extra = len(parts) - (1 << len(parts).bit_length() - 1)
    parts[: 2 * extra] = map(pair, parts[: 2 * extra : 2], parts[1 : 2 * extra : 2])
    while len(parts) > 1:
        parts = list(map(pair, parts[::2], parts[1::2]))
    return parts[0].to(tensors[0].dtype)


@pytest.mark.layouts(*FEW, "openmpi-h1h2h1h2-auto")
@pytest.mark.parametrize("dtype", data.FLOATS, ids=str)
def test_each_tensor_follows_the_formula(dtype, rank, size, device):
    lengths = 0, 3, 70_001
    inputs = [[own + 1 for own in data.samples(size, n, dtype, seed=n)] for n in lengths]
    own = [tensors[rank].to(device) for tensors in inputs]
    results = hvd.grouped_allreduce(own, op=hvd.Adasum)
    for result, given, tensors in zip(results, own, inputs, strict=True):
        limit = max(16 * size * torch.finfo(dtype).eps, 1e-11)
        torch.testing.assert_close(result.cpu(), adasum(tensors), rtol=0, atol=limit)
        data.assert_equal(hvd.allreduce(given, op=hvd.Adasum), result)
    peers.assert_same_bits(*results)


def test_orthogonal_tensors_add_and_equal_ones_stay(api, rank, size):
    def reduced(tensor):
        return data.on_cpu(api.allreduce(api.array(tensor), op=api.Adasum)).tolist()

    assert reduced(torch.eye(size)[rank]) == [1] * size
    assert reduced(torch.tensor([2.0, -3.0])) == [2, -3]
    assert reduced(torch.tensor([5.0 * (rank == 0)])) == [5]


@pytest.mark.several_ranks
def test_what_it_refuses(added):
    with pytest.raises(ValueError, match="Adasum of int64"):
        hvd.allreduce(torch.ones(2, dtype=torch.int64), op=hvd.Adasum)
    with pytest.raises(hvd.HorovodInternalError, match="does not take Adasum"):
        hvd.reducescatter(torch.ones(2), op=hvd.Adasum)
    if (first := added([0])).included():
        with pytest.raises(NotImplementedError, match="process set"):
            hvd.allreduce(torch.ones(2), op=hvd.Adasum, process_set=first)


@pytest.mark.layouts(*LOOPS)
@pytest.mark.several_ranks
@pytest.mark.parametrize("kind", [sgd, torch.optim.Adam], ids=["sgd", "adam"])
def test_the_optimizer_combines_each_ranks_own_step(run, kind, rank, size, device):
    model = network()
    parameters = list(model.parameters())[:: -1 if rank % 2 else 1]  # as a set might give them
    optimizer = run.wrap(model, kind(parameters), op=hvd.Adasum)
    twins = [copy.deepcopy(model) for _ in range(size)]
    optimizers = [kind(twin.parameters()) for twin in twins]
    for step in range(3):
        before = [parameter.detach().clone() for parameter in twins[0].parameters()]
        for rank, twin in enumerate(twins):
            OneProcess(device).steps(twin, optimizers[rank], [step], ranks=[rank])
        for start, *copies in zip(before, *(twin.parameters() for twin in twins), strict=True):
            combined = start + adasum([parameter.detach() - start for parameter in copies])
            for parameter in copies:
                parameter.data.copy_(combined)
        run.steps(model, optimizer, [step])
    torch.testing.assert_close(model.state_dict(), twins[0].state_dict(), rtol=0, atol=1e-11)
    peers.assert_same_bits(*model.parameters())
    with pytest.raises(AssertionError, match="Adasum"), optimizer.skip_synchronize():
        pass


@pytest.mark.layouts("openmpi-2-shm")
@pytest.mark.several_ranks
def test_all_ranks_skip_a_step_in_which_one_overflows(run, rank, device):
    model, scaler = network(dtype=torch.float32), torch.amp.GradScaler(device.type)
    optimizer = run.wrap(model, sgd(model.parameters()), op=hvd.Adasum)
    before = copy.deepcopy(model.state_dict())
    loss = run.loss(model, 0, dtype=torch.float32)
    scaler.scale(loss * (torch.inf if rank == 1 else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2**15
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
