"""Ranks that run out of data join, and the others go on."""

import contextlib
import functools

import pytest
import torch
from harness import data, peers
from harness.layouts import FEW, LOOPS
from harness.training import FEATURES, network, sgd
from torch import nn

import rondel.torch as hvd

pytestmark = [pytest.mark.layouts(*FEW), pytest.mark.several_ranks]


@pytest.fixture
def like_one_process(like_one_process):
    return functools.partial(like_one_process, shards=[False])


@pytest.mark.parametrize("conventions", ["rondel", "horovod"])
def test_ranks_that_have_joined_do_not_count(api, restart, conventions, rank, size):
    restart(RONDEL_CONVENTIONS=conventions)
    api.allreduce(api.array(torch.ones(1)))
    for call in range(rank):  # rank r has r batches
        for length, algorithm in ((3, "auto"), (50_001, "auto"), (50_001, "tree"), (9, "vendor")):
            inputs = data.samples(size, length, seed=call)
            padded = [own * (r > call) for r, own in enumerate(inputs)]
            factor = 1 if conventions == "horovod" else size / (size - call - 1)
            result = api.allreduce(api.array(inputs[rank]), algorithm=algorithm)
            data.assert_reduced(result, padded, hvd.Average, factor=factor)
        results = api.grouped_allreduce([api.array(inputs[rank])] * 2, op=hvd.Sum, name="both")
        data.assert_reduced(results[1], padded, hvd.Sum)
        api.barrier()
    assert api.join() == size - 1
    # Ranks have made different numbers of unnamed calls.
    data.assert_equal(
        api.allreduce(api.array(torch.ones(1)), op=hvd.Sum), torch.full([1], 1.0 * size)
    )


@pytest.mark.parametrize("length", [3, 50_001])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.int32, torch.uint8], ids=str)
def test_every_op_leaves_out_a_rank_that_has_joined(dtype, length, rank, size):
    hvd.allreduce(torch.ones(1))
    stack = torch.stack([(torch.arange(length) + r) % 2 + 1 for r in range(1, size)]).double()
    references = {hvd.Min: torch.amin, hvd.Max: torch.amax, hvd.Product: torch.prod}
    for op, reduce in (references | {hvd.Average: torch.mean}).items() if rank else ():
        for factor in (1, -2) if dtype.is_signed else (1,):
            result = hvd.allreduce(stack[rank - 1].to(dtype), op=op, prescale_factor=factor)
            torch.testing.assert_close(result, reduce(stack * factor, 0).to(dtype))
    if rank:
        assert hvd.allreduce(torch.tensor([True, False]), op=hvd.Min).tolist() == [True, False]
        own = torch.full([2], float(rank)).to_sparse()
        mean = hvd.sparse_allreduce_async(own, "sparse", hvd.Average)()
        assert mean.to_dense().tolist() == [size / 2] * 2
    hvd.join()


def test_all_ranks_name_the_same_last_one(size):
    assert len(set(peers.gather(hvd.join()))) == 1


def test_a_call_started_before_join_still_counts(rank, size):
    handle = hvd.allreduce_async(torch.ones(2), name="early", op=hvd.Sum) if rank == 0 else None
    hvd.allreduce(torch.ones(1))
    hvd.join()
    if rank == 0:
        assert hvd.synchronize(handle).tolist() == [1, 1]


def test_other_collectives_fail_while_a_rank_has_joined(rank, size):
    own = torch.ones(size)
    if rank > 0:
        for call in (hvd.allgather, hvd.alltoall, hvd.reducescatter, lambda x: hvd.broadcast(x, 1)):
            with pytest.raises(hvd.HorovodInternalError, match=r"rank 0 called join\(\) at .*\.py"):
                call(own)
    assert hvd.join() != 0
    assert len(hvd.allgather(own)) == size * size


def test_join_within_a_process_set(added, rank, size):
    members = added([size - 2, size - 1])
    if rank == size - 2:
        assert hvd.allreduce(torch.ones(1, device="cpu")[0], process_set=members) == 1
    if members.included():
        assert hvd.join(process_set=members) == size - 2


def batches_of(rank):
    return [3, 0, 5][rank % 3]


def uneven(run, model, optimizer, epochs, *, passes, conventions="rondel", weighted=False):
    """Each epoch has every rank's number of batches, and says whether a step follows its join().

    One process gives each micro-batch of a step the same weight, or with `weighted` each sample.
    """
    pending = []

    def loss_of(rank, index):
        inputs, targets = run.batch(index, ranks=[rank])
        rows = 1 + (rank + index) % 3 if weighted else len(inputs)
        return (model(inputs[:rows]) - targets[:rows]).square().mean(1).sum(), rows

    def step():
        if batches := [batch for ranks in pending for batch in ranks if not run.distributed]:
            sums, rows = zip(*(loss_of(*batch) for batch in batches), strict=True)
            mean = sum(sums) / sum(rows)
            share = len(batches) / hvd.size() if conventions == "horovod" else len(pending)
            (mean if weighted else mean * share).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.7)
        optimizer.step()
        optimizer.zero_grad()
        pending.clear()

    for epoch, (count_of, ends_with_step) in enumerate(epochs):
        for batch in range(max(map(count_of, run.ranks))):
            pending.append([(r, 10 * epoch + batch) for r in run.ranks if batch < count_of(r)])
            if run.distributed:
                total, rows = loss_of(*pending[-1][0])
                (hvd.weighted_loss(total, rows) if weighted else total / rows).backward()
            if batch % passes == passes - 1:
                step()
        if run.distributed:
            hvd.join()
        if ends_with_step:
            step()
    return model


@pytest.mark.layouts(*LOOPS)
@pytest.mark.parametrize("conventions", ["rondel", "horovod"])
@pytest.mark.parametrize("wait", ["backward", "step"])
@pytest.mark.parametrize("passes", [1, 2, 4])
def test_uneven_batches_give_the_weights_of_one_process(
    like_one_process, restart, passes, wait, conventions
):
    restart(RONDEL_WAIT=wait, RONDEL_CONVENTIONS=conventions)

    def train(run):
        model = network(40)
        options = {"backward_passes_per_step": passes, "bucket_bytes": 1000}
        optimizer = run.wrap(model, sgd(model.parameters()), **options)
        epochs = [(batches_of, True), (lambda rank: 3 + 2 * (rank % 2), True)]
        return uneven(run, model, optimizer, epochs, passes=passes, conventions=conventions)

    like_one_process(train)


@pytest.mark.layouts(*LOOPS)
@pytest.mark.parametrize(
    ("wait", "declared", "weighted"),
    [("backward", 3, True), ("backward", 1, True), ("step", 1, True), ("step", 1, False)],
)
def test_a_rank_joins_in_the_middle_of_a_step(like_one_process, restart, wait, declared, weighted):
    restart(RONDEL_WAIT=wait)

    def train(run):
        model = network()
        options = {"backward_passes_per_step": declared, "bucket_bytes": 1000}
        optimizer = run.wrap(model, sgd(model.parameters()), **options)
        epochs = [(lambda rank: [4, 6, 5][rank % 3], True), (lambda rank: 1 + rank % 2, True)]
        return uneven(run, model, optimizer, epochs, passes=3, weighted=weighted)

    like_one_process(train)


@pytest.mark.layouts(*LOOPS)
def test_schedulers_and_plain_statistics_catch_up(run, rank):
    model = nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.BatchNorm1d(FEATURES, affine=False))
    optimizer = run.wrap(model.double(), sgd(model.parameters()))
    schedules = torch.optim.lr_scheduler
    parts = [schedules.LinearLR(optimizer, total_iters=3), schedules.ExponentialLR(optimizer, 0.5)]
    scheduler = schedules.SequentialLR(optimizer, parts, [3])
    for _ in range(2):
        for step in range(1 + 2 * (rank == 1)):
            run.steps(model, optimizer, [step])
            scheduler.step()
        hvd.join()
    assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (6, pytest.approx(0.1 / 8))
    peers.assert_same_bits(*model.state_dict().values())


@pytest.mark.layouts(*LOOPS)
def test_sparse_gradients_and_batch_norm_go_on_without_a_rank(run, rank, size):
    model = nn.Sequential(nn.Embedding(9, FEATURES, sparse=True), hvd.SyncBatchNorm(FEATURES))
    optimizer = run.wrap(model, torch.optim.SGD(model.parameters(), lr=0.1))
    before = model[0].weight.detach().clone()
    for _ in range(2 * (rank == size - 1)):
        optimizer.zero_grad()
        model(torch.tensor([1, 2, 5]))[0].sum().backward()
        optimizer.step()
    hvd.join()
    peers.assert_same_bits(*model.parameters())
    assert (model[0].weight != before).any(1).nonzero().flatten().tolist() == [1, 2, 5]


@pytest.mark.layouts(*LOOPS)
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=repr)
def test_several_reductions_in_a_step_while_a_rank_has_joined(run, op, rank, size):
    model = nn.Linear(1, 1, bias=False).double()
    optimizer = run.wrap(model, torch.optim.SGD(model.parameters(), lr=1), op=op)
    model.weight.data.zero_()
    if rank > 0:
        for value in (1, 10, 100):
            (value * model.weight).sum().backward()
        optimizer.step()
    hvd.join()
    assert model.weight.item() == pytest.approx(-111 * (size - 1 if op == hvd.Sum else 1))

    optimizer.zero_grad()
    ((rank + 1) * model.weight).sum().backward()
    refusal = pytest.raises(hvd.MismatchError, match="between two reductions")
    if rank > 0:
        with refusal if op == hvd.Sum else contextlib.nullcontext():
            (10 * model.weight).sum().backward()
    hvd.join()
    if op == hvd.Average:
        assert model.weight.grad.item() == pytest.approx((size + 1) / 2 + 10)


@pytest.mark.layouts(*LOOPS)
@pytest.mark.parametrize("weighted", [False, True])
def test_passes_that_are_left_over_carry_into_the_next_epoch(like_one_process, weighted):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()), backward_passes_per_step=9)
        counts = enumerate([(1, 2), (0, 1), (1, 2), (0, 1), (2, 1)])
        epochs = [(lambda rank, c=c: c[rank > 0], epoch in (1, 2, 4)) for epoch, c in counts]
        return uneven(run, model, optimizer, epochs, passes=9, weighted=weighted)

    like_one_process(train)


@pytest.mark.layouts(*LOOPS)
def test_accumulated_sparse_gradients_are_kept_or_refused(run, rank, size):
    model = nn.Embedding(size, 1, sparse=True)
    optimizer = run.wrap(model, torch.optim.SGD(model.parameters()), backward_passes_per_step=2)
    model(torch.tensor([rank])).sum().backward()
    hvd.join()
    optimizer.step()
    torch.testing.assert_close(model.weight.grad.to_dense(), torch.full([size, 1], 1 / size))

    optimizer.zero_grad()
    for _ in range(1 + (rank > 0)):
        model(torch.tensor([rank])).sum().backward()
    with pytest.raises(hvd.RondelError, match=r"rank 0 called join.* missed its sparse gradients"):
        hvd.join()


@pytest.mark.layouts(LOOPS[0])
def test_the_scaler_and_synced_statistics_catch_up_even_after_a_new_init(
    run, restart, rank, device
):
    model = nn.Sequential(nn.Linear(FEATURES, FEATURES), hvd.SyncBatchNorm(FEATURES))
    optimizer = run.wrap(model, sgd(model.parameters()))
    scaler = torch.amp.GradScaler(device.type, init_scale=4, growth_interval=3)
    restart()
    for step in range(1 + 3 * (rank == 1)):
        optimizer.zero_grad()
        scaler.scale(run.loss(model, step, dtype=torch.float32)).backward()
        scaler.step(optimizer)
        scaler.update()
    hvd.join()
    peers.assert_same_bits(*model.state_dict().values())
    assert (scaler.get_scale(), scaler.state_dict()["_growth_tracker"]) == (8, 1)


@pytest.mark.layouts(*LOOPS)
def test_a_compressor_averages_over_the_ranks_that_send(like_one_process):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()), compression=hvd.Compression.top_k(1.0))
        return uneven(run, model, optimizer, [(batches_of, False)], passes=1)

    like_one_process(train)


@pytest.mark.layouts(*LOOPS)
@pytest.mark.parametrize("by", ["plain_optimizer", "hooks"])
def test_updates_by_others_catch_up(run, rank, by):
    model = network()
    wrapped, plain = run.wrap(model, sgd(model[0].parameters())), sgd(model[2:].parameters())
    if by == "hooks":
        model[2].bias.register_post_accumulate_grad_hook(lambda _: plain.step())
    for _ in range(2):
        for step in range(1 + 2 * (rank == 1)):
            model.zero_grad()
            hvd.allreduce(run.loss(model, step), op=hvd.Max).backward()
            for optimizer in (wrapped, plain) if by == "plain_optimizer" else ():
                optimizer.step()
        hvd.join()
        momenta = [state["momentum_buffer"] for state in plain.state.values()]
        peers.assert_same_bits(*model.parameters(), *momenta)
