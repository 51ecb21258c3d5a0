"""Replicas that differ raise an error that names the first difference."""

import contextlib

import pytest
import torch
from harness import peers
from harness.layouts import LOOPS
from harness.training import FEATURES, network, sgd
from torch import nn

import rondel.torch as hvd
from rondel.torch._strategy import checksums

pytestmark = [pytest.mark.layouts(*LOOPS), pytest.mark.several_ranks]


@contextlib.contextmanager
def an_error(pattern, run, model, optimizer):
    """On a GPU it comes with a later step, once the checksums have arrived."""
    with pytest.raises(hvd.MismatchError, match=pattern):
        yield
        for _ in range(3):
            hvd.allreduce(torch.ones(1)).tolist()
            run.steps(model, optimizer, [0])


def test_a_forgotten_broadcast(run, rank):
    torch.manual_seed(0)
    model = network()
    model[2].bias.data += rank
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
    pattern = r"2\.bias differs between ranks, at step 1 .*broadcast_parameters"
    with contextlib.closing(optimizer), an_error(pattern, run, model, optimizer):
        run.steps(model, optimizer)


@pytest.mark.gpu(None)
def test_horovods_conventions_allow_a_late_broadcast_but_no_drift(run, restart, rank):
    restart(RONDEL_CONVENTIONS="horovod")
    torch.manual_seed(rank)
    model = network()
    run.optimizers.append(
        optimizer := hvd.DistributedOptimizer(sgd(model.parameters(), momentum=0))
    )
    with pytest.warns(RuntimeWarning, match="differs between ranks, at step 1 "):
        run.steps(model, optimizer, range(2))
    hvd.broadcast_parameters(model.state_dict(), 0)
    run.steps(model, optimizer, range(2))
    model[0].bias.data += rank
    with pytest.raises(hvd.MismatchError, match="differs between ranks, at step 8 "):
        run.steps(model, optimizer, range(4))


def test_one_bit_of_a_frozen_weight_that_changes_late(run, rank):
    model = network(dtype=torch.float32)
    model.double()[0].requires_grad_(False)
    optimizer = run.wrap(model, sgd(model[2:].parameters()))
    with an_error(r"0\.weight differs between ranks, at step 101 ", run, model, optimizer):
        run.steps(model, optimizer, range(70))
        model[0].weight.data.view(torch.int64)[3, 2] ^= rank == 1
        run.steps(model, optimizer, range(31))


def test_a_rate_that_follows_each_ranks_own_loss(run, rank):
    model = network()
    optimizer = run.wrap(model, sgd(model.parameters()))
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    with an_error(r"learning rate of group 0 .* at step 11 .*allreduce", run, model, optimizer):
        for step in range(11):
            run.steps(model, optimizer, [step])
            plateau.step(100 - step + 5 * ((step, rank) == (9, 1)))


def test_the_checksum_sees_a_change_of_every_sign_or_exponent():
    weights = torch.rand(512, 4)
    variants = weights, -weights, weights / 2, torch.ones(512), torch.zeros(512)
    assert len({int(checksums.of_tensors([tensor])) for tensor in variants}) == len(variants)


def test_another_option_that_differs(run, rank):
    model = network()
    optimizer = run.wrap(model, torch.optim.Adam(model.parameters()), shard=True)
    optimizer.param_groups[0]["betas"] = 0.9, 0.99 + rank / 1000
    with an_error(r"betas of group 0 .* at step 1 ", run, model, optimizer):
        run.steps(model, optimizer, [0])


@pytest.mark.parametrize("what", ["save_checkpoint", "commit"])
def test_nothing_is_stored_before_the_replicas_are_compared(run, tmp_path, rank, what):
    folder, model = hvd.broadcast_object(tmp_path), network()
    optimizer = run.wrap(model, sgd(model.parameters()))
    state = hvd.elastic.TorchState(model, optimizer)
    store = (
        state.commit if what == "commit" else lambda: hvd.save_checkpoint(folder, model, optimizer)
    )
    run.steps(model, optimizer, range(5))
    store()
    expected = model[2].bias.detach().clone()
    model[2].bias.data += rank == 1
    with pytest.raises(hvd.MismatchError, match=r"2\.bias .*between rank 0 and rank 1, so nothing"):
        store()
    state.restore() if what == "commit" else hvd.load_checkpoint(folder, model, optimizer)
    assert torch.equal(model[2].bias, expected)


def test_shutdown_compares_the_replicas(run, rank):
    model = network()
    optimizer = run.wrap(model, sgd(model.parameters()))
    run.steps(model, optimizer, range(5))
    model[0].bias.data += rank
    optimizer.close()
    with pytest.raises(hvd.MismatchError, match=r"0\.bias of optimizer .* at the end of the job"):
        hvd.shutdown()
    hvd.init()


def test_a_model_that_runs_again_after_its_step(run):
    generator, critic = (nn.Sequential(network(), nn.BatchNorm1d(FEATURES)).double() for _ in "gd")
    first, second = (run.wrap(model, sgd(model.parameters())) for model in (critic, generator))
    for step in range(3):
        run.steps(critic.requires_grad_(), first, [step])
        run.steps(nn.Sequential(generator, critic.requires_grad_(False)), second, [step])
        peers.assert_same_bits(*critic.state_dict().values(), *generator.state_dict().values())


def test_a_frozen_backbone_that_the_optimizer_lacks(run):
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(FEATURES).requires_grad_(False), network()).double()
    run.optimizers.append(optimizer := hvd.DistributedOptimizer(sgd(model[1].parameters())))
    run.steps(model, optimizer)
    peers.assert_same_bits(*model.state_dict().values())


@pytest.mark.parametrize("way", ["distribute", "horovod", "overlap_forward", "adasum", "script"])
def test_every_rank_evaluates_the_same_batch_norm(run, rank, size, way):
    norms = nn.BatchNorm1d(FEATURES, affine=False), nn.BatchNorm1d(FEATURES).eval()
    model = nn.Sequential(*norms, nn.Linear(FEATURES, FEATURES)).double()
    model[1].running_mean.fill_(0.75)
    if way == "horovod":
        hvd.broadcast_parameters(model.state_dict(), 0)
        optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
        run.optimizers.append(optimizer)
    else:
        model = torch.jit.script(model) if way == "script" else model
        options = {"overlap_forward": {way: True}, "adasum": {"op": hvd.Adasum}}.get(way, {})
        optimizer = run.wrap(model, sgd(model.parameters()), **options)
    run.steps(model, optimizer, range(3))
    state = model.state_dict()
    peers.assert_same_bits(*state.values())
    means = [run.batch(step, ranks=range(size))[0].mean(0) for step in range(3)]
    torch.testing.assert_close(
        state["0.running_mean"], 0.081 * means[0] + 0.09 * means[1] + 0.1 * means[2]
    )
    assert state["0.num_batches_tracked"] == 3 and state["1.running_mean"].tolist() == [0.75] * 6
