"""Loops that are built at random from what people write, against one process.

`--thorough` runs 200 seeds. RANDOM_LOOPS in the environment sets another number.
"""

import contextlib
import copy
import os
import random
from functools import partial

import pytest
import torch
from harness.layouts import LOOPS
from harness.training import FEATURES, WHOLE, sgd
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import rondel.torch as hvd

pytestmark = [pytest.mark.layouts(*LOOPS), pytest.mark.several_ranks]
QUICK, SEEDS = 20, int(os.environ.get("RANDOM_LOOPS", 200))


class Model(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.table = nn.Embedding(30, FEATURES, max_norm=1.5)
        self.first, self.norm = nn.Linear(FEATURES, FEATURES, bias=False), norm
        self.last = nn.Linear(FEATURES, FEATURES)
        self.temperature = nn.Parameter(torch.ones(1))

    def forward(self, inputs):
        looked_up = self.table(inputs[:, 0].abs().mul(9).long().clamp(max=29))
        return self.last(self.norm(self.first(inputs) + looked_up).tanh()) * self.temperature


class Loop:
    """Every rank, and the one process, draw the same pieces in the same order."""

    def __init__(self, run, seed, *, adds_own_terms):
        self.own_terms = [self.add_own_term] * 2 * adds_own_terms
        self.run, self.draw, self.batches = run, random.Random(seed), iter(range(10_000))
        draw = self.draw
        kind = draw.choice([None, None, hvd.SyncBatchNorm, nn.SyncBatchNorm])
        self.model = Model(nn.BatchNorm1d(FEATURES) if kind else nn.Identity()).double()
        if kind and run.distributed:
            self.model = kind.convert_sync_batchnorm(self.model)
        self.may_skip = kind is None
        self.options = {
            "backward_passes_per_step": draw.choice([1, 1, 2, 3]),
            "bucket_bytes": draw.choice([1, 400, None]),
        }
        self.build_optimizer()

    def build_optimizer(self):
        getattr(self.run, "optimizers", []).clear()  # The program drops the earlier one.
        kind = self.draw.choice([sgd, sgd, lambda p: torch.optim.AdamW(p, lr=0.01, eps=1e-3)])
        self.optimizer = self.run.wrap(self.model, kind(self.model.parameters()), **self.options)

    def gather(self, tensor):
        return hvd.allgather(tensor) if self.run.distributed else tensor

    # Losses.

    def squares(self):
        return self.run.loss(self.model, next(self.batches))

    def contrastive(self):
        left, right = (self.gather(self.model(x)) for x in self.run.batch(next(self.batches)))
        logits = self.model.temperature * left @ right.T
        return nn.functional.cross_entropy(logits, torch.arange(len(logits)))

    def largest(self):
        own = self.model(self.run.batch(next(self.batches))[0]).amax(0)
        return (hvd.allreduce(own, op=hvd.Max) if self.run.distributed else own).square().mean()

    def penalty(self):
        inputs = self.run.batch(next(self.batches))[0].requires_grad_()
        (slope,) = torch.autograd.grad(self.model(inputs).square().sum(), inputs, create_graph=True)
        return slope.square().mean() / 10

    def loss(self):
        return self.draw.choice(
            [self.squares] * 3 + [self.contrastive, self.largest, self.penalty]
        )()

    # Changes between steps.

    def replace_a_parameter(self):
        old, new = self.model.last.bias, nn.Parameter(self.model.last.bias.detach() * 0.5)
        self.model.last.bias, listed = new, self.optimizer.param_groups[0]["params"]
        listed[[parameter is old for parameter in listed].index(True)] = new
        self.optimizer.state.pop(old, None)

    def load_by_assigning(self):
        self.model.load_state_dict(copy.deepcopy(self.model.state_dict()), assign=True)
        self.build_optimizer()

    def freeze_or_thaw(self):
        self.model.first.requires_grad_(self.draw.random() < 0.5)

    def drop_a_step(self):
        self.loss().backward()

    # Changes to gradients.

    def trained(self):
        return [p for p in self.model.parameters() if p.requires_grad and p.grad is not None]

    def add_own_term(self):
        how, chosen = (
            self.draw.randrange(3),
            [p for p in self.trained() if self.draw.random() < 0.6],
        )
        terms = torch.autograd.grad(self.squares(), self.trained())
        for parameter, term in zip(self.trained(), terms, strict=True):
            if not any(parameter is one for one in chosen):
                continue
            if how == 0:
                parameter.grad = parameter.grad + term
            else:
                (parameter.grad if how == 1 else parameter.grad.data).add_(term)

    def decay(self):
        for parameter in self.trained():
            if parameter is not self.model.table.weight:
                parameter.grad.data.add_(parameter.data, alpha=0.1)

    def clip_by_norm(self):
        clip_grad_norm_(self.model.parameters(), 0.3)

    def clip_by_value(self):
        clip_grad_value_(self.model.parameters(), 0.05)

    def clip_by_hand(self):
        if self.run.distributed:
            self.optimizer.synchronize()
        for parameter in self.trained():
            parameter.grad.div_(parameter.grad.norm().clamp(min=0.1))

    def step(self):
        draw, run = self.draw, self.run
        changes = [self.replace_a_parameter, self.load_by_assigning, self.freeze_or_thaw]
        draw.choice([*changes, self.build_optimizer, *[self.drop_a_step, int] * 3])()
        draw.choice([self.optimizer, self.model]).zero_grad(set_to_none=draw.random() < 0.5)
        # A rank may skip only the step's first reduction.
        skips = self.may_skip and draw.random() < 0.25
        for _ in range(draw.choice([0, 0, 1, 2])):
            is_local = draw.random() < 0.5 or skips
            with run.no_sync(self.optimizer) if is_local else contextlib.nullcontext():
                self.loss().backward()
        if skips:
            run.backward(run.losses(self.model, next(self.batches), absent=[draw.randrange(2)]))
            edits = [int]
        else:
            self.loss().backward()
            edits = [int, *self.own_terms, self.decay]
        draw.choice(edits)()
        draw.choice([int, self.clip_by_norm, self.clip_by_value, self.clip_by_hand])()
        self.optimizer.step()


@pytest.mark.parametrize(
    "seed",
    [pytest.param(n, marks=[pytest.mark.thorough] * (n >= QUICK)) for n in range(SEEDS)],
)
def test_a_loop_of_random_pieces(like_one_process, request, seed):
    if seed % 4 == 0:
        request.getfixturevalue("restart")(RONDEL_WAIT="step")

    def train(run, *, adds_own_terms=True):
        loop = Loop(run, seed, adds_own_terms=adds_own_terms)
        for _ in range(7):
            loop.step()
        return loop.model

    like_one_process(train, tolerance=1e-9, shards=WHOLE)
    if seed % 2:  # Stage 2 refuses a term that differs between ranks.
        like_one_process(partial(train, adds_own_terms=False), tolerance=1e-9, shards=[1, 2])
