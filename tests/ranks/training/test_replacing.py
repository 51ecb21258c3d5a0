"""Programs that replace parameters or optimizers, or move weights outside the step."""

import copy
import gc

import pytest
import torch
from harness import peers
from harness.layouts import LOOPS
from harness.training import FEATURES, STEPS, WHOLE, network, sgd
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import rondel.torch as hvd

pytestmark = [pytest.mark.layouts(*LOOPS), pytest.mark.several_ranks]


def clipped_steps(run, model, optimizer, indices):
    """The model clears the gradients, and the clipping is by hand, so that Rondel sees neither."""
    for index in indices:
        model.zero_grad()
        run.loss(model, index).backward()
        for parameter in model.parameters():
            parameter.grad.clamp_(-0.01, 0.01)
        optimizer.step()


class Points(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(8, FEATURES, dtype=torch.float64))

    def forward(self, inputs):
        return (inputs @ self.centres.T).softmax(1) @ self.centres


class Whole(torch.optim.Adam):
    """Rondel does not know that this class works by element, so it cuts no tensor into rows."""


def grow(model, optimizer):
    old = model.centres
    state = optimizer.state.pop(old, None)
    model.centres = nn.Parameter(torch.cat([old, old[:2] + 0.1]).detach())
    optimizer.param_groups[0]["params"][0] = model.centres
    if state:
        for key in ("exp_avg", "exp_avg_sq"):
            state[key] = nn.functional.pad(state[key], (0, 0, 0, 2))
        optimizer.state[model.centres] = state


@pytest.mark.parametrize("kind", [torch.optim.Adam, Whole])
def test_a_parameter_grows_with_its_state(like_one_process, kind):
    def train(run):
        model = Points()
        optimizer = run.wrap(model, kind(model.parameters(), lr=0.02))
        for first in (0, 3, 6):
            clipped_steps(run, model, optimizer, range(first, first + 3))
            grow(model, optimizer)
        return model

    like_one_process(train, shards=[False, True] if kind is Whole else [False])


def test_state_that_is_cut_into_rows_cannot_grow(run):
    model = Points()
    optimizer = run.wrap(model, torch.optim.Adam(model.parameters()), shard=True)
    run.steps(model, optimizer)
    grow(model, optimizer)
    with pytest.raises(ValueError, match=r"now has the shape \[10, 6\].*state_dict"):
        run.steps(model, optimizer)


@pytest.mark.parametrize("rebuilt", ["in_place", "distribute", "plain"])
def test_weights_that_are_loaded_with_assign(like_one_process, rebuilt):
    def train(run):
        model = network()
        optimizer = first = run.wrap(model, sgd(model.parameters(), momentum=0))
        clipped_steps(run, model, optimizer, range(2))
        model.load_state_dict({k: v / 2 for k, v in model.state_dict().items()}, assign=True)
        if rebuilt == "in_place":
            first.param_groups[0]["params"] = list(model.parameters())
        else:
            optimizer = sgd(model.parameters())
        if rebuilt == "distribute":
            run.wrap(model, optimizer)
        clipped_steps(run, model, optimizer, range(2, 6))
        return model

    like_one_process(train)


def test_a_new_layer_that_differs_between_ranks_is_found_at_once(run, rank, layout):
    model = network()
    optimizer = run.wrap(model, sgd(model.parameters()))
    run.steps(model, optimizer, range(9))
    torch.manual_seed(rank)
    model[4] = nn.Linear(16, FEATURES).double()
    optimizer.add_param_group({"params": model[4].parameters()})
    with pytest.raises(hvd.MismatchError, match=r"4\.weight.* at step 10 .*broadcast_parameters"):
        for _ in range(4 if layout.gpu else 1):
            run.steps(model, optimizer, [0])
            hvd.allreduce(torch.ones(1)).tolist()


def test_a_plain_optimizer_beside_a_wrapped_one(like_one_process):
    def train(run):
        model = network()
        wrapped = run.wrap(model, sgd(model[:2].parameters()), backward_passes_per_step=2)
        plain = sgd(model[2:].parameters())
        for step in range(STEPS):
            run.loss(model, step).backward()
            for optimizer in (plain, wrapped) if step % 2 else (wrapped, plain):
                optimizer.step()
                optimizer.zero_grad()
        return model

    like_one_process(train)


@pytest.mark.parametrize("assigns", [False, True], ids=["same_weights", "new_weights"])
def test_an_optimizer_that_is_built_again_and_not_wrapped_is_refused(run, assigns, request):
    request.addfinalizer(gc.enable)
    gc.disable()  # Rondel's own collection must find the dropped optimizer.
    model = network()
    optimizer = hvd.distribute(model, sgd(model.parameters()))
    optimizer.itself = optimizer  # Only the garbage collector frees it.
    run.steps(model, optimizer)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=assigns)
    optimizer, before = sgd(model.parameters()), copy.deepcopy(model.state_dict())
    with pytest.raises(hvd.RondelError, match=r"SGD .* dropped.*distribute\(model, optimizer\)"):
        run.steps(model, optimizer)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    hvd.distribute(model, optimizer).close()
    del optimizer
    gc.collect()
    run.steps(model, sgd(model.parameters()))


def test_a_new_layer_that_horovods_optimizer_lacks_is_refused(run):
    torch.manual_seed(0)
    model = network()
    run.optimizers.append(optimizer := hvd.DistributedOptimizer(sgd(model.parameters())))
    run.steps(model, optimizer)
    model[4] = nn.Linear(16, FEATURES).double()
    with pytest.raises(hvd.RondelError, match=r"lacks them.*distribute"):
        run.steps(model, sgd(model[4].parameters()))


def test_a_program_that_updates_by_hand_need_not_keep_its_optimizer(like_one_process):
    def train(run):
        model = network()
        if run.distributed:
            hvd.distribute(model, sgd(model.parameters()), **run.options)
        for step in range(STEPS):
            model.zero_grad()
            run.loss(model, step).backward()
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad
        return model

    like_one_process(train, shards=WHOLE)


@pytest.mark.gpu(None)
@pytest.mark.layouts(LOOPS[0])
def test_a_ddp_wrapper_is_refused_whichever_comes_first_and_so_is_fsdp(run, request):
    hvd.init_process_group()
    request.addfinalizer(torch.distributed.destroy_process_group)
    model, refusal = network(), "Remove the DistributedDataParallel wrapper"
    wrapper = DistributedDataParallel(model)
    for wrap in (
        lambda optimizer: run.wrap(wrapper, optimizer),
        lambda optimizer: run.wrap(model, optimizer),
        hvd.DistributedOptimizer,
    ):
        with pytest.raises(ValueError, match=refusal):
            wrap(sgd(model.parameters()))
    model = network()
    run.wrap(model, sgd(model.parameters()))
    with pytest.raises(ValueError, match=refusal):
        DistributedDataParallel(model)

    model = fully_shard(network(), mesh=init_device_mesh("cpu", (hvd.size(),)))
    for shard in (False, True):
        with pytest.raises(ValueError, match=r"0\.weight is a DTensor"):
            run.wrap(model, sgd(model.parameters()), shard=shard)


class ScheduleFree(torch.optim.Optimizer):
    """The weights lie between a fast sequence and its average. `eval` moves them to the average."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.2, "count": 0, "trains": False})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            assert group["trains"]
            group["count"] += 1
            share = 1 / group["count"]
            for p in group["params"]:
                fast = self.state[p].setdefault("fast", p.clone())
                p.lerp_(fast, share).add_(p.grad, alpha=group["lr"] * (0.9 * (1 - share) - 1))
                fast.sub_(p.grad, alpha=group["lr"])

    @torch.no_grad()
    def move(self, weight, trains):
        for group in self.param_groups:
            group["trains"] = trains
            for p in group["params"]:
                if "fast" in self.state[p]:
                    p.lerp_(self.state[p]["fast"], weight)

    def eval(self):
        self.move(1 - 1 / 0.9, trains=False)

    def train(self):
        self.move(0.1, trains=True)


def test_a_schedule_free_optimizer(like_one_process):
    def train(run):
        model = network()
        optimizer = run.wrap(model, ScheduleFree(model.parameters()))
        for _ in range(2):
            optimizer.train()
            run.steps(model, optimizer)
            optimizer.eval()
        return model

    like_one_process(train)


def test_another_method_that_moves_sharded_weights_is_refused(run):
    model = nn.Sequential(*(nn.Linear(FEATURES, FEATURES) for _ in range(6))).double()
    optimizer = run.wrap(model, ScheduleFree(model.parameters()), shard=True)
    optimizer.train()
    run.steps(model, optimizer)
    with pytest.raises(RuntimeError, match=r"ScheduleFree\.move\(\) has moved .*shard=True out"):
        optimizer.move(0.5, trains=True)


def test_an_optimizer_that_fails_its_trial_is_sharded_only_on_its_word(run):
    class Picky(torch.optim.SGD):
        def step(self, closure=None):
            assert all(p.dtype is torch.float64 for g in self.param_groups for p in g["params"])
            return super().step()

    model = network()
    optimizer = Picky(model.parameters())
    with pytest.raises(ValueError, match=r"fails on two small matrices .*shardable = True"):
        run.wrap(model, optimizer, shard=True)
    optimizer.shardable = True
    run.steps(model, run.wrap(model, optimizer, shard=True))
    peers.assert_same_bits(*model.parameters())


def test_a_copy_that_would_lose_master_weights_is_refused(run):
    model = network(dtype=torch.bfloat16)
    optimizer = run.wrap(model, sgd(model.parameters()), master_weights=True)
    run.steps(model, optimizer, dtype=torch.bfloat16)
    with pytest.raises(TypeError, match=r"master weights.*state_dict\(\)"):
        copy.deepcopy(optimizer)


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("way", ["view", "data", "state_dict", "tensor", "as_tensor", "asarray"])
def test_no_read_is_stale_under_overlap_forward(run, way):
    def seen(**options):
        torch.manual_seed(0)
        model, values = network(), []
        optimizer, weight = run.wrap(model, sgd(model.parameters()), **options), model[4].weight
        keep = {"view": weight.t, "data": lambda: weight.data}.get(way, lambda: None)
        kept = model.state_dict()["4.weight"] if way == "state_dict" else keep()
        for step in range(STEPS):
            run.steps(model, optimizer, [step])
            read = getattr(torch, way)(weight, dtype=torch.float32) if kept is None else kept
            values.append(read.detach().clone())
        return values

    torch.testing.assert_close(seen(overlap_forward=True), seen())
