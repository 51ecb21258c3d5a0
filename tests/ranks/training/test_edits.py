"""Loops that write into gradients themselves: by hand, by clipping, or in hooks."""

import contextlib
import copy
import pickle

import pytest
import torch
from harness import peers
from harness.layouts import LOOPS
from harness.training import STEPS, WHOLE, network, sgd
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import rondel.torch as hvd

pytestmark = [pytest.mark.layouts(*LOOPS), pytest.mark.several_ranks]


def assign(parameter, term):
    parameter.grad = parameter.grad + term


def assign_data(parameter, term):
    parameter.grad.data = parameter.grad.data + term


def add_by_rows(parameter, term):
    parameter.grad.view(-1).data[:] = (parameter.grad + term).flatten()


WRITES = {
    "add_": lambda parameter, term: parameter.grad.add_(term),
    "foreach": lambda parameter, term: torch._foreach_add_([parameter.grad], [term]),
    "assign": assign,
    "data": lambda parameter, term: parameter.grad.data.add_(term),
    "data_of_data": lambda parameter, term: parameter.grad.data.data.add_(term),
    "assign_data": assign_data,
    "data_of_a_view": add_by_rows,
}
TIMINGS = ["after_the_reduction", "after_a_local_pass", "waiting_in_the_step"]


@pytest.fixture(params=TIMINGS)
def passes(request):
    """The `backward_passes_per_step` with which a single pass has this timing."""
    if request.param == "waiting_in_the_step":
        request.getfixturevalue("restart")(RONDEL_WAIT="step")
    return 3 if request.param == "after_a_local_pass" else 1


def own_terms(run, model, step, absent=()):
    """What a rank adds from its own data. One process adds the mean of those."""
    losses = [run.loss(model, 50 + step, ranks=[r]) * (r not in absent) for r in run.ranks]
    return torch.autograd.grad(sum(losses) / len(losses), list(model.parameters()))


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_each_rank_adds_a_term_of_its_own(like_one_process, passes, write):
    def train(run):
        model = network()
        optimizer = sgd(model.parameters())
        run.wrap(model, optimizer, backward_passes_per_step=passes, bucket_bytes=500)
        for step in range(7):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            run.loss(model, step).backward()
            if step in (2, 4, 5):  # No checksum is taken at these steps.
                for pair in zip(model.parameters(), own_terms(run, model, step), strict=True):
                    write(*pair)
            if step == 5:
                clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
        return model

    like_one_process(train, shards=WHOLE)


@pytest.mark.parametrize("write", [assign, WRITES["data"]], ids=["assign", "data"])
def test_only_one_rank_writes(like_one_process, passes, write, size):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()), backward_passes_per_step=passes)
        for step in range(STEPS):
            optimizer.zero_grad()
            run.loss(model, step).backward()
            terms = own_terms(run, model, step, absent=range(size - 1))
            for pair in (
                zip(model.parameters(), terms, strict=True) if size - 1 in run.ranks else ()
            ):
                write(*pair)
            if step % 2 and run.distributed:
                optimizer.synchronize()
            if step % 2:
                clip_grad_value_(model.parameters(), 0.02)
            optimizer.step()
        return model

    like_one_process(train, shards=WHOLE)


@pytest.mark.gpu(None)
def test_writes_that_bypass_torch(like_one_process, passes):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()), backward_passes_per_step=passes)
        for step in range(7):
            optimizer.zero_grad()
            run.loss(model, step).backward()
            with torch._C.DisableTorchFunction():
                model[0].bias.grad.numpy()[:] += own_terms(run, model, step)[1].numpy()
            optimizer.step()
        return model

    like_one_process(train, shards=WHOLE)


def test_assigned_gradients_are_averaged_before_they_are_clipped(like_one_process):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()))
        for step in range(STEPS):
            for parameter, term in zip(
                model.parameters(), own_terms(run, model, step), strict=True
            ):
                parameter.grad = term
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            if hvd.rank() == 0:  # A look at the old gradients needs no other rank.
                clip_grad_norm_(model.parameters(), torch.inf)
        return model

    like_one_process(train, shards=WHOLE)


def clip_by_hand(parameters):
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = sum(float(gradient.data.norm()) ** 2 for gradient in gradients) ** 0.5
    for gradient in gradients:
        gradient.data.mul_(0.05 / norm)


def clamp(parameters):
    for parameter in parameters:
        parameter.grad.clamp_(-0.01, 0.01)


def normalize(parameters):
    for parameter in parameters:
        parameter.grad = parameter.grad / parameter.grad.abs().max()


def normalize_data(parameters):
    for parameter in parameters:
        parameter.grad.data = parameter.grad.data / parameter.grad.data.norm()


CLIPS = pytest.mark.parametrize("clip", [clip_by_hand, clamp, normalize, normalize_data])


@CLIPS
def test_clipping_by_hand_after_the_reduction_sends_no_gradients(like_one_process, counted, clip):
    def train(run):
        model = network(100)
        optimizer = run.wrap(model, sgd(model.parameters()))
        for step in range(STEPS):
            optimizer.zero_grad()
            run.loss(model, step).backward()
            clip(model.parameters())
            with counted() as counts:
                optimizer.step()
            assert counts["sent"] < 10_000
        return model

    like_one_process(train, shards=[False])


@CLIPS
@pytest.mark.parametrize("then", ["step", "backward"])
@pytest.mark.parametrize("source", ["backward", "assignment"])
def test_clipping_local_gradients_by_hand_is_refused(run, clip, then, source):
    model = network()
    optimizer = run.wrap(model, sgd(model.parameters()), backward_passes_per_step=2)
    if source == "backward":
        run.loss(model, 0).backward()
    else:
        for parameter, term in zip(model.parameters(), own_terms(run, model, 0), strict=True):
            parameter.grad = term
    clip(model.parameters())
    with pytest.raises(RuntimeError, match=r"as clipping does.*synchronize\(\) first"):
        run.loss(model, 1).backward() if then == "backward" else None
        optimizer.step()
    run.steps(model, optimizer)
    peers.assert_same_bits(*model.parameters())


def test_clipping_a_copy_of_local_gradients_is_refused(run):
    model = network()
    optimizer, total = run.wrap(model, sgd(model.parameters())), torch.zeros_like(model[0].bias)
    for index in range(2):
        with optimizer.no_sync():
            run.loss(model, index).backward()
        total += model[0].bias.grad
        optimizer.zero_grad()
    model[0].bias.grad = total.clamp(-0.01, 0.01)
    with pytest.raises(RuntimeError, match=r"0\.bias was changed .* as clipping does"):
        optimizer.step()


def test_local_gradients_may_be_read_copied_and_scaled(like_one_process):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()), backward_passes_per_step=9)
        for step in range(STEPS):
            model.zero_grad(set_to_none=step % 2 == 0)
            run.loss(model, step).backward()
            for parameter in model.parameters():
                assert parameter.grad.isfinite().all() and parameter.grad.norm().item() >= 0
                parameter.grad /= 3
                parameter.grad -= parameter.grad.mean()
            gradient = model[0].weight.grad
            copies = copy.deepcopy(gradient), pickle.loads(pickle.dumps(gradient))
            assert all(type(one) is torch.Tensor and one.equal(gradient) for one in copies)
            assert repr(gradient).startswith("tensor(")
            run.loss(model, 10 + step).backward()
            assert model[0].bias.grad.norm() > 0
            if step != 2:
                optimizer.step()
                assert type(model[0].bias.grad) is torch.Tensor
        return model

    like_one_process(train, shards=WHOLE)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("twice", "changed more than once"),
        ("one_rank", "only some of them changed it"),
        ("sum", "Only op=Average"),
        ("skip", "others skipped backward"),
        ("other_gradients", "parameters that the optimizer lacks"),
    ],
)
def test_edits_that_cannot_be_averaged_are_refused_on_every_rank(run, rank, case, cause):
    model, outside = network(), torch.zeros(2, requires_grad=True)
    op = hvd.Sum if case == "sum" else hvd.Average
    optimizer = run.wrap(model, sgd(model.parameters()), op=op)
    if case != "skip" or rank > 0:
        run.loss(model, 0).backward()
        if case in ("twice", "sum", "skip") or (case, rank) == ("one_rank", 0):
            model[0].bias.grad += rank + 1
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(hvd.MismatchError, match=cause):
        if case == "twice":
            clip_by_hand(model.parameters())
        elif case in ("one_rank", "other_gradients"):
            outside.grad = torch.full([2], float(rank))
            clip_grad_norm_([*model.parameters(), *[outside] * (case != "one_rank")], 0.01)
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("first", [assign, WRITES["add_"]], ids=["assign", "add_"])
@pytest.mark.parametrize("then", ["step", "backward"])
@CLIPS
def test_clipping_by_hand_after_a_term_of_ones_own_is_refused(run, first, clip, then):
    model = network()
    optimizer = run.wrap(model, sgd(model.parameters()))
    run.loss(model, 0).backward()
    for pair in zip(model.parameters(), own_terms(run, model, 0), strict=True):
        first(*pair)
    clip(model.parameters())
    with pytest.raises(hvd.MismatchError, match="changed more than once"):
        optimizer.step() if then == "step" else run.loss(model, 1).backward()


def test_a_tensor_hook_that_updates_weights_is_found(run):
    model = network()

    def update_the_last_layer(_):
        model[4].bias.data -= hvd.rank()

    run.wrap(model, sgd(model.parameters()))
    model[0].bias.register_hook(update_the_last_layer)
    with pytest.raises(hvd.MismatchError, match=r"4\.bias has come to differ.*has not stepped"):
        run.loss(model, 1).backward()


@pytest.mark.parametrize("by_model", [False, True], ids=["optimizer", "model"])
@pytest.mark.parametrize("wait", ["backward", "step"])
def test_a_dropped_step_zeros_and_a_skipped_backward(like_one_process, restart, wait, by_model):
    restart(RONDEL_WAIT=wait)

    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()), bucket_bytes=500)
        for step in range(STEPS):
            run.loss(model, 100 + step).backward()
            (model if by_model else optimizer).zero_grad(set_to_none=False)
            run.backward(run.losses(model, step, absent=[step % 2]))
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return model

    like_one_process(train)


@pytest.mark.parametrize("is_early", [True, False], ids=["before_wrapping", "after_wrapping"])
@pytest.mark.parametrize("wait", ["backward", "step"])
@pytest.mark.parametrize("by", ["hand", "plain_optimizers"])
def test_hooks_update_the_weights_and_step_is_never_called(
    like_one_process, restart, wait, is_early, by
):
    restart(RONDEL_WAIT=wait)

    def train(run):
        model = network()
        spare = torch.nn.Linear(6, 6).double()
        both = torch.nn.ModuleList([model, spare])
        optimizers = {parameter: sgd([parameter]) for parameter in both.parameters()}

        def update(parameter):
            parameter.grad.clamp_(-0.05, 0.05)
            if by == "hand":
                parameter.sub_(parameter.grad, alpha=0.1)
            else:
                optimizers[parameter].step()
            parameter.grad = None

        def register():
            for parameter in both.parameters():
                parameter.register_post_accumulate_grad_hook(update)

        def loss_of(rank, step):
            net = (lambda x: spare(model(x))) if (rank + step) % 3 == 0 else model
            return run.loss(net, step, ranks=[rank])

        register() if is_early else None
        run.wrap(both, sgd(both.parameters()), bucket_bytes=500)
        None if is_early else register()
        for step in range(STEPS):
            run.backward(lambda rank, step=step: loss_of(rank, step))
        return both

    like_one_process(train, shards=WHOLE)


def test_a_hook_on_one_rank_sees_the_average(run, rank):
    model, seen = network(), []
    optimizer = run.wrap(model, sgd(model.parameters()))
    if rank == 0:
        model[0].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    run.steps(model, optimizer, [0])
    torch.testing.assert_close(seen, [model[0].bias.grad] * (rank == 0), rtol=0, atol=0)
    optimizer.close()
    run.steps(model, optimizer, [1])
    assert len(seen) == 2 * (rank == 0)


def test_hooks_that_use_up_local_gradients_are_refused(run):
    model = network()
    optimizer = run.wrap(model, sgd(model.parameters()))
    model[0].bias.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    with optimizer.no_sync(), pytest.raises(RuntimeError, match="hooks have used up"):
        run.loss(model, 0).backward()


def test_a_step_inside_the_pass_is_refused(run):
    model = network()
    run.wrap(model, sgd(model.parameters()))
    plain, node = sgd([model[4].bias]), torch.autograd.graph.get_gradient_edge(model[0].bias).node
    node.register_hook(lambda *_: plain.step())
    with pytest.raises(RuntimeError, match=r"inside backward\(\).*register_post_accumulate"):
        run.loss(model, 0).backward()


def test_a_tensor_hook_may_read_or_mask_the_gradient(like_one_process):
    def train(run):
        model, norms = network(), []
        model[0].weight.register_hook(lambda g: g * (torch.arange(6) % 2))
        optimizer = run.wrap(model, sgd(model.parameters()))
        model[2].weight.register_hook(lambda g: (norms.append(g.norm().item()), g * 0.5)[1])
        run.steps(model, optimizer)
        assert len(norms) == STEPS
        return model

    like_one_process(train)


@pytest.mark.parametrize("is_early", [True, False], ids=["before_wrapping", "after_wrapping"])
@pytest.mark.parametrize(
    "hook", [lambda g: g.clamp(-1, 1), lambda g: g / float(g.norm()), lambda g: g * g]
)
def test_a_tensor_hook_that_clips_is_refused(run, hook, is_early):
    model = network()
    with model[0].bias.register_hook(hook) if is_early else contextlib.nullcontext():
        run.wrap(model, sgd(model.parameters()))
        None if is_early else model[0].bias.register_hook(hook)
        with pytest.raises(RuntimeError, match="own values, as clipping does"):
            run.loss(model, 0).backward()
