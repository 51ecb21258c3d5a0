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


def test_ranks_that_have_joined_add_zeros(api, rank, size):
    api.allreduce(api.array(torch.ones(1)))
    for call in range(rank):  # rank r has r batches
        for length, algorithm in ((3, "auto"), (50_001, "auto"), (50_001, "tree"), (9, "vendor")):
            inputs = [
                own * (r > call) for r, own in enumerate(data.samples(size, length, seed=call))
            ]
            result = api.allreduce(api.array(inputs[rank]), algorithm=algorithm)
            data.assert_reduced(result, inputs, hvd.Average)
        results = api.grouped_allreduce([api.array(inputs[rank])] * 2, op=hvd.Sum, name="both")
        data.assert_reduced(results[1], inputs, hvd.Sum)
        api.barrier()
    assert api.join() == size - 1
    # Ranks have made different numbers of unnamed calls.
    data.assert_equal(
        api.allreduce(api.array(torch.ones(1)), op=hvd.Sum), torch.full([1], 1.0 * size)
    )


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
        assert hvd.allreduce(torch.ones(1, device="cpu")[0], process_set=members) == 0.5
    if members.included():
        assert hvd.join(process_set=members) == size - 2


def batches_of(rank):
    return [3, 0, 5][rank % 3]


def epochs(run, model, optimizer, passes):
    """Ranks have different numbers of batches, and one has none."""
    for epoch in range(2):
        longest = max(map(batches_of, run.ranks))
        for batch in range(longest):
            absent = [rank for rank in run.ranks if batch >= batches_of(rank)]
            run.backward(run.losses(model, 10 * epoch + batch, absent))
            if batch % passes == passes - 1:
                optimizer.step()
                optimizer.zero_grad()
        if run.distributed:
            hvd.join()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.layouts(*LOOPS)
@pytest.mark.parametrize("wait", ["backward", "step"])
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("kind", [sgd, torch.optim.AdamW], ids=["sgd", "adamw"])
def test_uneven_batches_give_the_weights_of_one_process(
    like_one_process, restart, kind, passes, wait
):
    restart(RONDEL_WAIT=wait)

    def train(run):
        model = network(40)
        options = {"backward_passes_per_step": passes, "bucket_bytes": 1000}
        return epochs(run, model, run.wrap(model, kind(model.parameters()), **options), passes)

    like_one_process(train)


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
    assert model.weight.item() == pytest.approx(-111 * (size - 1) / (1 if op == hvd.Sum else size))

    optimizer.zero_grad()
    model.weight.sum().backward()
    if rank > 0:
        with pytest.raises(hvd.MismatchError, match="between two reductions"):
            model.weight.sum().backward()
    hvd.join()


@pytest.mark.layouts(*LOOPS)
def test_passes_that_are_left_over_carry_into_the_next_epoch(like_one_process):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()), backward_passes_per_step=3)
        for epoch, counts in enumerate([(1, 2), (0, 1), (1, 2)]):
            for batch in range(max(counts[rank > 0] for rank in run.ranks)):
                absent = [rank for rank in run.ranks if batch >= counts[rank > 0]]
                run.backward(run.losses(model, 10 * epoch + batch, absent))
            if run.distributed:
                hvd.join()
            if epoch > 0:
                optimizer.step()
                optimizer.zero_grad()
        return model

    like_one_process(train)


@pytest.mark.layouts(*LOOPS)
def test_accumulated_sparse_gradients_are_kept_or_their_loss_is_told(run, rank, size):
    model = nn.Embedding(size, 1, sparse=True)
    optimizer = run.wrap(model, torch.optim.SGD(model.parameters()), backward_passes_per_step=2)
    model(torch.tensor([rank])).sum().backward()
    hvd.join()
    optimizer.step()
    torch.testing.assert_close(model.weight.grad.to_dense(), torch.full([size, 1], 1 / size))

    optimizer.zero_grad()
    for _ in range(1 + (rank > 0)):
        model(torch.tensor([rank])).sum().backward()
    with pytest.warns(match="are lost") if rank == 0 else contextlib.nullcontext():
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
