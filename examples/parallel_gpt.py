"""Trains a small GPT with data, tensor and pipeline parallelism, all of them torch's own.

    rondel run -np 8 python examples/parallel_gpt.py            # or torchrun --nproc-per-node 8
    python examples/parallel_gpt.py --alone                     # the same losses, in one process

The script does not import Rondel. It only names the back end in `init_process_group`. The model
learns to continue this file's own text, byte by byte.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

WIDTH, HEAD, LENGTH, BATCH, MICROBATCHES = 64, 16, 32, 32, 4
# Each rank of a tensor-parallel pair has half of the heads, and half of the hidden units.
PLAN = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
PLAN |= {name: RowwiseParallel() for name in ("mix", "down")}


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(LENGTH, WIDTH))

    def forward(self, tokens):
        return self.tokens(tokens) + self.positions


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, hidden):
        normed = self.first_norm(hidden)
        heads = (
            layer(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.down(functional.gelu(self.up(self.second_norm(hidden))))


def loss_of(logits, targets):
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def in_one_process(model):
    def step(inputs, targets):
        (loss := loss_of(model(inputs), targets)).backward()
        return loss.item()

    return model, step


def in_parallel(model, replicas):
    """Return this rank's part of the model, and a step that gives the loss on one rank."""
    dist.init_process_group("rondel")
    mesh = init_device_mesh("cpu", (2, replicas, 2), mesh_dim_names=("pipeline", "data", "tensor"))
    place, replica, half = mesh.get_coordinate()
    part = model[3:] if place else model[:3]
    for block in (layer for layer in part if isinstance(layer, Block)):
        fully_shard(parallelize_module(block, mesh["tensor"], PLAN), mesh=mesh["data"])
    fully_shard(part, mesh=mesh["data"])
    stage = PipelineStage(part, place, 2, torch.device("cpu"), group=mesh["pipeline"].get_group())
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_of)

    def step(inputs, targets):
        if stage.is_first:
            schedule.step(inputs[replica::replicas])
            return None
        schedule.step(target=targets[replica::replicas], losses=(losses := []))
        loss = torch.stack(losses).mean().detach()
        dist.all_reduce(loss, dist.ReduceOp.AVG, mesh["data"].get_group())
        return loss.item() if replica == half == 0 else None

    return part, step


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=int, default=2, help="replicas, each of 4 ranks")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--alone", action="store_true", help="train in one process")
    flags = parser.parse_args()

    torch.manual_seed(0)  # Every rank builds the whole model, and draws the whole batch.
    head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))
    model = nn.Sequential(Embedding(), *(Block() for _ in range(4)), head)
    windows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, LENGTH + 1, 1)
    batches = windows[torch.randint(len(windows), (flags.steps, BATCH))]

    part, step = in_one_process(model) if flags.alone else in_parallel(model, flags.data)
    optimizer = torch.optim.AdamW(part.parameters(), lr=3e-3)
    for number, batch in enumerate(batches, 1):
        optimizer.zero_grad()
        loss = step(batch[:, :-1], batch[:, 1:])
        optimizer.step()
        if loss is not None:
            print(f"step {number}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
