"""Sparse tensors, and embeddings with sparse gradients."""

import pytest
import torch
from harness import data, peers
from harness.layouts import FEW, LOOPS
from harness.training import STEPS
from torch import nn

import rondel.torch as hvd

pytestmark = pytest.mark.layouts(*LOOPS)

ROWS = 5000


@pytest.mark.layouts(*FEW)
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=repr)
@pytest.mark.parametrize("sparse_dim", [1, 2])
def test_a_sparse_allreduce_is_the_dense_one(op, sparse_dim, rank, size, device):
    inputs = [own * (own > 1) * (r != 1) for r, own in enumerate(data.samples(size, (9, 4)))]
    wait = hvd.sparse_allreduce_async(inputs[rank].to(device).to_sparse(sparse_dim), "rows", op)
    assert wait().is_sparse
    data.assert_reduced(wait().to_dense(), inputs, op)
    peers.assert_same_bits(wait().to_dense())


def test_a_dense_tensor_or_another_op_is_refused():
    with pytest.raises(ValueError, match="sparse COO"):
        hvd.sparse_allreduce_async(torch.ones(2), "dense", hvd.Sum)
    with pytest.raises(ValueError, match="Average or"):
        hvd.sparse_allreduce_async(torch.ones(2).to_sparse(), "largest", hvd.Max)


class Lookup(nn.Module):
    """With `hidden`, nothing but its gradient shows that the table is sparse."""

    def __init__(self, hidden=False):
        super().__init__()
        self.table = nn.Embedding(ROWS, 4, sparse=not hidden, dtype=torch.float64)
        self.head = nn.Linear(4, 1, dtype=torch.float64)

    def loss(self, rank, step, dense=False):
        rows = torch.tensor([rank + step, 7, 7, ROWS - 1 - rank])
        vectors = nn.functional.embedding(rows, self.table.weight, sparse=not dense)
        return self.head(vectors).square().mean()


@pytest.mark.parametrize("wait", ["backward", "step"])
@pytest.mark.parametrize("hidden", [False, True], ids=["declared", "hidden"])
@pytest.mark.parametrize("options", [{}, {"sparse_as_dense": True}], ids=["gathered", "as_dense"])
def test_training_with_accumulation_absent_ranks_and_a_dense_pass(
    like_one_process, restart, hidden, options, wait
):
    restart(RONDEL_WAIT=wait)

    def train(run):
        model = Lookup(hidden)
        optimizer = run.wrap(model, torch.optim.SGD(model.parameters(), lr=0.1), **options)
        for step in range(5):
            optimizer.zero_grad()
            run.backward(
                lambda rank, step=step: (
                    None
                    if (step, rank) == (1, 1)
                    else model.loss(rank, step, (step, rank) == (3, 0))
                )
            )
            if step == 2:
                run.backward(lambda rank: model.loss(rank, 100))
            optimizer.step()
            assert model.table.weight.grad.is_sparse == (step != 3)
        return model

    like_one_process(train)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=repr)
def test_sparse_adam_sends_only_the_rows_in_use(like_one_process, counted, op, size):
    def train(run):
        model = Lookup()
        model.head.requires_grad_(False)
        optimizer = run.wrap(model, torch.optim.SparseAdam([model.table.weight], eps=1), op=op)
        scale = size if op == hvd.Sum and not run.distributed else 1
        with counted() as counts:
            for step in range(STEPS):
                optimizer.zero_grad()
                for shift in (0, 50):
                    run.backward(lambda rank, at=step + shift: scale * model.loss(rank, at))
                optimizer.step()
        assert counts["sent"] < model.table.weight.nbytes / 2
        return model

    like_one_process(train, shards=[False])
