"""torch's ways to train in parallel end with one process's weights over Rondel."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import rondel.torch as hvd

# The stand-in's tensors pass for a GPU's only before Rondel, and not before torch's wrappers.
pytestmark = [pytest.mark.gpu(None, "cuda"), pytest.mark.several_ranks]
FOUR = "openmpi-h1h2h1h2-auto"


def network():
    torch.manual_seed(0)
    layers = nn.Linear(12, 60), nn.Tanh(), nn.Linear(60, 12), nn.Tanh(), nn.Linear(12, 12)
    return nn.Sequential(*layers).double()


def batches(steps=3):
    return torch.randn(steps, 60, 12, dtype=torch.float64)


def train(model, data, loss=lambda output: output.square().mean()):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in data:
        optimizer.zero_grad()
        loss(model(batch)).backward()
        optimizer.step()
    return model


def assert_same(model, twin, **tolerances):
    for own, expected in zip(model.parameters(), twin.parameters(), strict=True):
        whole = own.full_tensor() if hasattr(own, "full_tensor") else own
        torch.testing.assert_close(whole, expected, **tolerances)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"find_unused_parameters": True},
        {"static_graph": True},
        {"gradient_as_bucket_view": True},
    ],
    ids=str,
)
def test_ddp(options, rank, size):
    model, data = network(), batches()
    wrapped = DistributedDataParallel(model, bucket_cap_mb=0.001, **options)
    assert_same(train(wrapped, data[:, rank::size]), train(network(), data))


@pytest.mark.parametrize("hook", ["allreduce", "fp16", "built in", "power"])
def test_ddps_hooks(hook, rank, size):
    model, data = network().float(), batches(5).float()
    wrapped = DistributedDataParallel(model, bucket_cap_mb=0.001)
    if hook == "built in":
        wrapped._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    elif hook == "power":
        state = powerSGD_hook.PowerSGDState(None, 12, start_powerSGD_iter=2, min_compression_rate=0)
        wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    else:
        name = "allreduce_hook" if hook == "allreduce" else "fp16_compress_hook"
        wrapped.register_comm_hook(None, getattr(default_hooks, name))
    train(wrapped, data[:, rank::size])
    assert_same(model, train(network().float(), data), atol=2e-4, rtol=0)


def test_ddp_with_sparse_gradients_and_reentrant_checkpoints(rank, size):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.table = network(), nn.Embedding(7, 12, sparse=True).double()

        def forward(self, tokens):
            hidden = self.body[0](self.table(tokens))
            return torch.utils.checkpoint.checkpoint(self.body[1:], hidden, use_reentrant=True)

    model, data = Model(), torch.randint(7, (3, 60))
    twin = copy.deepcopy(model)
    train(DistributedDataParallel(model, bucket_cap_mb=0.001), data[:, rank::size])
    assert_same(model, train(twin, data))


def test_ddps_join(rank, size):
    model, data = network(), batches(size)
    wrapped = DistributedDataParallel(model)
    with wrapped.join():
        train(wrapped, data[: rank + 1, rank::size])
    twin, steps = network(), iter(range(size))

    def loss(output):
        return sum(output[r::size].square().mean() for r in range(next(steps), size)) / size

    assert_same(model, train(twin, data, loss))


def test_ddp_that_meets_another_call_raises_in_backward(rank):
    wrapped = DistributedDataParallel(network())
    with pytest.raises(hvd.MismatchError, match=r"(?s)different calls.*c10d_training.py.*barrier"):
        dist.barrier() if rank == 1 else wrapped(batches()[0]).sum().backward()


def sharded(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for layer in model[::2]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def test_fsdp(rank, size, device):
    model, data = sharded(network(), init_device_mesh(device.type, (size,))), batches()
    assert_same(train(model, data[:, rank::size]), train(network(), data))


@pytest.mark.thorough
@pytest.mark.layouts(FOUR)
def test_hsdp(rank, size, device):
    mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("replicate", "shard"))
    model, data = sharded(network(), mesh), batches()
    assert_same(train(model, data[:, rank::size]), train(network(), data))


def test_tensor_parallelism(size, device):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(network(), init_device_mesh(device.type, (size,)), plan)
    data = batches()
    assert_same(train(model, data), train(network(), data))


@pytest.mark.parametrize("name", ["ScheduleGPipe", "Schedule1F1B"])
def test_pipelines(name, rank, size, device):
    from torch.distributed import pipelining

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(12, 12) for _ in range(size))).double()
    twin, batch = copy.deepcopy(model), batches()[0]
    stage = pipelining.PipelineStage(model[rank], rank, size, device)
    schedule = getattr(pipelining, name)(stage, 6, nn.functional.mse_loss)
    schedule.step(*[batch] * (rank == 0), target=batch.flip(0))
    nn.functional.mse_loss(twin(batch), batch.flip(0)).backward()
    torch.testing.assert_close(model[rank].weight.grad, twin[rank].weight.grad)


@pytest.mark.parametrize(
    "backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)]
)
def test_functional_collectives(backend, rank, size, default_group):
    def mix(own):
        whole = functional.all_gather_tensor(own + 1, 0, default_group)
        whole = functional.all_to_all_single(whole * 2, None, None, default_group)
        part = functional.reduce_scatter_tensor(whole, "sum", 0, default_group)
        dist.all_reduce(part)
        return functional.broadcast(part + own, size - 1, default_group) + 0

    run = torch.compile(mix, backend=backend, fullgraph=True) if backend else mix
    expected = 2 * size * sum(range(1, size + 1)) + size - 1
    assert run(torch.full((2,), float(rank))).tolist() == [expected] * 2


@pytest.mark.layouts("openmpi-2-shm", "mpich-h1h1h2-auto")
@pytest.mark.parametrize("is_async", [False, True])
def test_distributed_checkpoints(is_async, rank, size, device, tmp_path):
    import torch.distributed.checkpoint as checkpoint

    folder, mesh = hvd.broadcast_object(tmp_path), init_device_mesh(device.type, (size,))
    model, data = sharded(network(), mesh), batches()
    train(model, data[:, rank::size])
    if is_async:
        checkpoint.async_save(model.state_dict(), checkpoint_id=folder).result()
    else:
        checkpoint.save(model.state_dict(), checkpoint_id=folder)
    whole = network()
    checkpoint.load(whole.state_dict(), checkpoint_id=folder)
    assert_same(whole, train(network(), data))


def test_zero_redundancy(rank, size):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, data = DistributedDataParallel(network()), batches()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    for batch in data:
        optimizer.zero_grad()
        model(batch[rank::size]).square().mean().backward()
        optimizer.step()
    assert_same(model, train(network(), data))
