"""What a steady step costs on a GPU, in things that can be counted."""

import contextlib
import functools
from collections import Counter
from types import SimpleNamespace

import pytest
import standin
import torch
from harness import costs, data, peers
from harness.layouts import GPUS
from harness.training import network, sgd
from standin import posing
from torch import nn

import rondel.torch as hvd
from rondel.bench.training import workloads

pytestmark = [pytest.mark.layouts(GPUS[0]), pytest.mark.several_ranks, pytest.mark.gpu("standin")]

WORKLOADS = {
    "resnet50": lambda: workloads.resnet50(2, 32),
    "gpt2_of_one_layer": lambda: workloads.gpt2(1, 4, layers=1, vocabulary=2000),
    "gpt2": lambda: workloads.gpt2(1, 4),
    "many": lambda: workloads.many(2),
}
SLOW = pytest.mark.thorough
EACH_WORKLOAD = pytest.mark.parametrize(
    "name", ["resnet50", "gpt2_of_one_layer", pytest.param("gpt2", marks=SLOW), "many"]
)
PLAIN_AND_SHARDED = pytest.mark.parametrize("shard", [False, True], ids=["plain", "sharded"])
# The first step lays the buckets out, and the second has a check for drift. The third is steady.
WARM_UP = 2
# In the step, the hosts agree on whether the program has changed any gradient.
AGREEMENT = 1


@pytest.fixture(autouse=True)
def over_nccl(layout):
    if layout.transport != "nccl":
        pytest.skip("staging needs the data on the host")


def ordinary_step(work, optimizer, scaler):
    optimizer.zero_grad()
    work.loss(work.model(work.inputs), work.targets).backward()
    optimizer.step()


def step_with_everything(work, optimizer, scaler):
    optimizer.zero_grad()
    for pause in optimizer.no_sync(), contextlib.nullcontext():
        with pause:
            total = work.loss(work.model(work.inputs), work.targets, reduction="sum")
            scaler.scale(hvd.weighted_loss(total, (work.targets != -1).sum())).backward()
    scaler.unscale_(optimizer)
    optimizer.clip_grad_norm_(1.0)
    torch.nn.utils.clip_grad_norm_(work.model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()


@contextlib.contextmanager
def warmed_up(work, step, device="cpu", **options):
    """Gives a function that takes a step. torch's scaler waits unless the optimizer is fused."""
    optimizer = torch.optim.AdamW(work.model.parameters(), lr=1e-4, fused=True)
    with contextlib.closing(hvd.distribute(work.model, optimizer, **options)):
        take = functools.partial(step, work, optimizer, torch.amp.GradScaler(device, 2.0))
        for _ in range(WARM_UP):
            take()
        yield take


@functools.cache
def steady_step(name, shard):
    torch.manual_seed(hvd.rank())
    work = WORKLOADS[name]()
    parameters = list(work.model.parameters())
    with warmed_up(work, ordinary_step, shard=shard) as step:
        with costs.counting_on_standin() as counts:
            step()
        buckets = len(step.args[1]._rondel.strategy.layout.buckets)
    found = SimpleNamespace(counts=counts, buckets=buckets)
    found.over_gradients = costs.passes_over(p.grad for p in parameters)
    found.over_weights = costs.passes_over(parameters)
    peers.assert_same_bits(*(parameter.flatten()[::101] for parameter in parameters))

    for tensor in *parameters, *work.model.buffers():
        posing.place(tensor, -1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(posing.state, "gpu", -1)
        with warmed_up(work, ordinary_step, shard=shard) as step:
            with costs.counting_python(Counter()) as found.on_cpu:
                step()
            assert step.args[1]._rondel.strategy.layout.gpu is None
    return found


@EACH_WORKLOAD
@PLAIN_AND_SHARDED
def test_the_host_never_waits(name, shard):
    assert steady_step(name, shard).counts["host waits"] == 0


@EACH_WORKLOAD
@PLAIN_AND_SHARDED
def test_each_launch_follows_one_exchange(name, shard):
    step = steady_step(name, shard)
    assert step.counts["over_nccl"] == step.buckets + shard + (name == "resnet50")  # batch norm
    assert step.counts["exchanges"] == step.counts["over_nccl"] + AGREEMENT


@EACH_WORKLOAD
@PLAIN_AND_SHARDED
def test_only_nccl_goes_over_a_large_tensor(name, shard):
    step = steady_step(name, shard)
    assert bool(step.over_gradients) == (name != "many")
    assert not any(step.over_gradients + step.over_weights)
    assert step.counts["passes by torch"] == 0
    # The small tensors of a bucket take one kernel each way, for every 112 of them.
    assert step.counts["launches"] <= 2 * (step.buckets + 6) * (1 + shard)


@EACH_WORKLOAD
@PLAIN_AND_SHARDED
def test_a_gradient_takes_no_more_python_than_on_the_cpu(name, shard):
    step = steady_step(name, shard)
    assert 0 < step.counts["locks"] == step.on_cpu["locks"] <= 2 * step.buckets
    # Each bucket has its streams to look after, and the last check for drift is read a step later.
    streams = 8 * step.buckets + 25
    assert step.counts["python calls"] <= step.on_cpu["python calls"] + streams


@EACH_WORKLOAD
def test_sharded_weights_travel_by_nccls_own_collectives(name, size):
    counts = steady_step(name, True).counts
    assert counts["ncclBroadcast"] >= size
    assert counts["message"] == counts["nccl_bytes"] == counts["staged"] == 0


@EACH_WORKLOAD
@PLAIN_AND_SHARDED
def test_the_core_allocates_nothing(name, shard):
    assert steady_step(name, shard).counts["allocations"] == 0


@pytest.mark.parametrize(
    "name",
    [*(pytest.param(n, marks=SLOW) for n in ("resnet50", "gpt2")), "gpt2_of_one_layer", "many"],
)
@PLAIN_AND_SHARDED
def test_weighting_clipping_and_scaling_make_no_wait(name, shard):
    training = warmed_up(WORKLOADS[name](), step_with_everything, shard=shard)
    with training as step, costs.counting_on_standin() as counts:
        step()
    assert (counts["host waits"], counts["allocations"]) == (0, 0)
    assert counts["exchanges"] - AGREEMENT == counts["over_nccl"] > 2


@pytest.mark.gpu("cuda")
@EACH_WORKLOAD
@PLAIN_AND_SHARDED
def test_torch_sees_no_wait_on_a_real_gpu(name, shard, counted):
    with warmed_up(WORKLOADS[name](), step_with_everything, "cuda", shard=shard) as step:
        torch.cuda.set_sync_debug_mode("error")
        try:
            with counted() as counts:
                step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert counts["exchanges"] - AGREEMENT == counts["over_nccl"] > 2


def small_work(dtype=torch.float32):
    inputs, targets = data.sample(hvd.rank(), (2, 4, 6), dtype)
    return workloads.Workload(network(dtype=dtype), inputs, targets, nn.functional.mse_loss)


def scaled_step(work, optimizer, scaler):
    optimizer.zero_grad()
    scaler.scale(work.loss(work.model(work.inputs), work.targets).float()).backward()
    scaler.step(optimizer)
    scaler.update()


def step_after_a_dropped_pass(work, optimizer, scaler):
    for _ in range(2):
        work.model.zero_grad(set_to_none=False)
        total = work.loss(work.model(work.inputs), work.targets, reduction="sum")
        hvd.weighted_loss(total, len(work.inputs)).backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("step", "dtype", "options"),
    [
        (scaled_step, torch.float16, {"master_weights": True, "shard": True}),
        (scaled_step, torch.float32, {"averaging": hvd.Averaging.local_sgd(10)}),
        (scaled_step, torch.float32, {"compression": hvd.Compression.bf16}),
        (step_after_a_dropped_pass, torch.float32, {}),
    ],
    ids=["master_weights", "averaging", "bf16", "dropped_pass"],
)
def test_other_options_make_no_wait(step, dtype, options):
    training = warmed_up(small_work(dtype), step, **options)
    with training as take, costs.counting_on_standin() as counts:
        take()
    assert (counts["host waits"], counts["allocations"]) == (0, 0)


def test_waits_passes_and_allocations_would_be_counted():
    large = torch.ones(costs.LARGE)
    with costs.counting_on_standin() as counts:
        (large.sum() > 0).item()
        large[:2].tolist()
        hvd.allreduce_(large, op=hvd.Adasum)
        hvd.allreduce_(large[::2])
        hvd.allgather(torch.ones(hvd.rank() + 1))
    assert counts["host waits"] == 3
    assert counts["passes by torch"] >= 2
    assert costs.passes_over([large]) == [2]
    assert sum(peers.gather(counts["allocations"])) > 0


def test_twice_the_gradients_take_the_same_python_as_on_the_cpu():
    def calls(layers, gpu):
        model = nn.Sequential(*(nn.Conv2d(2, 2, 3, padding=1) for _ in range(layers)))
        images = torch.ones(1, 2, 3, 3).to(memory_format=torch.channels_last)
        model = model.to(memory_format=torch.channels_last)
        work = workloads.Workload(model, images, images, nn.functional.mse_loss)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(posing.state, "gpu", gpu)
            with warmed_up(work, ordinary_step) as step, costs.counting_python(Counter()) as counts:
                step()
        return counts["python calls"]

    own = posing.state.gpu
    assert calls(40, own) - calls(20, own) == calls(40, -1) - calls(20, -1) == 40


def test_other_process_sets_cost_the_gradients_no_exchange(run, added, counted, rank):
    pair = added([0, 1])
    if pair.included():
        hvd.allreduce(torch.ones(3), process_set=pair)
    model = network(width=40)
    optimizer = run.wrap(model, sgd(model.parameters()), bucket_bytes=1000)
    run.steps(model, optimizer, range(WARM_UP))
    with counted() as counts:
        run.steps(model, optimizer, [WARM_UP])
    assert counts["exchanges"] - AGREEMENT == counts["over_nccl"] > 1


def test_a_small_call_runs_little_python_and_starts_no_thread(rank, size):
    tensor = torch.ones(256)
    for _ in range(2):
        hvd.allreduce_(tensor, op=hvd.Max)
    gpu = standin.calls()
    tensor.fill_(rank)
    threads = gpu.count(b"groups on other threads")
    with costs.counting_python(Counter()) as counts:
        hvd.allreduce_(tensor, op=hvd.Sum)
        counts.clear()
        hvd.allreduce_(tensor, op=hvd.Sum)
    assert tensor.tolist() == [size * sum(range(size))] * 256
    assert counts["python calls"] <= 5
    assert gpu.count(b"groups on other threads") - threads <= 1  # the progress thread may take one


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=data.name_of)
@pytest.mark.parametrize("op", [hvd.Sum, hvd.Average], ids=["sum", "average"])
@pytest.mark.gpu("standin", "cuda")
def test_large_and_small_tensors_share_a_call(dtype, op, rank, size):
    counts = [5, costs.LARGE // dtype.itemsize, 0, 3001, 1, costs.LARGE // dtype.itemsize + 3, 7]
    inputs = [data.samples(size, count, dtype) for count in counts]
    results = hvd.grouped_allreduce(
        [each[rank].to(torch.get_default_device()) for each in inputs], op=op
    )
    for result, each in zip(results, inputs, strict=True):
        data.assert_reduced(result, each, op)
