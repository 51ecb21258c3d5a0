"""Each compressor against a plain reference of its mathematics, and error feedback in odd loops."""

import copy
import math
import pathlib
import random

import numpy as np
import pytest
import torch
from harness import data, layouts, peers
from torch import nn

import rondel.torch as hvd
from rondel.torch.compression._top_k import indices_of_largest

pytestmark = [pytest.mark.layouts(*layouts.LOOPS, "openmpi-5-shm"), pytest.mark.several_ranks]
C = hvd.Compression
SHAPES = (24, 20), (130,), (6, 4, 3, 3), (), (1, 70)
WITH_FEEDBACK = C.int8(), C.sign(), C.top_k(0.1), C.power_sgd(2), C.dgc(0.1)
WITH_FEEDBACK += (C.random_k(0.2, error_feedback=True),)
each = pytest.mark.parametrize("method", WITH_FEEDBACK, ids=repr)


class Probe(nn.Module):
    """The gradient of its loss is what it is told."""

    def __init__(self, device, shapes=SHAPES, dtype=torch.float64):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(s, dtype=dtype, device=device) for s in shapes)

    def gradients(self, rank, step):
        return [
            data.sample(rank, p.shape, torch.float64, 10 * step + i).to(p.detach())
            for i, p in enumerate(self.weights)
        ]

    def loss(self, step, without=()):
        pairs = enumerate(zip(self.weights, self.gradients(hvd.rank(), step), strict=True))
        return sum((p * g).sum() for index, (p, g) in pairs if index not in without)

    def everyones(self, step):
        """By parameter, then by rank."""
        by_rank = [self.gradients(rank, step) for rank in range(hvd.size())]
        return [np.array([g.cpu().numpy() for g in some]) for some in zip(*by_rank, strict=True)]


def make(run, method, sgd=None, **options):
    model = Probe(run.device, **{k: options.pop(k) for k in ("shapes", "dtype") if k in options})
    optimizer = torch.optim.SGD(model.parameters(), **{"lr": 1} | (sgd or {}))
    return model, run.wrap(model, optimizer, compression=method, **{"bucket_bytes": 2000} | options)


def step(model, optimizer, number):
    optimizer.zero_grad()
    model.loss(number).backward()
    optimizer.step()
    return [p.grad.cpu().numpy().copy() for p in model.weights]


def residuals(optimizer):
    own = optimizer.state_dict()["rondel"]["own"]
    return [own.get(f"weights.{i}", {}).get("residual") for i in range(len(SHAPES))]


def assert_conserved(model, optimizer, expected, tolerance=1e-9):
    """With SGD at a rate of 1, what has been sent and what is left add up to all gradients."""
    __tracebackhide__ = True
    peers.assert_same_bits(*model.weights)
    for weights, left, total in zip(model.weights, residuals(optimizer), expected, strict=True):
        found = hvd.allreduce(left) - weights.detach()
        np.testing.assert_allclose(found.cpu(), total, rtol=0, atol=tolerance)


def mean_of(model, steps):
    return [sum(g.mean(0) for g in some) for some in zip(*map(model.everyones, steps), strict=True)]


def bfloat16(value):
    return torch.tensor(value, device="cpu").bfloat16().item()


def by_block(length, rule):
    return lambda x: np.concatenate([rule(x[i : i + length]) for i in range(0, len(x), length)])


def to_int8(block):
    scale = bfloat16(abs(block).max() / 127 * (1 + 2**-7))
    return np.round(block / scale) * scale


def largest(x, ratio=0.1):
    kept = np.argsort(-abs(x))[: max(1, round(len(x) * ratio))]
    return np.where(np.isin(np.arange(len(x)), kept), x, 0)


class Halves(hvd.Codec):
    def encode(self, values):
        return values[::2], torch.ones(3, dtype=torch.uint8, device=values.device)

    def decode(self, parts, count):
        return parts[0].repeat_interleave(2)[:count]


@pytest.mark.parametrize(
    ("method", "rule"),
    [
        (C.int8(), by_block(256, to_int8)),
        (C.sign(), by_block(64, lambda x: np.sign(x) * bfloat16(abs(x).mean()))),
        (C.top_k(0.1), largest),
        (Halves(), lambda x: np.repeat(x[::2], 2)[: len(x)]),
    ],
    ids=["int8", "sign", "top_k", "a user's"],
)
def test_the_mean_of_each_ranks_compressed_gradient_and_error(run, method, rule):
    model, optimizer = make(run, method)
    errors = [0] * len(SHAPES)
    for number in range(4):
        found = step(model, optimizer, number)
        for index, gradients in enumerate(model.everyones(number)):
            values = gradients.reshape(hvd.size(), -1) + errors[index]
            sent = np.array([rule(own) for own in values])
            errors[index] = values - sent
            np.testing.assert_allclose(found[index].ravel(), sent.mean(0), rtol=0, atol=1e-12)
    peers.assert_same_bits(*model.weights)


def test_power_sgd(run):
    """The first factor is random, so the reference starts from the one that the first step left."""
    model, optimizer = make(run, C.power_sgd(2))
    first = step(model, optimizer, 0)
    assert np.linalg.matrix_rank(first[0]) == 2
    shared = optimizer.state_dict()["rondel"]["shared"]
    factors = {i: shared[f"weights.{i}"]["factor"].cpu().numpy().T for i in (0, 2)}
    errors = {i: model.everyones(0)[i].mean(0) - first[i] for i in factors}
    for number in range(1, 4):
        found, means = step(model, optimizer, number), mean_of(model, [number])
        for index, expected in enumerate(means):
            if index in factors:
                matrix = (expected + errors[index]).reshape(len(expected), -1)
                p = np.linalg.qr(matrix @ factors[index])[0]
                factors[index] = matrix.T @ p
                expected = (p @ factors[index].T).reshape(expected.shape)
                errors[index] = matrix.reshape(expected.shape) - expected
            np.testing.assert_allclose(found[index], expected, rtol=0, atol=1e-10)
    peers.assert_same_bits(*model.weights)


def test_power_sgd_recovers_from_gradients_of_zero(run):
    model, optimizer = make(run, C.power_sgd(1), shapes=[(9, 9)])
    wanted = torch.zeros(9, 9, dtype=torch.float64, device=run.device)
    for value in 0, 0, 1:
        wanted[5:, 5:] = value
        optimizer.zero_grad()
        (model.weights[0] * wanted).sum().backward()
        optimizer.step()
    torch.testing.assert_close(model.weights[0].grad, wanted)


@pytest.mark.parametrize("feedback", [False, True])
def test_random_k(run, feedback):
    model, optimizer = make(run, C.random_k(0.2, feedback), shapes=[(10, 5)])
    state, errors, counts = torch.get_rng_state(), 0, 0
    for number in range(60):
        (found,), (mean,) = step(model, optimizer, number), mean_of(model, [number])
        chosen = found != 0
        assert chosen.sum() == 10
        np.testing.assert_allclose(
            found, chosen * (mean + errors if feedback else 5 * mean), atol=1e-12
        )
        errors, counts = np.where(chosen, 0, mean + errors), counts + chosen
    assert (counts == 12).all() and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("takes_over", [True, False])
def test_dgc(run, takes_over):
    method = C.dgc(0.1, None if takes_over else 0.9, warmup_steps=4)
    model, optimizer = make(run, method, {"momentum": 0.9 * takes_over}, shapes=[(20, 20)])
    u = v = weights = 0
    for number, ratio in enumerate([0.25 * 0.4 ** (min(stage, 4) / 4) for stage in range(7)]):
        step(model, optimizer, number)
        u = 0.9 * u + model.everyones(number)[0].reshape(hvd.size(), -1)
        v = v + u
        sent = np.array([largest(own, ratio) for own in v])
        u, v, weights = np.where(sent, 0, u), v - sent, weights - sent.mean(0)
    np.testing.assert_allclose(model.weights[0].detach().cpu().ravel(), weights, atol=1e-11)


@pytest.mark.parametrize("method", [C.qsgd(), C.qsgd(1, 16), C.qsgd(100), C.terngrad()], ids=repr)
def test_random_rounding_gives_a_neighbouring_level_and_has_no_bias(run, method, rank, size):
    model, optimizer = make(run, method, shapes=[(300,)], op=hvd.Sum)
    own = model.gradients(0, 0)[0] ** 3 * (rank == 0)
    exact = model.everyones(0)[0][0] ** 3
    if isinstance(method, C.terngrad):
        span = 2.5 * math.sqrt((exact**2).mean())
        exact, level = exact.clip(-span, span), np.full(300, span)
    else:
        norms = by_block(method.block, lambda x: np.full(len(x), np.linalg.norm(x)))
        level = norms(exact) / method.levels
    draws = []
    for _ in range(100):
        optimizer.zero_grad()
        (model.weights[0] * own).sum().backward()
        optimizer.step()
        draws.append(model.weights[0].grad.cpu().numpy().copy())
    assert (abs(np.array(draws) - exact) <= 1.02 * level).all()
    assert all(len(np.unique(some.round(20))) <= 2 for some in np.transpose(draws))
    errors = (np.mean(draws, 0) - exact) / level
    assert abs(errors).max() < 0.25 and abs(errors.mean()) < 0.015
    peers.assert_same_bits(*model.weights)


@pytest.mark.layouts("openmpi-2-shm")
@pytest.mark.parametrize("seed", range(12))
def test_the_search_for_the_largest_is_exact(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    sizes = torch.rand(draw.randint(4000, 90_000))
    sizes[draw.randrange(len(sizes)) :][:500] += draw.choice([0, 1])
    found = indices_of_largest(sizes, wanted := draw.choice([1, 7, 60, 400, 2000]))
    assert len(found.unique()) == wanted
    assert torch.equal(sizes[found].sort().values, sizes.sort().values[-wanted:])


def test_bf16(run, counted):
    def train(method):
        model, optimizer = make(
            run, method, shapes=[(50_000,)], dtype=torch.float32, algorithm="ring"
        )
        step(model, optimizer, 0)
        with counted() as counts:
            return step(model, optimizer, 1)[0], counts

    (exact, plain), (found, halved) = train(C.none), train(C.bf16)
    np.testing.assert_allclose(found, exact, atol=0.03)
    assert (found != exact).any() and halved["sent"] < 0.55 * plain["sent"]
    big = torch.full((3,), 2.0**100, device=run.device)
    assert torch.equal(hvd.allreduce(big, compression=C.bf16), big)


@each
@pytest.mark.parametrize("wait", ["backward", "step"])
def test_nothing_is_lost_in_a_random_loop(run, restart, method, wait, rank, size):
    """Accumulation, unused parameters, steps that are thrown away, and new bucket layouts."""
    restart(RONDEL_WAIT=wait)
    draw, (model, optimizer) = random.Random(repr(method)), make(run, method)
    step(model, optimizer, 99)
    expected = mean_of(model, [99])
    for number in range(0, 36, 3):
        (optimizer if draw.random() < 0.5 else model).zero_grad()
        totals, passes = [0] * len(SHAPES), draw.randint(1, 3)
        for later in range(passes):
            unused = [draw.sample(range(len(SHAPES)), 2) for _ in range(size)]
            loss = model.loss(number + later, unused[rank])
            if later < passes - 1 and (not method.is_repeatable or draw.random() < 0.5):
                with optimizer.no_sync():
                    loss.backward()
            else:
                loss.backward()
            for index, gradients in enumerate(model.everyones(number + later)):
                users = [index not in its for its in unused]
                totals[index] += gradients[users].sum(0) / size
        if draw.random() < 0.75:
            optimizer.step()
            expected = list(map(np.add, expected, totals))
        else:
            optimizer.synchronize()
        if draw.random() < 0.3:
            size_of_buckets = draw.choice([1, 1500, 10**6])
            run.wrap(model, optimizer, compression=method, bucket_bytes=size_of_buckets)
    assert_conserved(model, optimizer, expected)


@pytest.mark.parametrize("method", [*WITH_FEEDBACK, C.dgc(0.1, 0.5), C.terngrad()], ids=repr)
@pytest.mark.parametrize("fused", [False, True])
def test_a_changing_scale_and_an_overflow_leave_no_trace(run, method, fused, rank):
    options = {"dtype": torch.float32, "sgd": {"fused": fused}}
    plain, scaled = make(run, method, **options), make(run, method, **options)
    scaler = torch.amp.GradScaler(run.device.type, 2.0**10, growth_interval=2)
    scales, saved = [], ()
    for number in range(8):
        model, optimizer = scaled
        if number == 5:  # a new process knows no scaler until its first step
            scaled = model, optimizer = make(run, method, **options)
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        model.zero_grad(set_to_none=False)
        spoils = model.weights[1][77] * math.inf if (number, rank) == (3, 1) else 0
        scaler.scale(model.loss(number) + spoils).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
        saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        if number != 3:
            step(*plain, number)
    assert scales[3] < scales[2] and len(set(scales)) > 2
    torch.testing.assert_close(list(scaled[0].weights), list(plain[0].weights))
    peers.assert_same_bits(*scaled[0].weights)


@pytest.mark.parametrize("method", [*WITH_FEEDBACK, C.qsgd(), C.random_k(0.2)], ids=repr)
def test_gradients_that_the_model_zeroes_in_place_leave_no_trace(run, method, rank):
    plain, (model, optimizer) = make(run, method), make(run, method)
    for number in range(3):
        if number:
            (model.loss(9) * (math.nan if (number, rank) == (2, 1) else 100)).backward()
        model.zero_grad(set_to_none=False)
        model.loss(number).backward()
        optimizer.step()
        optimizer.zero_grad()
        step(*plain, number)
    torch.testing.assert_close(list(model.weights), list(plain[0].weights), rtol=0, atol=1e-12)


@each
def test_sharding_and_checkpoints_change_nothing(run, method, tmp_path):
    folder, ends = hvd.broadcast_object(tmp_path), []
    for shard in False, True:
        model, optimizer = make(run, method, {"weight_decay": 0.1}, shard=shard)
        for number in range(4):
            step(model, optimizer, number)
            if shard and number == 1:
                hvd.save_checkpoint(folder, model, optimizer)
                model, optimizer = make(run, method, {"weight_decay": 0.1}, shard=True)
                hvd.load_checkpoint(folder, model, optimizer)
                hvd.broadcast_optimizer_state(optimizer, 0)
        ends.append(list(model.weights))
    torch.testing.assert_close(*ends, rtol=0, atol=1e-12)


@pytest.mark.layouts("mpich-h1h1h2-auto")
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_residuals_move_to_another_number_of_ranks(run, added, tmp_path, rank, op):
    folder, pair = hvd.broadcast_object(tmp_path), added([0, 2])

    def left(optimizer):
        return hvd.allreduce(residuals(optimizer)[0], op=op, process_set=optimizer.process_set)

    step(*(everyone := make(run, C.top_k(0.1), op=op)), 0)
    expected = left(everyone[1])
    hvd.save_checkpoint(folder, *everyone)
    two = make(run, C.top_k(0.1), op=op, process_set=pair)
    if rank != 1:
        hvd.load_checkpoint(folder, *two)
        torch.testing.assert_close(left(two[1]), expected)
        hvd.save_checkpoint(folder, *two)
        step(*two, 1)
    hvd.barrier()
    hvd.load_checkpoint(folder, *everyone)
    torch.testing.assert_close(left(everyone[1]), expected)


@each
def test_a_rank_may_join(run, restart, method, rank):
    restart(RONDEL_CONVENTIONS="horovod")  # Each rank keeps its weight, so that sums are conserved.
    model, optimizer = make(run, method)
    for number in range(2 + rank):
        step(model, optimizer, number)
    hvd.join()
    step(model, optimizer, 9)
    expected = mean_of(model, [9])
    for number in range(1 + hvd.size()):
        for index, gradients in enumerate(model.everyones(number)):
            expected[index] += gradients[max(number - 1, 0) :].sum(0) / hvd.size()
    assert_conserved(model, optimizer, expected)


def test_weighted_loss_weighs_the_error_too(run, rank, size):
    model, optimizer = make(run, C.top_k(0.1))
    step(model, optimizer, 0)
    optimizer.zero_grad()
    for number in 1, 2:
        hvd.weighted_loss(model.loss(number), number).backward()
    optimizer.step()
    sums = zip(mean_of(model, [0]), mean_of(model, [1, 2]), strict=True)
    assert_conserved(model, optimizer, [first + rest / 3 for first, rest in sums])


@pytest.mark.parametrize("method", [C.sign, C.power_sgd(1), C.qsgd(), C.top_k(0.5)], ids=repr)
@pytest.mark.gpu(None, "cuda")
def test_gradients_of_every_form(run, method, rank):
    torch.manual_seed(rank)
    parts = {
        "images": nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last),
        "halves": nn.Linear(9, 9).bfloat16(),
        "complex": nn.Linear(9, 9, dtype=torch.cfloat),
        "empty": nn.ParameterList([torch.zeros(0, 3)]),
    }
    model = nn.ModuleDict(parts | {"table": nn.Embedding(9, 3, sparse=True)}).to(run.device)
    optimizer = run.wrap(model, torch.optim.SGD(model.parameters(), lr=0.05), compression=method)
    dense = [p for name in parts for p in model[name].parameters()]
    losses = []
    for _ in range(25):
        optimizer.zero_grad()
        with torch.autocast(run.device.type):
            losses.append(sum((p - 1).abs().float().square().sum() for p in dense))
            (losses[-1] + model["table"](torch.tensor([rank], device=run.device)).sum()).backward()
        optimizer.step()
    assert losses[-1] < 0.1 * losses[0] and model["table"].weight.grad.is_sparse
    assert dense[0].grad.is_contiguous(memory_format=torch.channels_last)
    peers.assert_same_bits(*model.parameters())


def test_ranks_that_compress_differently_are_told(run, rank):
    model, _ = make(run, C.top_k(0.1 + 0.1 * bool(rank)), bucket_bytes=10**6)
    with pytest.raises(hvd.MismatchError, match="TopK of"):
        model.loss(0).backward()


def codec(encode, decode=lambda parts: parts[0]):
    methods = {"encode": lambda _, x: encode(x), "decode": lambda _, parts, count: decode(parts)}
    return type("Mine", (hvd.Codec,), methods)()


def test_decode_may_work_in_place(run):
    model, optimizer = make(run, codec(lambda x: [x / 4], lambda parts: parts[0].mul_(4)))
    np.testing.assert_allclose(step(model, optimizer, 0)[0], mean_of(model, [0])[0])


@pytest.mark.parametrize(
    ("encode", "kind", "words"),
    [
        (lambda x: None, TypeError, "must return a tuple of tensors"),
        (lambda x: x, TypeError, "must return a tuple of tensors"),
        (lambda x: iter([x]), TypeError, "must return a tuple of tensors"),
        (lambda x: [x.sign_()], ValueError, "changed its values in place"),
        (
            lambda x: [x, *x[:3].split([1, 2] if hvd.rank() else [2, 1])],
            hvd.MismatchError,
            "shapes",
        ),
    ],
    ids=["nothing", "a tensor", "an iterator", "in place", "shapes that differ"],
)
def test_a_faulty_codec_is_told_so(run, encode, kind, words):
    model, _ = make(run, codec(encode), shapes=[(9,)])
    with pytest.raises(kind, match=words):
        model.loss(0).backward()


def test_an_instance_of_bf16_is_as_good_as_the_class(run):
    found = [step(*make(run, c, monitor=hvd.GradientMonitor(1)), 0)[0] for c in (C.bf16, C.bf16())]
    np.testing.assert_array_equal(*found)


def test_what_cannot_work_is_refused_and_changes_nothing(run):
    model, optimizer = make(run, C.none, {"momentum": 0.9})
    local = hvd.Averaging.local_sgd(2)
    for options, reason in [
        ({"compression": C.sign(), "op": hvd.Adasum}, "op=Adasum.*no gradients are reduced"),
        ({"compression": C.dgc(), "shard": True}, r"dgc\(momentum=0.9\)"),
        (
            {"compression": C.sign(), "monitor": hvd.GradientMonitor(1)},
            "monitor=.*compressed values travel",
        ),
        (
            {"compression": C.sign(), "overlap_forward": True},
            "overlap_forward=True.*compressed values travel",
        ),
        ({"compression": C.bf16, "averaging": local}, "only diloco"),
        ({"averaging": local, "shard": True}, "shard=True.*each rank to take a whole step"),
        ({"overlap_forward": True, "master_weights": True}, "all gradients at once"),
    ]:
        with pytest.raises(ValueError, match=reason):
            hvd.distribute(model, optimizer, **options)
    with pytest.raises(ValueError, match="compresses an optimizer's gradients"):
        hvd.allreduce(torch.ones(3), compression=C.sign())
    for bad in (lambda: C.top_k(5), lambda: C.power_sgd(0), lambda: C.qsgd(200)):
        with pytest.raises(ValueError, match="but is"):
            bad()
    np.testing.assert_allclose(step(model, optimizer, 0)[0], mean_of(model, [0])[0])


def test_format_1_opens(run):
    """Rank 0 of two stored it, after one step."""
    state = torch.load(pathlib.Path(__file__).parents[2] / "fixtures/compression_1.pt")
    model, optimizer = make(run, C.power_sgd(2))
    optimizer.load_state_dict(state)
    for part in "own", "shared":
        found = optimizer.state_dict()["rondel"][part]
        torch.testing.assert_close(found, state["rondel"][part], check_device=False)
    assert state["rondel"]["own"]["weights.0"]["residual"].any()
    step(model, optimizer, 1)
    torch.optim.SGD(model.parameters()).load_state_dict(state)
    with pytest.raises(ValueError, match="version 2"):
        optimizer.load_state_dict(state | {"rondel": state["rondel"] | {"version": 2}})
