"""`overlap_forward=True` gives the weights of ordinary training, or raises."""

import copy
import pickle
import random
from collections import defaultdict

import pytest
import torch
from harness import data, layouts
from harness.training import FEATURES, network, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import rondel.torch as hvd
from rondel.torch._overlap.priority_sync import ChunkedWork, chunks_of

pytestmark = [pytest.mark.layouts("openmpi-5-shm", *layouts.LOOPS), pytest.mark.several_ranks]
OPTIONS = {"overlap_forward": True, "bucket_bytes": 700}


def is_put_off(parameter):
    return type(parameter) is not nn.Parameter


@pytest.mark.parametrize("seed", range(10))
def test_a_random_loop(like_one_process, seed):
    def train(run):
        draw, model = random.Random(seed), network(24).to(run.device)
        model.spare = nn.Parameter(torch.ones(FEATURES, dtype=torch.float64, device=run.device))
        kind = draw.choice([sgd, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.Adafactor])
        named = list(model.parameters())
        optimizer = kind([{"params": named[::2]}, {"params": named[1::2], "lr": 0.003}], lr=0.01)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        run.wrap(model, optimizer, **OPTIONS)
        average = torch.optim.swa_utils.AveragedModel(model)

        def backward(index):
            uses = draw.sample(range(hvd.size()), draw.randint(0, 1))
            run.backward(
                lambda r: run.loss(model, index, ranks=[r]) + (r in uses and model.spare.sum())
            )

        for index in range(10):
            zero = draw.choice([optimizer.zero_grad, model.zero_grad, lambda set_to_none: None])
            zero(set_to_none=draw.random() < 0.7)
            if (extra := draw.random()) < 0.15:
                backward(50 + index)
            elif extra < 0.3:
                with run.no_sync(optimizer):
                    backward(50 + index)
            backward(index)
            if draw.random() < 0.9:
                optimizer.step()
                schedule.step()
            action = draw.randrange(8)
            if action == 0:
                average.update_parameters(model)
            elif action == 1:
                model[2].weight.data.clamp_(-0.1, 0.1)
            elif action == 2:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            elif action == 3:
                with torch.inference_mode():
                    run.loss(model, 0)
        return nn.ModuleList([model, average])

    like_one_process(train, shards=[False], tolerance=1e-9)


def test_a_layer_is_updated_when_it_is_first_used(run):
    model = network(24).to(run.device)
    run.steps(model, optimizer := run.wrap(model, sgd(model.parameters()), **OPTIONS))
    optimizer.zero_grad()
    model.zero_grad()
    assert all(map(is_put_off, model.parameters())) and model[0].weight.grad is None
    assert model[0].weight.shape == (24, FEATURES) and is_put_off(model[0].weight)
    model[0](run.batch(0)[0])
    assert not is_put_off(model[0].weight)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for twin in copies:
        assert not any(map(is_put_off, twin.parameters()))
        torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("credit", [1, 3])
def test_what_is_left_after_the_pass_leaves_in_the_order_of_the_forward_pass(run, credit):
    model = network(24).to(run.device)
    run.steps(model, optimizer := run.wrap(model, sgd(model.parameters()), **OPTIONS))
    reducer, sent = optimizer._rondel.strategy, []
    reducer._credit = credit

    def send_chunk(work, plain=ChunkedWork.send_chunk):
        sent.append(reducer.layout.buckets.index(work.bucket))
        return plain(work)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ChunkedWork, "send_chunk", send_chunk)
        run.steps(model, optimizer, [0])
    assert len(sent) > 2 * len(set(sent)) and sent[0] == 0
    assert sent[:credit] == sorted(sent[:credit]) and sent[credit:] == sorted(sent[credit:])[::-1]


def test_weights_that_other_modules_use_and_a_closure(like_one_process):
    def train(run):
        layer = nn.TransformerEncoderLayer(FEATURES, 2, 32, dropout=0).double().to(run.device)
        layer.self_attn.batch_first = True
        optimizer = run.wrap(layer, sgd(layer.parameters()), **OPTIONS)
        for index in range(4):

            def closure(index=index):
                optimizer.zero_grad()
                inputs, targets = run.batch(index, shape=(3, FEATURES))
                outputs = checkpoint(layer, inputs, use_reentrant=False)
                (loss := nn.functional.mse_loss(outputs, targets)).backward()
                return loss

            assert optimizer.step(closure) > 0
        return layer

    like_one_process(train, shards=[False])


def test_a_rank_that_skips_backward_and_a_pass_that_raises(like_one_process):
    def train(run):
        model = network(24).to(run.device)
        optimizer = run.wrap(model, sgd(model.parameters()), **OPTIONS)
        for index in range(6):
            if index == 4:
                with model[0].bias.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
                    run.loss(model, index).backward()
            optimizer.zero_grad()
            run.backward(run.losses(model, index, absent=[1] if index == 2 else []))
            optimizer.step()
        return model

    like_one_process(train, shards=[False])


def test_clipping_raises_unless_the_step_gives_up_its_overlap(like_one_process):
    def train(run):
        model = network(24).to(run.device)
        optimizer = run.wrap(model, sgd(model.parameters()), **OPTIONS)
        for index in range(3):
            optimizer.zero_grad()
            run.loss(model, index).backward()
            if run.distributed:
                for refused in (
                    lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
                    lambda: optimizer.clip_grad_norm_(0.1),
                ):
                    with pytest.raises(RuntimeError, match="clipping by the global norm"):
                        refused()
                with pytest.raises(RuntimeError, match="GradScaler cannot skip"):
                    torch.amp.GradScaler(run.device.type).step(optimizer)
                optimizer.synchronize()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return model

    like_one_process(train, shards=[False])


def test_a_scaler_works_after_synchronize(like_one_process):
    def train(run):
        model, scaler = network(24).to(run.device), torch.amp.GradScaler(run.device.type)
        optimizer = run.wrap(model, sgd(model.parameters()), **OPTIONS)
        for index in range(4):
            optimizer.zero_grad()
            scaler.scale(run.loss(model, index) * (torch.inf if index == 2 else 1)).backward()
            if run.distributed:
                optimizer.synchronize()
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return model

    like_one_process(train, shards=[False])


def test_weighted_losses_accumulate(like_one_process):
    def train(run):
        model = network(24).to(run.device)
        optimizer = run.wrap(model, sgd(model.parameters()), **OPTIONS)
        for index in range(4):
            optimizer.zero_grad()
            parts = {(i, r): 1 + i % 2 + r for i in (index, index + 9) for r in range(hvd.size())}
            for (number, rank), count in parts.items():
                total = run.loss(model, number, ranks=[rank]) * count
                if not run.distributed:
                    (total / sum(parts.values())).backward()
                elif rank == hvd.rank():
                    hvd.weighted_loss(total, count).backward()
            optimizer.step()
        return model

    like_one_process(train, shards=[False])


def count_operations(model, inputs):
    updates = {torch.ops.aten.add_: lambda *_, **__: 10**6}
    with FlopCounterMode(display=False, custom_mapping=updates) as counter:
        model(inputs)
    return torch.tensor(float(counter.get_total_flops()), device=inputs.device)


AFTER_A_STEP = {
    "clear the state": lambda model, optimizer, x: optimizer.state.clear(),
    "replace the state": lambda model, optimizer, x: setattr(optimizer, "state", defaultdict(dict)),
    "edit the state": lambda model, optimizer, x: (
        optimizer.state[model[0].bias]["momentum_buffer"].mul_(0.5).clone()
    ),
    "delete a gradient": lambda model, optimizer, x: delattr(model[0].weight, "grad"),
    "transform": lambda model, optimizer, x: torch.func.jacrev(model)(x[0]).detach(),
    "trace": lambda model, optimizer, x: torch.jit.trace(model, x, check_trace=False)(x).detach(),
    "dispatch mode": lambda model, optimizer, x: count_operations(model, x),
}


@pytest.mark.gpu(None)
@pytest.mark.filterwarnings("ignore:`torch.jit.trace:DeprecationWarning")
@pytest.mark.parametrize("action", AFTER_A_STEP)
def test_a_program_cannot_tell_that_the_step_was_put_off(run, action):
    ends = []
    for options in {"bucket_bytes": 700}, OPTIONS:
        torch.manual_seed(0)
        model = network(24)
        run.steps(model, optimizer := run.wrap(model, sgd(model.parameters()), **options))
        assert is_put_off(model[0].weight) == (options is OPTIONS)
        seen = AFTER_A_STEP[action](model, optimizer, run.batch(0)[0])
        run.steps(model, optimizer)
        ends.append((seen, model.state_dict()))
    torch.testing.assert_close(*ends, rtol=0, atol=1e-12)


def test_a_sparse_gradient_costs_the_overlap_with_a_warning(run, rank):
    ends = []
    for options in {}, OPTIONS:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, FEATURES, sparse=True), network()).double()
        optimizer = run.wrap(
            model.to(run.device), sgd(model.parameters(), weight_decay=0), **options
        )
        with pytest.warns(RuntimeWarning) if options else torch.enable_grad():
            for index in range(3):
                optimizer.zero_grad()
                model(torch.tensor([rank, index], device=run.device)).square().sum().backward()
                optimizer.step()
        ends.append(model.state_dict())
    torch.testing.assert_close(*ends)


@pytest.mark.thorough
@pytest.mark.gpu(None)
def test_torch_compile(like_one_process):
    def train(run):
        model = network(24)
        optimizer = run.wrap(model, sgd(model.parameters()), **OPTIONS)
        run.steps(torch.compile(model, backend="aot_eager"), optimizer)
        return model

    like_one_process(train, shards=[False])


@pytest.mark.layouts("openmpi-2-shm")
@pytest.mark.parametrize("seed", range(20))
def test_pieces_cover_every_byte_once(seed):
    draw = random.Random(seed)
    sizes = [2 * draw.choice([0, 3, 64, draw.randrange(9000)]) for _ in range(draw.randint(1, 9))]
    pieces = chunks_of(sizes, most := draw.choice([1, 600, 5000]))
    ends = [0] * len(sizes)
    for index, start, length in (part for piece in pieces for part in piece):
        assert start == ends[index] and start % 256 == 0
        ends[index] += length
    assert ends == sizes and all(sum(p[2] for p in piece) <= 1.5 * most + 512 for piece in pieces)


def test_an_alltoall_overlaps_other_work_in_both_passes(rank, size, device):
    splits, order = [1 + (rank + peer) % 3 for peer in range(size)], []
    own = data.sample(rank, (sum(splits) + 1, 3), torch.float64).to(device).requires_grad_()
    other = torch.ones(3, dtype=torch.float64, device=device, requires_grad=True)
    expected, received = hvd.alltoall(own, splits)
    (gradient,) = torch.autograd.grad((expected * (rank + 2)).sin().sum(), own)

    pending = hvd.start_alltoall(sent := own * 1, splits)
    between = other * (rank + 2)
    rows = pending.wait()
    for name, tensor in ("sent", sent), ("between", between), ("rows", rows):
        tensor.register_hook(lambda _, name=name: order.append(name))
    (rows * between).sin().sum().backward()
    assert torch.equal(rows, expected) and pending.received_splits == received.tolist()
    torch.testing.assert_close(own.grad, gradient)
    assert order == ["rows", "between", "sent"]
    for mode in torch.no_grad, torch.inference_mode:
        pending = hvd.start_alltoall(own, splits)
        with mode():
            assert pending.received_splits == received.tolist()
        (found,) = torch.autograd.grad((pending.wait() * (rank + 2)).sin().sum(), own)
        torch.testing.assert_close(found, gradient)
    assert not hvd.start_alltoall(own.detach(), splits).wait().requires_grad
