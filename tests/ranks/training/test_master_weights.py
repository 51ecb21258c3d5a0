"""16-bit models, updated through float32 copies."""

import copy

import pytest
import torch
from harness import peers
from harness.layouts import LOOPS
from harness.training import network
from torch import nn, optim

import rondel.torch as hvd

pytestmark = [pytest.mark.layouts("alone", *LOOPS), pytest.mark.parametrize("shard", [False, True])]

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def slopes(parameters, ranks, step):
    """Gradients whose sum over the ranks, and its average, are exact in 16 bits."""
    draw = [torch.Generator("cpu").manual_seed(100 * step + rank) for rank in ranks]
    return [
        sum(torch.randint(-8, 9, p.shape, generator=g, device="cpu") for g in draw).to(p.device)
        * (hvd.size() / len(ranks) / 64)
        for p in parameters
    ]


def loss_of(model, rank, step):
    gradients = slopes(list(model.parameters()), [rank], step)
    return sum((p.float() * g).sum() for p, g in zip(model.parameters(), gradients, strict=True))


class Reference:
    """One process, with master weights written out by hand."""

    def __init__(self, model, kind, size):
        self.dtypes = [parameter.dtype for parameter in model.parameters()]
        self.masters = [parameter.detach().float().clone() for parameter in model.parameters()]
        self.optimizer, self.size = kind(self.masters), size

    def step(self, step, factor=1):
        gradients = slopes(self.masters, range(self.size), step)
        for master, gradient in zip(self.masters, gradients, strict=True):
            master.grad = gradient * factor
        self.optimizer.step()

    def check(self, model, optimizer, tolerance=1e-6):
        saved = optimizer.state_dict()
        masters = saved["master_weights"]["values"]
        for index, (parameter, master) in enumerate(
            zip(model.parameters(), self.masters, strict=True)
        ):
            own = masters.get(index, parameter.detach())
            torch.testing.assert_close(own, master, rtol=0, atol=tolerance)
            assert torch.equal(parameter, own.to(self.dtypes[index]))
        peers.assert_same_bits(*model.parameters())


def adamw(parameters, **options):
    """Its steps are too small to change most 16-bit weights."""
    return optim.AdamW(parameters, lr=2e-5, **options)


def train(model, optimizer, rank, steps, reference=None):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, rank, step).backward()
        optimizer.step()
        if reference:
            reference.step(step)


@HALVES
def test_it_matches_one_process_and_resumes_with_every_bit(run, shard, dtype, rank, size):
    model = network(dtype=dtype)
    model[2].float()
    optimizer = run.wrap(model, adamw(model.parameters()), shard=shard, master_weights=True)
    reference = Reference(model, adamw, size)
    train(model, optimizer, rank, range(5), reference)
    reference.check(model, optimizer)
    saved, weights = copy.deepcopy((optimizer.state_dict(), model.state_dict()))
    torch.testing.assert_close(saved["state"], reference.optimizer.state_dict()["state"])
    kept = sum(master.numel() for master in optimizer._rondel.update.shards.masters.values())
    assert sum(peers.gather(kept)) == 214 * (1 if shard else size)

    optimizer = adamw(model.parameters())
    optimizer = run.wrap(model, optimizer, shard=not shard, master_weights=True)
    train(model, optimizer, rank, [50])
    optimizer.load_state_dict(copy.deepcopy(saved))  # before the model's, on purpose
    model.load_state_dict(weights)
    train(model, optimizer, rank, range(5, 8), reference)
    reference.check(model, optimizer)

    plain = adamw(copy.deepcopy(model).parameters())
    plain.load_state_dict(saved)
    assert [int(state["step"]) for state in plain.state.values()] == [5] * 6


def test_a_load_on_rank_0_before_the_broadcast_brings_the_masters(run, shard, rank, size):
    model = network(dtype=torch.bfloat16)
    optimizer = run.wrap(model, adamw(model.parameters()), master_weights=True)
    reference = Reference(model, adamw, size)
    train(model, optimizer, rank, range(3), reference)
    saved = optimizer.state_dict()
    optimizer = run.wrap(model, adamw(model.parameters()), shard=shard, master_weights=True)
    if rank == 0:
        optimizer.load_state_dict(saved)
    hvd.broadcast_optimizer_state(optimizer, 0)
    train(model, optimizer, rank, [3], reference)
    reference.check(model, optimizer)


def test_weights_that_the_program_writes_are_kept(run, shard, rank, size):
    model = network(dtype=torch.bfloat16)
    optimizer = run.wrap(model, adamw(model.parameters()), shard=shard, master_weights=True)
    reference = Reference(model, adamw, size)
    train(model, optimizer, rank, range(2), reference)
    model[0].weight.data[3] = reference.masters[0][3] = 5
    train(model, optimizer, rank, [2], reference)
    reference.check(model, optimizer)


@pytest.mark.parametrize("fused", [False, True])
def test_float16_with_a_scaler_an_overflow_and_clipping(run, shard, fused, rank, size, device):
    model, scaler = network(dtype=torch.float16), torch.amp.GradScaler(device.type, 2.0**32)
    model[2].float()

    def kind(parameters):
        return optim.SGD(parameters, lr=2.0**14, momentum=0.5, fused=fused)

    optimizer = run.wrap(model, kind(model.parameters()), shard=shard, master_weights=True)
    reference, tiny = Reference(model, kind, size), 2.0**-22  # unscaled, float16 would lose them
    for step in range(4):
        optimizer.zero_grad()
        overflows = (step, rank) == (1, size - 1)
        scaler.scale(loss_of(model, rank, step) * (1e9 if overflows else tiny)).backward()
        with pytest.raises(ValueError, match=r"float16.*get_scale"):
            scaler.unscale_(optimizer)
        norm = optimizer.clip_grad_norm_(1e-7 * scaler.get_scale()) / scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        if step != 1:
            gradients = slopes(reference.masters, range(size), step)
            assert norm == pytest.approx(tiny * nn.utils.get_total_norm(gradients).item(), rel=1e-4)
            reference.step(step, tiny * 1e-7 / norm)
    assert scaler.get_scale() == 2.0**31
    reference.check(model, optimizer, tolerance=2e-6)


def test_an_optimizer_that_assigns_new_data(run, shard):
    class Descent(optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data = parameter.data - parameter.grad / 1024

    model = nn.ParameterList([torch.ones(4, dtype=torch.bfloat16)])
    optimizer = run.wrap(model, Descent(model.parameters(), {}), shard=shard, master_weights=True)
    for _ in range(32):
        optimizer.zero_grad()
        model[0].sum().backward()
        optimizer.step()
    assert model[0].tolist() == [31 / 32] * 4
