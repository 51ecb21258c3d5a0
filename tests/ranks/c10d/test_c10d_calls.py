"""torch's own calls give the right data over Rondel, and Rondel's errors."""

import datetime
import random
import re
import time

import pytest
import torch
import torch.distributed as dist
from harness import data
from harness.layouts import GPUS
from standin import posing

import rondel.torch as hvd

IS_OLD = torch.__version__ < "2.13"
all_gather_single = dist.all_gather_into_tensor if IS_OLD else dist.all_gather_single
reduce_scatter_single = dist.reduce_scatter_tensor if IS_OLD else dist.reduce_scatter_single
OPS = {
    hvd.Sum: dist.ReduceOp.SUM,
    hvd.Average: dist.ReduceOp.AVG,
    hvd.Min: dist.ReduceOp.MIN,
    hvd.Max: dist.ReduceOp.MAX,
    hvd.Product: dist.ReduceOp.PRODUCT,
    hvd.BitwiseAnd: dist.ReduceOp.BAND,
    hvd.BitwiseOr: dist.ReduceOp.BOR,
    hvd.BitwiseXor: dist.ReduceOp.BXOR,
}
WAYS = {
    "blocking": lambda call, *args, **kwargs: call(*args, **kwargs),
    "waited": lambda call, *args, **kwargs: call(*args, **kwargs, async_op=True).wait(),
    "future": lambda call, *args, **kwargs: (
        call(*args, **kwargs, async_op=True).get_future().wait()
    ),
    "dropped": lambda call, *args, **kwargs: (call(*args, **kwargs, async_op=True), dist.barrier()),
}


@pytest.fixture(params=WAYS)
def make(request):
    return WAYS[request.param]


@pytest.fixture(params=["dense", "strided"])
def place(request, device):
    def copy(tensor):
        if request.param == "dense":
            return tensor.to(device, copy=True)
        return torch.stack([tensor, tensor], -1).to(device)[..., 1]

    return copy


def test_the_back_end_is_rondel(default_group, rank, size):
    assert (dist.get_backend(), dist.get_rank(), dist.get_world_size()) == ("rondel", rank, size)
    assert (default_group.name(), default_group.group_desc) == ("rondel", "default_pg")


def test_reductions(make, place, rank, size):
    for dtype in torch.float32, torch.bfloat16, torch.int64, torch.bool:
        inputs = data.samples(size, (size, 1501), dtype)
        for op in data.reductions(dtype):
            make(dist.all_reduce, tensor := place(inputs[rank]), OPS[op])
            data.assert_reduced(tensor, inputs, op)
            make(dist.reduce, tensor := place(inputs[rank]), size - 1, OPS[op])
            data.assert_reduced(tensor, inputs if rank == size - 1 else [inputs[rank]], op)
            parts = list(place(inputs[rank]))
            make(dist.reduce_scatter, own := place(inputs[0][0]), parts, OPS[op])
            data.assert_reduced(own, [whole[rank] for whole in inputs], op)


def test_moves(make, place, rank, size):
    inputs = data.samples(size, (size, 2, 3))
    own, blank = place(inputs[rank]), torch.zeros(size, 2, 3, device="cpu")
    mine = torch.stack([whole[rank] for whole in inputs])
    make(dist.broadcast, tensor := place(inputs[rank]), size - 1)
    data.assert_equal(tensor, inputs[-1])
    make(dist.all_gather, list(tensor := place(blank)), own[0])
    data.assert_equal(tensor, firsts := torch.stack([whole[0] for whole in inputs]))
    make(all_gather_single, tensor := place(blank), own[0])
    data.assert_equal(tensor, firsts)
    tensor = place(blank)
    make(dist.gather, own[0], list(tensor) if rank == size - 1 else None, size - 1)
    data.assert_equal(tensor, firsts if rank == size - 1 else blank)
    make(dist.scatter, tensor := place(blank[0]), list(own) if rank == 0 else None, 0)
    data.assert_equal(tensor, inputs[0][rank])
    make(dist.all_to_all, list(tensor := place(blank)), list(own))
    data.assert_equal(tensor, mine)
    make(dist.all_to_all_single, tensor := place(blank), own)
    data.assert_equal(tensor, mine)
    make(reduce_scatter_single, tensor := place(blank[0]), own)
    data.assert_reduced(tensor, list(mine), hvd.Sum)
    data.assert_equal(own, inputs[rank], "the input")


def test_unequal_parts(make, rank, size):
    parts = [torch.full((other + 1, 2), float(other)) for other in range(size)]
    make(dist.all_gather, gathered := list(map(torch.empty_like, parts)), parts[rank])
    data.assert_equal(torch.cat(gathered), torch.cat(parts))
    make(dist.reduce_scatter, own := torch.empty_like(parts[rank]), parts)
    data.assert_equal(own, size * parts[rank])
    came, sent = torch.empty(size * (rank + 1), 2), [other + 1 for other in range(size)]
    make(dist.all_to_all_single, came, torch.cat(parts) + 10 * rank, [rank + 1] * size, sent)
    data.assert_equal(came, torch.cat([parts[rank] + 10 * other for other in range(size)]))


def test_a_shard_may_lie_in_the_whole(rank, size):
    whole = torch.zeros(size, 40_000)
    whole[rank] = rank + 1
    all_gather_single(whole, whole[rank])
    assert whole[:, -1].tolist() == [other + 1 for other in range(size)]
    reduce_scatter_single(whole[rank], whole)
    assert whole[rank].unique().tolist() == [size * (rank + 1)]


def test_only_the_number_of_elements_must_agree(rank, size):
    for _ in range(2):  # The second call takes the native path.
        dist.all_reduce(tensor := torch.ones((6,) if rank else (2, 3)))
        dist.broadcast(tensor, 0)
        assert tensor.flatten().tolist() == [size] * 6


def test_each_rank_may_premultiply_by_its_own_factor(rank, size):
    op = dist._make_nccl_premul_sum(float(rank))
    dist.all_reduce(tensor := torch.ones(size), op)
    reduce_scatter_single(part := torch.empty(1), whole := torch.ones(size), op)
    assert {*tensor.tolist(), part.item()} == {sum(range(size))} and whole.min() == 1


def test_sparse_tensors(make, rank, size):
    def of(other):
        return (torch.arange(6.0).view(3, 2) * (torch.arange(3) == other % 3)[:, None]).to_sparse(1)

    expected = sum(of(other).to_dense() for other in range(size))
    make(dist.all_reduce, tensor := of(rank))
    data.assert_equal(tensor.to_dense(), expected)
    data.assert_equal(hvd.allreduce(of(rank), op=hvd.Sum).to_dense(), expected)


def test_coalesced_calls(rank, size, device):
    tensors = [torch.full((3,), rank), torch.full((2, 2), rank / 2)]
    for where in None, device:
        with dist._coalescing_manager(device=where, async_ops=True) as batch:
            outputs = [tensor.new_empty(size, *tensor.shape) for tensor in tensors]
            for output, tensor in zip(outputs, tensors, strict=True):
                all_gather_single(output, tensor)
        batch.wait()
        assert [output.flatten()[-1] for output in outputs] == [size - 1, (size - 1) / 2]


def test_objects(rank, size):
    dist.all_gather_object(everyone := [None] * size, {"rank": "x" * rank})
    assert everyone == [{"rank": "x" * other} for other in range(size)]
    dist.gather_object(rank, at_root := [None] * size if rank == 0 else None)
    assert at_root == (list(range(size)) if rank == 0 else None)
    dist.scatter_object_list(own := [None], everyone if rank == 0 else None)
    dist.broadcast_object_list(last := [own[0], rank], size - 1)
    assert own == [everyone[rank]] and last == [everyone[-1], size - 1]


@pytest.mark.several_ranks
def test_messages(place, rank, size):
    ahead, behind = (rank + 1) % size, (rank - 1) % size
    first, second = place(torch.zeros(2, 3)), place(torch.zeros(2, 3))
    operations = [
        dist.P2POp(dist.isend, place(torch.full((6,), rank + tag + 0.0)), ahead, tag=tag)
        for tag in (1, 2)
    ]
    operations += [dist.P2POp(dist.irecv, second, behind, tag=2)]
    works = dist.batch_isend_irecv(operations)
    assert dist.recv(first, tag=1) == behind
    assert all(work.wait() and work.is_success() for work in works)
    assert (first.unique().item(), second.unique().item()) == (behind + 1, behind + 2)


def test_groups_in_any_order_and_number(rank, size):
    """Only the members make a group, its ranks have any order, and they destroy it at any time."""
    shared, own, groups = random.Random(0), random.Random(rank), []
    for _ in range(40):
        ranks = shared.sample(range(size), shared.randint(1, size))
        ranks, order = (sorted(ranks), {}) if IS_OLD else (ranks, {"sort_ranks": False})
        if (group := dist.new_group(ranks, **order)) != dist.GroupMember.NON_GROUP_MEMBER:
            groups.append((group, ranks, torch.empty(len(ranks), dtype=torch.int64)))
    own.shuffle(groups)
    works = []
    for group, ranks, room in groups:
        works.append(all_gather_single(room, torch.tensor([rank]), group, async_op=True))
        works.append(dist.broadcast(root := torch.tensor([rank]), ranks[-1], group, async_op=True))
        works[-1].expected = root, ranks[-1]
    for work in works:
        work.wait()
    assert all(root.item() == wanted for root, wanted in (work.expected for work in works[1::2]))
    for group, ranks, room in groups:
        assert room.tolist() == ranks
        dist.destroy_process_group(group)
    with pytest.raises(ValueError, match="has been destroyed"):
        groups[0][0].allreduce([torch.ones(1)])


@pytest.mark.thorough
@pytest.mark.layouts("openmpi-2-shm", "torchrun-h1h1h2-auto", "mpich-2-shm")
def test_destroyed_groups_are_freed():
    import psutil

    for turn in range(2500):  # MPICH has room for about 2,000 communicators.
        dist.barrier(group := dist.new_group())
        dist.destroy_process_group(group)
        if turn == 100:
            files = psutil.Process().num_fds()
    assert psutil.Process().num_fds() <= files + 16


@pytest.mark.gpu(None)
def test_groups_of_gloo_and_rondels_own_sets_stay_apart(added, size, monkeypatch, layout):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0" if layout.hosts else "lo")
    dist.new_group([0])
    assert added([0]).ranks == [0]
    dist.all_reduce(tensor := torch.ones(1), group=dist.new_group(backend="gloo"))
    assert tensor.item() == size


@pytest.mark.several_ranks
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda odd: dist.all_reduce(torch.ones(2 + odd)), r"\[2\] .*rank 1 +float32 \[3\]"),
        (
            lambda odd: dist.broadcast(torch.ones(2), 0) if odd else dist.all_reduce(torch.ones(2)),
            r"different calls.* allreduce .*rank 1 +broadcast",
        ),
        (
            lambda odd: all_gather_single(torch.ones(hvd.size() * (2 + odd)), torch.ones(2 + odd)),
            r"allgather .*rank 1 +float32 \[3\]",
        ),
    ],
    ids=["sizes", "calls", "gathered sizes"],
)
def test_a_mismatch_names_the_ranks_and_the_users_lines(call, words, rank, size):
    with pytest.raises(hvd.MismatchError, match=f"(?s){words}") as caught:
        call(rank == 1)
    assert len(re.findall(r"test_c10d_calls\.py:\d+", str(caught.value))) == 2
    dist.all_reduce(tensor := torch.ones(1))
    assert tensor.item() == size


@pytest.mark.several_ranks
def test_splits_that_add_up_but_differ_are_a_mismatch(rank, size):
    expected = [2, 0, *[1] * (size - 2)] if rank == 0 else None
    work = dist.all_to_all_single(torch.ones(size), torch.ones(size), expected, async_op=True)
    if rank == 0:
        with pytest.raises(hvd.MismatchError, match="has sent 1 elements, but rank 0 expected 2"):
            work.wait()
    else:
        work.wait()


def test_any_number_of_works_may_be_dropped(rank, size):
    outputs = torch.zeros(1000, size, 1)
    for output in outputs:
        dist.all_gather(list(output), torch.ones(1), async_op=True)
    dist.barrier()
    assert outputs.min() == 1


@pytest.mark.several_ranks
def test_a_dropped_works_error_is_raised_by_the_next_wait(rank):
    dist.all_reduce(torch.ones(2 + (rank == 1)), async_op=True)
    with pytest.raises(hvd.MismatchError, match="ranks disagree on allreduce"):
        dist.barrier()
    dist.barrier()


@pytest.mark.several_ranks
def test_a_message_does_not_reach_the_next_group_of_that_name(rank, restart):
    if rank == 0:
        dist.isend(torch.tensor([111]), 1)
    dist.destroy_process_group()
    hvd.init_process_group()
    if rank == 0:
        dist.send(torch.tensor([222]), 1)
    elif rank == 1:
        dist.recv(tensor := torch.tensor([0]), 0)
        assert tensor.item() == 222
    restart()


@pytest.mark.gpu("standin")
@pytest.mark.layouts("openmpi-3-nccl-standin")
def test_the_cpu_and_the_gpu_have_their_own_orders(rank, size):
    tensors = [posing.place(torch.ones(2), -1), torch.ones(3)]
    for work in [dist.all_reduce(t, async_op=True) for t in tensors[:: 1 if rank else -1]]:
        work.wait()
    assert torch.cat(tensors).tolist() == [size] * 5


def test_a_future_may_be_asked_for_after_its_group_has_gone(size):
    work = dist.all_reduce(torch.ones(1), group=(group := dist.new_group()), async_op=True)
    dist.destroy_process_group(group)
    assert work.get_future().wait()[0].item() == size


@pytest.mark.gpu(None)
@pytest.mark.several_ranks
def test_a_callback_that_waits_for_a_later_future_ends_with_the_timeout(rank, default_group):
    if rank > 0:
        hvd.barrier()  # Rank 0 attaches its callback first.
        dist.barrier(), dist.barrier()
        return
    first = dist.barrier(async_op=True).get_future()
    default_group.set_timeout(datetime.timedelta(seconds=2))
    second = dist.barrier(async_op=True).get_future()
    stuck = first.then(lambda _: second.wait())
    hvd.barrier()
    with pytest.raises(RuntimeError, match="must not wait for a later future"):
        stuck.wait()


@pytest.mark.thorough
@pytest.mark.layouts("openmpi-2-shm")
def test_a_slow_callback_is_no_deadlock(rank, size):
    other, tensor = dist.new_group(), torch.ones(1)

    def slowly(_):
        time.sleep(6 * (rank == 0))
        dist.all_reduce(tensor)

    time.sleep(0.3 * rank)  # So rank 0's callback is attached in time to run in a thread.
    future = dist.barrier(async_op=True).get_future().then(slowly)
    if rank == 1:
        future.wait()
    dist.barrier(other)
    future.wait()
    assert tensor.item() == size


@pytest.mark.several_ranks
def test_an_error_reaches_a_future(rank):
    future = dist.all_reduce(torch.ones(2 + (rank == 1)), async_op=True).get_future()
    with pytest.raises(RuntimeError, match="ranks disagree on allreduce"):
        future.then(lambda done: done.value()).wait()


@pytest.mark.several_ranks
@pytest.mark.layouts("mpich-h1h1h2-auto", "torchrun-h1h1h2-auto", "openmpi-2-shm", *GPUS)
def test_a_timeout_names_the_late_rank_and_leaves_the_call_in_flight(rank, size):
    group, tensor = dist.new_group(), torch.ones(1)
    for _ in range(2):  # The native path serves a kind of call from the second one on.
        dist.all_reduce(tensor.clone(), group=group)
    group.set_timeout(datetime.timedelta(seconds=1.5))
    hvd.barrier()
    if rank == 1:
        time.sleep(3.5)
        dist.all_reduce(tensor, group=group)
    else:
        start = time.monotonic()
        with pytest.raises(hvd.StallError, match=r"(?s)timeout of 1.5 s.*rank 1 on \S+ is late"):
            dist.all_reduce(tensor, group=group)
        assert time.monotonic() - start >= 1.5
    group.set_timeout(datetime.timedelta(seconds=60))
    dist.barrier(group)
    assert tensor.item() == size


@pytest.mark.several_ranks
def test_a_wait_may_have_a_timeout_of_its_own(rank, size):
    tensor = torch.ones(1)
    if rank > 0:
        work = dist.all_reduce(tensor, async_op=True)
        with pytest.raises(hvd.StallError, match=r"test_c10d_calls.py:\d+ .* timeout of 0.01 s"):
            work.wait(datetime.timedelta(milliseconds=10))
        assert not work.is_completed()
    hvd.barrier()
    (work if rank else dist.all_reduce(tensor, async_op=True)).wait()
    assert tensor.item() == size
