"""Ways of averaging weights, and the monitor, against all ranks' replicas kept in one process."""

import copy
import pathlib
import warnings

import numpy as np
import pytest
import torch
from harness import layouts, peers, training
from harness.training import network, sgd
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import rondel.torch as hvd
from rondel._collectives import handles
from rondel.torch.averaging._pairs import peer_of

pytestmark = pytest.mark.layouts("alone", "openmpi-5-shm", *layouts.LOOPS)
A = hvd.Averaging
WAYS = {"local": A.local_sgd(3), "diloco": A.diloco(3), "sma": A.sma(0.2), "pairs": A.pairs()}
each = pytest.mark.parametrize("way", WAYS)
FIXTURE = pathlib.Path(__file__).parents[2] / "fixtures/averaging_1.pt"


def fresh(device):
    torch.manual_seed(0)
    model = network(4).to(device)
    return model, sgd(model.parameters())


def flat(model):
    return parameters_to_vector(model.parameters()).detach()


def reference(way, steps, device, ranks=None):
    """Each rank's weights."""
    ranks, side = ranks or range(hvd.size()), training.OneProcess(device)
    replicas = [fresh(device) for _ in ranks]
    anchor, velocity = flat(replicas[0][0]), 0

    def put(rows):
        for (model, _), row in zip(replicas, rows, strict=True):
            vector_to_parameters(row.clone(), model.parameters())

    def take():
        return torch.stack([flat(model) for model, _ in replicas])

    for step in range(steps):
        for rank, (model, optimizer) in zip(ranks, replicas, strict=True):
            optimizer.zero_grad()
            side.loss(model, step, ranks=[rank]).backward()
        if way == "sma":
            put(0.8 * take() + 0.2 * take().mean(0))
        elif way == "pairs":
            others = [peer_of(place, len(ranks), step) for place in range(len(ranks))]
            put((take() + take()[[i if o is None else o for i, o in enumerate(others)]]) / 2)
        for _, optimizer in replicas:
            optimizer.step()
        if way == "local" and step % 3 == 2:
            put([take().mean(0)] * len(ranks))
        elif way == "diloco" and step % 3 == 2:
            change = anchor - take().mean(0)
            velocity = 0.9 * velocity + change
            put([anchor := anchor - 0.7 * (change + 0.9 * velocity)] * len(ranks))
    return take()


@each
def test_the_mathematics_and_bringing_replicas_together(run, way, rank):
    model, optimizer = fresh(run.device)
    model.register_buffer("statistic", torch.zeros(1, device=run.device))
    run.wrap(model, optimizer, averaging=WAYS[way])
    model.statistic += rank
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run.steps(model, optimizer, range(8))
        expected = reference(way, 8, run.device)
        torch.testing.assert_close(flat(model), expected[rank], rtol=0, atol=1e-12)
        optimizer.average_weights()
        torch.testing.assert_close(flat(model), expected.mean(0), rtol=0, atol=1e-12)
        peers.assert_same_bits(*model.state_dict().values())
        assert model.statistic.item() == (hvd.size() - 1) / 2
        run.steps(model, optimizer, range(3))


@each
def test_each_rank_may_resume_from_its_own_state_in_mid_period(run, way, rank):
    model, optimizer = fresh(run.device)
    run.steps(model, run.wrap(model, optimizer, averaging=WAYS[way]), range(4))
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    optimizer.close()
    model, optimizer = fresh(run.device)
    run.wrap(model, optimizer, averaging=WAYS[way]).load_state_dict(saved[1])
    model.load_state_dict(saved[0])
    run.steps(model, optimizer, range(4, 7))
    torch.testing.assert_close(flat(model), reference(way, 7, run.device)[rank], rtol=0, atol=1e-12)


@each
@pytest.mark.parametrize("loads", ["every rank", "rank 0"])
def test_a_rollback_leaves_nothing_of_the_steps_since(run, way, loads, rank):
    model, optimizer = fresh(run.device)
    run.steps(model, run.wrap(model, optimizer, averaging=WAYS[way]), range(4))
    optimizer.average_weights()
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    run.steps(model, optimizer, range(4, 7))
    expected = flat(model)
    model[0].bias.data.fill_(np.nan)
    run.steps(model, optimizer, [7])
    if loads == "every rank" or rank == 0:
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
    if loads == "rank 0":
        hvd.broadcast_parameters(model.state_dict(), 0)
        hvd.broadcast_optimizer_state(optimizer, 0)
    run.steps(model, optimizer, range(4, 7))
    assert flat(model).isfinite().all()
    if loads == "every rank":
        torch.testing.assert_close(flat(model), expected, rtol=0, atol=1e-12)


def test_the_outer_optimizers_options_are_saved(run, tmp_path):
    folder, ends = hvd.broadcast_object(tmp_path), []
    for resumes in False, True:
        model, optimizer = fresh(run.device)
        run.wrap(model, optimizer, averaging=WAYS["diloco"])
        if resumes:
            hvd.load_checkpoint(folder, model, optimizer)
        else:
            optimizer.outer_optimizer.param_groups[0]["lr"] = 0.2
            hvd.save_checkpoint(folder, model, optimizer)
        run.steps(model, optimizer, range(3))
        ends.append(flat(model))
    torch.testing.assert_close(*ends, rtol=0, atol=1e-12)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_wrapping_again_takes_the_new_outer_optimizer(run, kind):
    model, optimizer = fresh(run.device)
    run.steps(model, run.wrap(model, optimizer, averaging=WAYS["diloco"]), range(3))
    run.wrap(model, optimizer, averaging=A.diloco(3, lambda weights: kind(weights, lr=0.01)))
    run.steps(model, optimizer, range(3))
    assert optimizer.outer_optimizer.param_groups[0]["lr"] == 0.01
    peers.assert_same_bits(*model.parameters())


def test_an_outer_optimizer_of_other_tensors_is_refused(run):
    model, optimizer = fresh(run.device)
    for outer in lambda _: sgd(model.parameters()), lambda weights: sgd(weights[:2]):
        with pytest.raises(ValueError, match="all of the tensors that it is given"):
            run.wrap(model, optimizer, averaging=A.diloco(2, outer))


@pytest.mark.parametrize("covers_the_model", [False, True])
def test_beside_an_optimizer_that_reduces(run, covers_the_model):
    (model, _), (twin, _) = fresh(run.device), fresh(run.device)
    first = run.wrap(model, sgd(model[0].parameters()), averaging=WAYS["local"])
    second = sgd(model[1:].parameters())
    run.wrap(model, second) if covers_the_model else hvd.DistributedOptimizer(second)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for index in range(5):
            twin.load_state_dict(model.state_dict())
            for one in model, twin:
                one.zero_grad()
                run.loss(one, index).backward()
            own = twin[0].weight.grad
            expected = hvd.allreduce(own) if covers_the_model else own
            torch.testing.assert_close(model[0].weight.grad, expected)
            torch.testing.assert_close(model[2].weight.grad, hvd.allreduce(twin[2].weight.grad))
            first.step()
            second.step()


@pytest.mark.layouts("alone")
@pytest.mark.parametrize("samples", [0, -8, None, np.inf, np.nan])
def test_a_monitor_refuses_a_bad_batch_size(samples):
    monitor = hvd.GradientMonitor(4)
    with pytest.raises(ValueError, match="batch_size must be a number above 0"):
        monitor.batch_size = samples
    assert monitor.batch_size == 4


@each
@pytest.mark.layouts("mpich-h1h1h2-auto")
def test_in_a_process_set(run, way, added, rank):
    model, optimizer = fresh(run.device)
    run.wrap(model, optimizer, averaging=WAYS[way], process_set=added([0, 2]))
    run.steps(model, optimizer, range(4))
    optimizer.average_weights()
    if rank != 1:
        torch.testing.assert_close(flat(model), reference(way, 4, run.device, [0, 2]).mean(0))
        with pytest.raises(ValueError, match="cannot be elastic state"):
            hvd.elastic.TorchState(model, optimizer)


@each
@pytest.mark.layouts("openmpi-2-shm")
@pytest.mark.parametrize(
    ("options", "buckets"), [({}, 1), ({"groups": 3}, 3), ({"bucket_bytes": 1}, 6)], ids=str
)
def test_weights_travel_in_the_buckets_asked_for(run, way, options, buckets):
    model, optimizer = fresh(run.device)
    run.wrap(model, optimizer, averaging=WAYS[way], **options)
    run.steps(model, optimizer, range(2))
    with pytest.MonkeyPatch.context() as patch:
        started, register = [], handles.register
        patch.setattr(handles, "register", lambda *call: started.append(1) or register(*call))
        run.steps(model, optimizer, [2])
    assert len(started) == buckets
    optimizer.average_weights()
    torch.testing.assert_close(flat(model), reference(way, 3, run.device).mean(0))


@pytest.mark.layouts("openmpi-2-shm")
@pytest.mark.parametrize("way", ["local", "diloco", "sma"])
def test_the_algorithm_reaches_the_allreduce(run, way, rank):
    model, optimizer = fresh(run.device)
    run.wrap(model, optimizer, averaging=WAYS[way], algorithm=["ring", "tree"][rank])
    with pytest.raises(hvd.MismatchError, match=r"(?s)weights of optimizer.*ring.*tree"):
        run.steps(model, optimizer, range(3))


@pytest.mark.layouts("openmpi-2-shm")
def test_predividing_keeps_large_changes_within_float16(run, rank):
    model = torch.nn.Linear(1, 1, bias=False, device=run.device)
    torch.nn.init.zeros_(model.weight)
    way = A.diloco(1, lambda weights: torch.optim.SGD(weights, lr=1))
    options = {"compression": hvd.Compression.fp16, "gradient_predivide_factor": 16}
    optimizer = run.wrap(model, torch.optim.SGD(model.parameters(), lr=1), averaging=way, **options)
    (model.weight.sum() * 2**17 * (rank + 1)).backward()
    optimizer.step()
    assert model.weight.item() == -1.5 * 2**17


@pytest.mark.several_ranks
@pytest.mark.gpu(None)
def test_the_drift_check_looks_when_replicas_should_be_equal(run, rank):
    model, optimizer = fresh(run.device)
    run.steps(model, run.wrap(model, optimizer, averaging=A.local_sgd(2)), range(2))
    model[0].bias.data += rank
    with pytest.raises(hvd.MismatchError, match=r"0\.bias differs between ranks, at step 3"):
        run.steps(model, optimizer, [2])
    with pytest.raises(hvd.RondelError, match="since the last average would be lost"):
        hvd.join()


@pytest.mark.several_ranks
def test_an_overflow_on_one_rank_skips_the_step_on_all(run, rank):
    model, optimizer = fresh(run.device)
    run.wrap(model, optimizer, averaging=WAYS["diloco"], compression=hvd.Compression.bf16)
    scaler = torch.amp.GradScaler(run.device.type)
    for index in 0, None, 1, 2:
        optimizer.zero_grad()
        loss = run.loss(model, index or 0) * (np.inf if index is None and rank else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    peers.assert_same_bits(*model.parameters())
    expected = reference("diloco", 3, run.device)[0]
    torch.testing.assert_close(flat(model), expected, rtol=0, atol=3e-3)


def test_an_outer_optimizer_of_ones_own_and_a_parameter_that_thaws(run):
    ends = []
    for way in A.local_sgd(2), A.diloco(2, lambda weights: torch.optim.SGD(weights, lr=1)):
        model, optimizer = fresh(run.device)
        model[0].requires_grad_(False)
        run.steps(model, run.wrap(model, optimizer, averaging=way), range(3))
        model[0].requires_grad_(True)
        model[2].requires_grad_(False)
        run.steps(model, optimizer, range(3))
        peers.assert_same_bits(*model.parameters())
        ends.append(flat(model))
    torch.testing.assert_close(*ends, rtol=0, atol=1e-12)
    assert optimizer.outer_optimizer.param_groups[0]["lr"] == 1


@pytest.mark.layouts("alone")
def test_format_1_opens():
    """One process stored it, after four steps."""
    saved, run = torch.load(FIXTURE), training.OneRank(torch.device("cpu"))
    model, optimizer = fresh(run.device)
    run.wrap(model, optimizer, averaging=WAYS["diloco"]).load_state_dict(saved["optimizer"])
    model.load_state_dict(saved["model"])
    run.steps(model, optimizer, range(4, 7))
    torch.testing.assert_close(flat(model), saved["after_seven_steps"])
    (monitor := hvd.GradientMonitor(4)).load_state_dict(saved["monitor"])
    assert (monitor.variance, monitor.noise_scale) == (0.5, 4)


@pytest.mark.layouts("alone")
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_every_pair_meets(ranks):
    met = set()
    for step in range(80):
        others = [peer_of(place, ranks, step) for place in range(ranks)]
        assert others.count(None) == ranks % 2
        assert all(o is None or (others[o] == i != o) for i, o in enumerate(others))
        met |= {(i, o) for i, o in enumerate(others) if o is not None}
    assert len(met) == ranks * (ranks - 1)


@pytest.mark.parametrize("options", [{}, {"shard": True}, {"backward_passes_per_step": 2}], ids=str)
def test_the_monitor(run, size, options):
    """McCandlish et al.'s estimates, from the gradients of a small batch and a large one."""
    model, optimizer = fresh(run.device)
    twin, side = copy.deepcopy(model), training.OneProcess(run.device)
    run.wrap(model, optimizer, monitor=(monitor := hvd.GradientMonitor(4, 0.5, 2)), **options)
    scaler, sums = torch.amp.GradScaler(run.device.type, growth_interval=1), np.zeros(4)
    assert monitor.variance is None and monitor.noise_scale is None
    for step in range(5):
        twin.load_state_dict(model.state_dict())
        losses = (side.loss(twin, step, ranks=[rank]) for rank in range(size))
        own = [parameters_to_vector(torch.autograd.grad(x, twin.parameters())) for x in losses]
        own, monitor.batch_size = torch.stack(own).cpu().numpy(), 4 + step
        optimizer.zero_grad()
        scaler.scale(run.loss(model, step)).backward()
        scaler.step(optimizer)
        scaler.update()
        if step % 2 == 0 and size > 1:
            b, big = 4 + step, (4 + step) * size
            small_norm, big_norm = (own**2).sum(1).mean(), (own.mean(0) ** 2).sum()
            signal = (big * big_norm - b * small_norm) / (big - b)
            noise = (small_norm - big_norm) / (1 / b - 1 / big)
            sums = 0.5 * sums + [own.var(0).sum(), noise, signal, 1]
    if size == 1:
        assert monitor.noise_scale is None
        return
    assert monitor.variance == pytest.approx(sums[0] / sums[3])
    assert monitor.noise_scale == pytest.approx(sums[1] / sums[2] if sums[2] > 0 else np.inf)
    peers.assert_same_bits(torch.tensor(monitor.state_dict()["sums"]))
