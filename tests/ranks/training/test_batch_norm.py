"""SyncBatchNorm against torch's batch norm on the whole batch, and the other aids from DDP."""

import copy

import pytest
import torch
import torch.distributed as dist
from harness import data, peers
from harness.layouts import LOOPS
from harness.training import FEATURES, sgd
from torch import nn

import rondel.torch as hvd

pytestmark = pytest.mark.layouts("alone", *LOOPS)


@pytest.mark.parametrize(
    "options",
    [{}, {"affine": False}, {"momentum": None}, {"track_running_stats": False}],
    ids=["plain", "not_affine", "cumulative", "untracked"],
)
@pytest.mark.parametrize(
    ("dtype", "limit"),
    [(torch.float64, 1e-10), (torch.float32, 2e-4), (torch.bfloat16, 0.1)],
    ids=str,
)
def test_uneven_and_empty_batches(options, dtype, limit, rank, size, device):
    rows = [[3, 0, 5][other % 3] for other in range(size)]
    own = slice(sum(rows[:rank]), sum(rows[: rank + 1]))
    math_type = torch.promote_types(dtype, torch.float32)
    whole = nn.BatchNorm2d(4, dtype=torch.float64, **options)
    for parameter in whole.parameters():
        parameter.data.copy_(data.sample(0, 4, dtype))
    layer = hvd.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)).to(math_type)
    for step in range(2):
        inputs, weights = (
            data.sample(r, (sum(rows), 4, 2, 3), dtype, step).to(device) for r in (0, 1)
        )
        inputs = (inputs + 10).contiguous(memory_format=torch.channels_last)
        all_rows = inputs.to(torch.float64, copy=True).requires_grad_()
        own_rows = inputs[own].requires_grad_()
        expected, result = whole(all_rows), layer(own_rows)
        (expected * weights).sum().backward()
        (result * weights[own]).sum().backward()
        assert result.dtype == dtype
        limits = {"rtol": 0, "atol": limit, "check_dtype": False}
        torch.testing.assert_close(result, expected[own], **limits)
        torch.testing.assert_close(own_rows.grad, all_rows.grad[own], **limits)
    sums = [hvd.allreduce(parameter.grad, op=hvd.Sum) for parameter in layer.parameters()]
    torch.testing.assert_close(sums, [parameter.grad for parameter in whole.parameters()], **limits)
    torch.testing.assert_close(layer.state_dict(), whole.state_dict(), **limits)
    peers.assert_same_bits(*layer.buffers())


def normalized():
    layers = nn.Linear(FEATURES, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, FEATURES)
    return nn.Sequential(nn.BatchNorm1d(FEATURES), nn.Sequential(*layers)).double()


def test_a_converted_model_trains_like_one_process(like_one_process):
    def train(run):
        model = normalized()
        optimizer = sgd(model.parameters())
        if run.distributed:
            assert hvd.SyncBatchNorm.convert_sync_batchnorm(model) is model
        run.steps(model, run.wrap(model, optimizer, bucket_bytes=100))
        return model

    like_one_process(train)


@pytest.mark.parametrize("tracks", [True, False])
def test_evaluation_never_communicates(counted, tracks, rank, device):
    inputs = data.sample(rank, (5, 3)).to(device)
    with counted() as counts:
        result = hvd.SyncBatchNorm(3, track_running_stats=tracks).eval()(inputs)
    assert counts["operations"] == 0
    torch.testing.assert_close(result, nn.BatchNorm1d(3, track_running_stats=tracks).eval()(inputs))


def test_conversion_keeps_sharing_and_mode_and_loses_no_forward():
    shared = nn.BatchNorm3d(2).eval()
    model = hvd.SyncBatchNorm.convert_sync_batchnorm(
        nn.Sequential(shared, shared, nn.InstanceNorm3d(2))
    )
    assert isinstance(model[0], hvd.SyncBatchNorm)
    assert model[0] is model[1]
    assert model[0].weight is shared.weight
    assert not model[0].training
    assert type(model[2]) is nn.InstanceNorm3d

    class WithActivation(nn.BatchNorm1d):
        def forward(self, inputs):
            return super().forward(inputs).relu()

    for layer, complaint in (
        (WithActivation(2), "forward of its own"),
        (nn.LazyBatchNorm1d(), "lazy"),
    ):
        with pytest.raises(ValueError, match=complaint):
            hvd.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(layer))


def test_sync_buffers_averages_statistics_and_keeps_constants(rank, size, device):
    model, constant = nn.BatchNorm1d(50), data.sample(0, 50, seed=1).to(device)
    constant[0] = -torch.inf
    model.register_buffer("constant", constant.clone())
    model.running_mean.copy_(data.sample(rank, 50))
    model.num_batches_tracked.fill_(rank + 7)
    hvd.sync_buffers(model)
    data.assert_reduced(model.running_mean, data.samples(size, 50), hvd.Average)
    data.assert_equal(model.constant, constant)
    assert model.num_batches_tracked == 7


@pytest.mark.gpu(None)
def test_torch_distributed_gets_rondels_ranks(rank, size):
    for _ in range(2):
        hvd.init_process_group()
    try:
        sampler = torch.utils.data.DistributedSampler(range(3 * size), shuffle=False)
        assert list(sampler) == list(range(rank, 3 * size, size))
        dist.all_reduce(total := torch.tensor([rank + 1]))
        assert total == size * (size + 1) // 2
    finally:
        dist.destroy_process_group()


def test_rank_0_alone_evaluates_between_steps(like_one_process):
    def train(run):
        model = normalized()
        if run.distributed:
            hvd.SyncBatchNorm.convert_sync_batchnorm(model)
        optimizer = run.wrap(model, sgd(model.parameters()))
        for step in range(2):
            run.steps(model.train(), optimizer, [step])
            if 0 in run.ranks:
                run.loss(model.eval(), 10)
        return model

    like_one_process(train)
