"""Code between `backward()` and `step()` sees averaged gradients, and its changes stand."""

import contextlib

import pytest
import torch
from harness import peers
from harness.layouts import FEW
from harness.training import STEPS, network, sgd
from torch.nn.utils import clip_grad_norm_

import rondel.torch as hvd

pytestmark = pytest.mark.layouts(*FEW)

MAX_NORM = 0.05


@pytest.mark.parametrize("how", ["plain", "synchronize", "skip_synchronize", "method"])
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["average", "sum"])
def test_clipping(like_one_process, how, op, size):
    norms = {True: [], False: []}

    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()), op=op, bucket_bytes=1000)
        way = how if run.distributed else "plain"
        scale = size if op == hvd.Sum and not run.distributed else 1
        for step in range(STEPS):
            optimizer.zero_grad()
            (run.loss(model, step) * scale).backward()
            if way.endswith("synchronize"):
                optimizer.synchronize()
            if way == "method":
                norms[run.distributed].append(optimizer.clip_grad_norm_(MAX_NORM))
            else:
                norms[run.distributed].append(clip_grad_norm_(model.parameters(), MAX_NORM))
            skip = way == "skip_synchronize"
            with optimizer.skip_synchronize() if skip else contextlib.nullcontext():
                optimizer.step()
        return model

    like_one_process(train)
    assert min(norms[False]) > MAX_NORM
    torch.testing.assert_close(norms[True], 3 * norms[False], rtol=0, atol=1e-11)


@pytest.mark.parametrize("how", ["synchronize", "method"])
def test_clipping_after_fewer_passes_than_declared(like_one_process, how):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()), backward_passes_per_step=4)
        for step in range(STEPS):
            optimizer.zero_grad()
            run.loss(model, step).backward()
            if run.distributed and how == "method":
                optimizer.clip_grad_norm_(MAX_NORM)
            else:
                if run.distributed:
                    optimizer.synchronize()
                clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
        return model

    like_one_process(train)


@pytest.mark.several_ranks
def test_gradients_are_sent_once(run, counted):
    model = network(width=300)
    optimizer = run.wrap(model, sgd(model.parameters()))
    run.steps(model, optimizer)
    optimizer.zero_grad()
    with counted() as backward:
        run.loss(model, 0).backward()
    with counted() as rest:
        optimizer.synchronize()
        optimizer.clip_grad_norm_(MAX_NORM)
        optimizer.step()
    sent = [counts["sent"] for counts in (backward, rest)]
    assert sent[1] < max(sent[0] / 100, 200)  # Ranks only tell each other that nothing has changed.


@pytest.mark.parametrize("unscale", [False, True], ids=["plain", "clipped"])
@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
def test_all_ranks_skip_the_step_in_which_one_overflows(
    like_one_process, fused, unscale, size, device
):
    scales = {}

    def train(run):
        model = network(dtype=torch.float32)
        optimizer = run.wrap(model, sgd(model.parameters(), fused=fused))
        scaler = torch.amp.GradScaler(device.type, init_scale=1024)
        for step in range(STEPS):
            optimizer.zero_grad()
            loss = run.loss(model, step, dtype=torch.float32)
            overflows = step == 1 and size - 1 in run.ranks
            scaler.scale(loss * (1e38 if overflows else 1)).backward()
            if unscale:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), MAX_NORM)
            scaler.step(optimizer)
            scaler.update()
        scales[run.distributed] = scaler.get_scale()
        return model

    like_one_process(train, tolerance=1e-6)
    assert peers.gather(scales) == [{False: 512, True: 512}] * size
