"""The arguments and habits of Horovod's optimizer that Rondel's own has no need of."""

import contextlib
import warnings

import pytest
import torch
from harness import peers
from harness.layouts import LOOPS
from harness.training import network, sgd

import rondel.torch as hvd

pytestmark = [pytest.mark.layouts(*LOOPS), pytest.mark.several_ranks]


@pytest.mark.parametrize(("groups", "buckets"), [(2, 2), (100, 6), ("lists", 5)])
def test_groups_set_the_buckets(like_one_process, groups, buckets):
    def train(run):
        model = network()
        lists = [[model[0].weight, model[4].bias]]
        chosen = lists if groups == "lists" else groups
        optimizer = run.wrap(model, sgd(model.parameters()), groups=chosen, bucket_bytes=1)
        run.steps(model, optimizer)
        assert not run.distributed or f"in {buckets} buckets" in optimizer.describe()
        return model

    like_one_process(train)


def test_every_argument_may_be_passed_by_position():
    model = network()
    arguments = model.named_parameters(), hvd.Compression.fp16, 2, hvd.Average, 4.0, 3, None, True
    with pytest.warns(DeprecationWarning, match="num_groups"):
        optimizer = hvd.DistributedOptimizer(
            sgd(model.parameters()), *arguments, hvd.global_process_set
        )
    with contextlib.closing(optimizer):
        assert "in 3 buckets" in optimizer.describe()
        assert (optimizer.backward_passes_per_step, optimizer.sparse_as_dense) == (2, True)
        assert optimizer._parameter_names == {p: name for name, p in model.named_parameters()}


def test_bad_groups_are_refused():
    weight = (model := network())[0].weight
    for groups in (0, -1, 1.5, [weight], [["0.weight"]], [[weight], [weight]]):
        with pytest.raises(ValueError, match="groups"):
            hvd.DistributedOptimizer(sgd(model.parameters()), groups=groups)


def test_a_step_after_synchronize_warns_unless_it_skips_and_never_reduces_again(
    run, restart, counted
):
    restart(RONDEL_CONVENTIONS="horovod")
    torch.manual_seed(0)
    model = network()
    with contextlib.closing(hvd.DistributedOptimizer(sgd(model.parameters()))) as optimizer:
        run.steps(model, optimizer)
        for block, expected in ((contextlib.nullcontext, 1), (optimizer.skip_synchronize, 0)):
            optimizer.zero_grad()
            with warnings.catch_warnings(record=True) as caught, counted() as counts:
                warnings.simplefilter("always")
                run.loss(model, 0).backward()
                optimizer.synchronize()
                with block():
                    optimizer.step()
            assert counts["operations"] == 1 + 2  # Twice, the ranks agree that nothing has changed.
            assert [(w.filename, str(w.message)[:60]) for w in caught] == expected * [
                (__file__, "optimizer.step() called without optimizer.skip_synchronize()")
            ]


def test_gradients_may_be_combined_by_their_maximum(run):
    model = network()
    run.wrap(model, sgd(model.parameters()), op=hvd.Max)
    (own,) = torch.autograd.grad(run.loss(model, 0), model[0].weight)
    run.loss(model, 0).backward()
    assert torch.equal(model[0].weight.grad.cpu(), torch.stack(peers.gather(own.cpu())).amax(0))
    with pytest.raises(RuntimeError, match="again"):
        run.loss(model, 1).backward()


def test_the_fusion_threshold_is_the_size_of_a_bucket(run, restart):
    restart(HOROVOD_FUSION_THRESHOLD="0")
    model = network()
    assert "in 6 buckets" in run.wrap(model, sgd(model.parameters())).describe()


def test_ranks_may_list_the_same_named_parameters_in_different_orders(like_one_process, rank):
    def train(run):
        model = network()
        parameters = list(model.parameters())
        optimizer = sgd(parameters[::-1] if rank % 2 else parameters)
        if run.distributed:
            hvd.broadcast_parameters(model.state_dict(), 0)
            run.optimizers.append(hvd.DistributedOptimizer(optimizer, model.named_parameters()))
        run.steps(model, optimizer)
        return model

    like_one_process(train)


def test_a_rank_skips_backward_after_the_model_has_cleared_a_reduction(like_one_process):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()))
        run.loss(model, 0).backward()
        model.zero_grad()
        run.backward(run.losses(model, 1, absent=[0]))
        optimizer.step()
        return model

    like_one_process(train)


def test_horovods_broadcast_leaves_zeros_that_do_not_train(run, restart):
    restart(RONDEL_CONVENTIONS="horovod")
    model = network()
    optimizer = run.wrap(model, sgd(model.parameters()))
    assert all(not parameter.grad.any() for parameter in model.parameters())
    model[0](run.batch(0)[0]).sum().backward()
    optimizer.step()
    assert [p.grad is None for p in model.parameters()] == [False] * 2 + [True] * 4
