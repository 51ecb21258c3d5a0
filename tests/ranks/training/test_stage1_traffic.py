"""Between hosts, stage 1 gathers gradients only if they are read, and then on any rank."""

import functools
import gc
import os
import pickle
import time
import warnings

import pytest
import torch
from harness import peers
from harness.layouts import GPUS
from harness.training import STEPS, OneProcess, network, sgd
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import rondel.torch as hvd

pytestmark = [
    pytest.mark.layouts("mpich-h1h1h2-auto", "openmpi-5-mpi", "store-5-tcp", GPUS[1]),
    pytest.mark.several_ranks,
]
SLOW = pytest.mark.thorough


@pytest.fixture
def over_links(layout):
    """Shared memory carries whole gradients, and the counters do not see NCCL's bytes."""
    if layout.transport not in ("mpi", "tcp") and len(set(layout.hosts or ())) < 2:
        pytest.skip("no gradient crosses a link")


def set_to_none(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = None


CLEARS = {
    "optimizer": lambda model, optimizer: optimizer.zero_grad(),
    "model": lambda model, optimizer: model.zero_grad(),
    "zeros": lambda model, optimizer: model.zero_grad(set_to_none=False),
    "by_hand": set_to_none,
}


def gradients_of(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def twins(run, **options):
    """The same model in one process, and at stage 1."""
    alone = OneProcess(run.device)
    for each, own in ((alone, {}), (run, {"shard": 1, "bucket_bytes": 500} | options)):
        torch.manual_seed(0)
        model = network().to(run.device)
        yield each, model, each.wrap(model, sgd(model.parameters()), **own)


@pytest.mark.parametrize("clear", CLEARS.values(), ids=CLEARS)
@pytest.mark.parametrize("shard", [1, 2])
@pytest.mark.usefixtures("over_links")
def test_sharding_sends_no_more_than_plain_training(run, counted, clear, shard):
    sent = {}
    for stage in 0, shard:
        model = network(600).to(run.device)
        optimizer = run.wrap(model, sgd(model.parameters()), shard=stage)
        run.steps(model, optimizer, range(3))
        with counted() as counts:
            for step in range(3):
                clear(model, optimizer)
                with optimizer.no_sync():
                    run.loss(model, 10 + step).backward()
                run.loss(model, step).backward()
                clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
        sent[stage] = hvd.allreduce(torch.tensor(counts["sent"]), op=hvd.Sum)
        optimizer.close()
    assert 0 < sent[shard] <= 1.01 * sent[0]


@pytest.mark.usefixtures("over_links")
def test_models_that_train_in_turns_do_not_gather_each_others_gradients(run, counted):
    sent = {}
    for stage in 0, 1:
        models = [network(600).to(run.device) for _ in range(2)]
        pairs = [(model, run.wrap(model, sgd(model.parameters()), shard=stage)) for model in models]
        for _ in range(2):
            with counted() as counts:
                for model, optimizer in pairs * 3:
                    optimizer.zero_grad()
                    run.loss(model, 0).backward()
                    optimizer.step()
        sent[stage] = hvd.allreduce(torch.tensor(counts["sent"]), op=hvd.Sum)
        for _, optimizer in pairs:
            optimizer.close()
    assert 0 < sent[1] <= 1.01 * sent[0]


@pytest.mark.parametrize("way", ["checkpoint", "leaf"])
def test_a_pass_that_hides_its_parameters_adds_to_whole_gradients(like_one_process, way):
    def train(run):
        model = network().to(run.device)
        optimizer = run.wrap(model, sgd(model.parameters()))

        def hidden(inputs):
            return checkpoint(model, inputs.requires_grad_(), use_reentrant=True)

        for step in range(STEPS):
            optimizer.zero_grad()
            run.loss(model, step).backward()
            if way == "leaf":
                model[0].bias.backward(torch.ones_like(model[0].bias))
            else:
                run.loss(hidden, 10 + step).backward()
            optimizer.step()
        return model

    like_one_process(train, shards=[1])


@pytest.mark.parametrize("when", ["before_clipping", "after_clipping", "after_the_step"])
@pytest.mark.parametrize("clear", ["optimizer", "zeros"])
def test_one_rank_reads_while_the_others_go_on(run, rank, size, when, clear):
    seen = []
    for each, model, optimizer in twins(run):
        seen.append(own := [])
        for step in range(7):
            reads = step % 3 == 0 and rank == step % size
            each.loss(model, step).backward()
            for now, then in (
                ("before_clipping", lambda model=model: clip_grad_norm_(model.parameters(), 0.1)),
                ("after_clipping", optimizer.step),
                ("after_the_step", int),
            ):
                if reads and now == when:
                    time.sleep(0.05)  # The others get as far as they can.
                    own.append(gradients_of(model))
                then()
            CLEARS[clear](model, optimizer)
        own.append(model.state_dict())
    torch.testing.assert_close(seen[1], seen[0], rtol=0, atol=1e-11)
    peers.assert_same_bits(*seen[1][-1].values())


@pytest.mark.parametrize("others", ["wait", "close", "drop_it", "shut_down"])
def test_one_rank_reads_after_the_last_step(run, rank, restart, others):
    (alone, expected, plain), (_, model, optimizer) = twins(run)
    alone.steps(expected, plain)
    run.steps(model, optimizer)
    if rank == 0:
        time.sleep(0.2)
        torch.testing.assert_close(gradients_of(model), gradients_of(expected), rtol=0, atol=1e-11)
    model.zero_grad()
    if others == "close":
        optimizer.close()
    elif others == "drop_it":
        del optimizer, run.optimizers[:]
        gc.collect()
    restart() if others == "shut_down" else hvd.barrier()


def test_gradients_that_the_program_holds_are_whole(run):
    seen = []
    for each, model, optimizer in twins(run):
        each.steps(model, optimizer, [0])
        held = [parameter.grad for parameter in model.parameters()]
        for step in range(STEPS):
            optimizer.zero_grad(set_to_none=False)
            each.loss(model, step).backward()
            seen.append([gradient.clone() for gradient in held])
            optimizer.step()
    torch.testing.assert_close(seen[STEPS:], seen[:STEPS], rtol=0, atol=1e-11)


@pytest.mark.usefixtures("over_links")
def test_a_loop_that_always_reads_gets_allreduces_until_it_stops(run):
    _, (_, model, optimizer) = twins(run)
    for step in range(8):
        run.steps(model, optimizer, [step])
        if step < 4:
            assert gradients_of(model).any()
        assert ("only if read" in optimizer.describe()) == (step not in (2, 3, 4)), step


def test_an_optimizer_goes_on_after_a_shutdown(run, restart):
    (alone, expected, plain), (_, model, optimizer) = twins(run)
    for indices in range(2), range(2, 4):
        alone.steps(expected, plain, indices)
        run.steps(model, optimizer, indices)
        restart()
        torch.testing.assert_close(gradients_of(model), gradients_of(expected), rtol=0, atol=1e-11)


def in_a_fork(read):
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # The process has threads.
        child = os.fork()
    if not child:
        try:
            os.write(writing, pickle.dumps(read().tolist()))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        found = pipe.read()
    os.waitpid(child, 0)
    return torch.tensor(pickle.loads(found), dtype=torch.float64)


def in_inference_mode(parameter):
    with torch.inference_mode():
        return parameter.grad


READERS = {
    "alias": lambda p: p._grad,
    "inference_mode": in_inference_mode,
    "fork": lambda p: in_a_fork(lambda: p.grad),
    "compiled": pytest.param(
        lambda p: torch.compile(lambda p: p.grad * 1, backend="eager")(p), marks=SLOW
    ),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_other_ways_to_read_a_gradient(run, rank, read):
    seen = []
    for each, model, optimizer in twins(run):
        for step in range(3):
            each.steps(model, optimizer, [step])
            if rank == 1 and step != 1 and run.device.type == "cpu":
                seen.append(read(model[2].weight).clone())
    torch.testing.assert_close(seen[2:], seen[:2], rtol=0, atol=1e-11)


def test_clipping_in_a_hook_of_the_step(like_one_process):
    def train(run):
        model = network().to(run.device)
        optimizer = run.wrap(model, sgd(model.parameters()))

        def clip(*_):
            clip_grad_norm_(model.parameters(), 0.05)

        optimizer.register_step_pre_hook(clip)
        run.steps(model, optimizer)
        return model

    like_one_process(train, shards=[1, 2])


@SLOW
def test_clipping_by_the_optimizer_in_compiled_code(like_one_process):
    def train(run):
        torch.compiler.reset()
        model = network().to(run.device)
        optimizer = run.wrap(model, sgd(model.parameters()))
        clip = functools.partial(clip_grad_norm_, list(model.parameters()))
        if run.distributed:
            clip = torch.compile(optimizer.clip_grad_norm_, backend="eager")
        for step in range(STEPS):
            optimizer.zero_grad()
            run.loss(model, step).backward()
            clip(0.05)
            optimizer.step()
        return model

    like_one_process(train, shards=[1, 2])


def test_a_rank_that_has_read_clips_to_the_same_bits(run, rank):
    model = network(100, torch.float32).to(run.device)
    optimizer = run.wrap(model, sgd(model.parameters()), shard=1)
    for step in range(2):
        optimizer.zero_grad()
        run.loss(model, step, dtype=torch.float32).backward()
        if rank == 0:
            assert gradients_of(model).any()
        peers.assert_same_bits(clip_grad_norm_(model.parameters(), 0.01), gradients_of(model))
        assert gradients_of(model).norm().item() == pytest.approx(0.01, rel=1e-4)
        optimizer.step()


def test_ranks_read_the_gradients_of_different_optimizers_at_once(run, rank, size):
    both = zip(twins(run), twins(run), strict=True)
    seen = []
    for pairs in both:
        for step in range(6):
            for each, model, optimizer in pairs:
                each.steps(model, optimizer, [step])
            if step % 2:
                hvd.barrier()
                if rank in (0, size - 1):  # The summons start at opposite ends of the tree.
                    seen.append(gradients_of(pairs[rank > 0][1]))
                hvd.barrier()
    torch.testing.assert_close(seen[3:], seen[:3], rtol=0, atol=1e-11)
