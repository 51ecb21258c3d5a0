"""Trains a recommendation model, DLRM (Naumov et al. 2019), on made-up clicks.

    rondel run -np 2 python examples/dlrm.py [--device cuda]

Each embedding table lives on one rank, which looks it up for the whole batch. An alltoall then
gives every rank all tables' vectors for its share of the batch. The dense layers are data-parallel,
and the lower ones work while the vectors travel, forward and backward. Up to rounding, the losses
are the same on any number of ranks.
"""

import argparse

import torch
from torch import Tensor, nn

import rondel.torch as hvd

TABLE_ROWS = 20_000, 5_000, 1_000, 300, 100, 30, 10
NUMBERS, WIDTH, IDS_IN_A_BAG = 13, 16, 2
BATCH_SIZE = 500  # The ranks share this batch.


def clicks(step: int, device: torch.device) -> list[Tensor]:
    """Make up a batch: numeric features, ids for each table, and which samples were clicks."""
    generator = torch.Generator("cpu").manual_seed(step)
    numbers = torch.randn(BATCH_SIZE, NUMBERS, generator=generator, device="cpu")
    shape = len(TABLE_ROWS), BATCH_SIZE, IDS_IN_A_BAG
    popularity = torch.rand(shape, generator=generator, device="cpu") ** 4
    ids = (popularity * torch.tensor(TABLE_ROWS, device="cpu")[:, None, None]).long()
    liking = (2.0 * ids).sin().sum((0, 2)) + numbers[:, 0] * numbers[:, 1]
    return [part.to(device) for part in (numbers, ids, (liking > 0).to(numbers.dtype))]


def make_table(number: int) -> nn.EmbeddingBag:
    """Build a table whose first weights do not depend on the rank that holds it."""
    generator = torch.Generator("cpu").manual_seed(1000 + number)
    weights = 0.1 * torch.randn(TABLE_ROWS[number], WIDTH, generator=generator, device="cpu")
    return nn.EmbeddingBag.from_pretrained(weights, freeze=False, mode="sum", sparse=True)


class DenseLayers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        vectors = len(TABLE_ROWS) + 1
        self.register_buffer("pairs", torch.tril_indices(vectors, vectors, -1))
        self.bottom = nn.Sequential(nn.Linear(NUMBERS, 128), nn.ReLU(), nn.Linear(128, WIDTH))
        features = WIDTH + self.pairs.shape[1]
        self.top = nn.Sequential(nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, 1))

    def score(self, bottom: Tensor, embedded: list[Tensor]) -> Tensor:
        vectors = torch.stack([bottom, *embedded], 1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([bottom, products], 1)).squeeze(1)


def forward(
    dense: DenseLayers, tables: dict[int, nn.EmbeddingBag], numbers: Tensor, ids: Tensor
) -> Tensor:
    """Return the scores of this rank's share of the batch."""
    rank, size = hvd.rank(), hvd.size()
    shares = numbers.tensor_split(size)

    # 2. A rank with no table must still take part in the backward alltoall: hence the empty start.
    found = [numbers.new_zeros(len(numbers), 0, WIDTH, requires_grad=True)]
    found += [table(ids[number])[:, None] for number, table in tables.items()]
    sent = torch.cat(found, 1).flatten(0, 1)
    # The tables get the sum of the ranks' gradients, where the dense layers get their mean.
    sent.register_hook(lambda gradient: gradient / size)

    # 3. What runs between the start and the wait overlaps with the alltoall, in both passes.
    pending = hvd.start_alltoall(sent, [len(share) * len(tables) for share in shares])
    bottom = dense.bottom(shares[rank])
    parts = pending.wait().split(pending.received_splits)

    by_rank = [part.unflatten(0, (len(bottom), -1)) for part in parts]
    return dense.score(bottom, [by_rank[n % size][:, n // size] for n in range(len(TABLE_ROWS))])


def train(steps: int, device: torch.device) -> tuple[DenseLayers, dict[int, nn.EmbeddingBag]]:
    torch.manual_seed(0)
    dense = DenseLayers().to(device)
    # 1. Only the dense layers are Rondel's to average. A table's optimizer is an ordinary one.
    optimizer = hvd.distribute(dense, torch.optim.Adam(dense.parameters(), lr=0.003))
    rank, size = hvd.rank(), hvd.size()
    tables = {n: make_table(n).to(device) for n in range(rank, len(TABLE_ROWS), size)}
    optimizers = [optimizer, *(torch.optim.SGD(t.parameters(), lr=0.5) for t in tables.values())]

    for step in range(1, steps + 1):
        numbers, ids, clicked = clicks(step, device)
        scores, wanted = forward(dense, tables, numbers, ids), clicked.tensor_split(size)[rank]
        total = nn.functional.binary_cross_entropy_with_logits(scores, wanted, reduction="sum")
        loss = total / (BATCH_SIZE / size)

        for each in optimizers:
            each.zero_grad()
        loss.backward()
        for each in optimizers:
            each.step()

        if step == 1 or step % 50 == 0:
            mean = hvd.allreduce(loss.detach()).item()
            if rank == 0:
                print(f"step {step:4}  loss {mean:.4f}")
    return dense, tables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    train(options.steps, hvd.select_gpu() if options.device == "cuda" else torch.device("cpu"))


if __name__ == "__main__":
    main()
