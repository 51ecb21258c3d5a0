"""With `shard=3`: state dicts, wrapping again, models that are sharded already, and refusals."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from harness import stage3
from harness.stage3 import Net, assert_same
from harness.training import OneProcess, sgd
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import rondel.torch as hvd

pytestmark = stage3.MARKS
without_torchs_group = stage3.without_torchs_group


class Pair:
    """A model and an optimizer for the ranks, and the same for one process."""

    def __init__(self, run, prepare=None):
        torch.manual_seed(0)
        self.run, self.alone, self.model = run, OneProcess(run.device), Net()
        self.twin = copy.deepcopy(self.model)
        if prepare:
            prepare(self.model)
        self.optimizer, self.plain = (optim.Adam(m.parameters()) for m in (self.model, self.twin))

    def wrap(self, **options):
        self.run.wrap(self.model, self.optimizer, **{"shard": 3} | options)
        return self

    def train(self, steps=(0, 1)):
        for index in steps:
            for side, model, optimizer in (
                (self.run, self.model, self.optimizer),
                (self.alone, self.twin, self.plain),
            ):
                optimizer.zero_grad()
                side.loss(model, index).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
        assert_same(self.model, self.twin)
        state, expected = self.optimizer.state_dict(), self.plain.state_dict()
        assert state["param_groups"] == expected["param_groups"]
        torch.testing.assert_close(
            state["state"], expected["state"], rtol=0, atol=1e-11, check_device=False
        )
        return self


@pytest.mark.parametrize("loader", ["every rank", "the last rank"])
def test_whole_state_dicts_load(run, rank, size, loader):
    pair = Pair(run).wrap().train()
    pair.alone.steps(pair.twin, pair.plain, [5])
    if loader == "every rank" or rank == size - 1:
        pair.model.load_state_dict(pair.twin.state_dict())
        pair.optimizer.load_state_dict(pair.plain.state_dict())
    if loader == "the last rank":
        with pytest.raises(hvd.MismatchError, match="only some ranks have loaded weights"):
            run.loss(pair.model, 0)
        with pytest.raises(hvd.MismatchError, match=f"only rank {size - 1} loaded that state"):
            pair.optimizer.state_dict()
        hvd.broadcast_parameters(pair.model.state_dict(), size - 1)
        hvd.broadcast_optimizer_state(pair.optimizer, size - 1)
    pair.train()
    hvd.broadcast_parameters(pair.model.state_dict(), 0)
    hvd.broadcast_optimizer_state(pair.optimizer, 0)
    pair.train()


def test_a_part_is_not_saved_as_if_it_were_the_whole(run):
    pair = Pair(run).wrap()
    for saved in pair.model.state_dict(), [p.detach().clone() for p in pair.model.parameters()]:
        with pytest.raises(TypeError, match=r"part of a tensor of shape \[10, 6\].*export_weights"):
            torch.save(saved, io.BytesIO())
    with pytest.raises(TypeError, match=r"Save its state_dict\(\) instead"):
        copy.deepcopy(pair.optimizer)
    kept = copy.deepcopy(pair.model.state_dict())
    run.steps(pair.model, pair.optimizer, [0])
    pair.model.load_state_dict(kept)
    assert_same(pair.model, pair.twin)


@pytest.mark.parametrize("earlier", [None, 0, 1, 2, 3])
def test_the_state_so_far_is_kept(run, earlier):
    pair = Pair(run)
    if earlier is None:
        for model, optimizer in (pair.model, pair.optimizer), (pair.twin, pair.plain):
            pair.alone.steps(model, optimizer)
    else:
        pair.wrap(shard=earlier).train()
    pair.optimizer.zero_grad(), pair.plain.zero_grad()
    run.loss(pair.model, 7).backward(), pair.alone.loss(pair.twin, 7).backward()
    pair.wrap()
    pair.optimizer.step(), pair.plain.step()  # The gradients are kept too.
    pair.train()


def test_a_closed_optimizer_steps_again_only_once_it_is_wrapped(run):
    pair = Pair(run).wrap().train()
    pair.optimizer.close()
    with pytest.raises(RuntimeError, match="its model stays sharded"):
        pair.optimizer.step()
    with pytest.raises(ValueError, match=r"is a DTensor.*shard=3"):
        pair.wrap(shard=1)
    pair.optimizer.load_state_dict(pair.optimizer.state_dict())
    with pytest.raises(RuntimeError, match="its model stays sharded"):
        pair.optimizer.step()
    pair.wrap().train()


def test_a_plain_optimizer_beside_the_wrapped_one_waits_for_all_passes(device):
    def train(run):
        model = Net()
        wrapped = run.wrap(model, sgd(model.blocks.parameters()))
        plain = sgd([*model.stem.parameters(), *model.head.parameters()])
        for index in range(2):
            model.zero_grad()
            run.backward(run.losses(model, index, absent=[index]))
            plain.step(), wrapped.step()
        return model

    stage3.compare(train, device)


@pytest.mark.parametrize("backend", ["gloo", "rondel"])
def test_the_program_may_have_its_own_default_group(run, backend):
    hvd.init_process_group(backend)
    pair = Pair(run).wrap().train()
    assert dist.get_backend(pair.model.stem.weight.device_mesh.get_group()) == "rondel"
    assert dist.get_backend() == backend


def test_stage_3_opens_no_store_for_other_back_ends(run):
    Pair(run).wrap()
    with pytest.raises(RuntimeError, match=r"init_process_group\(\) before distribute"):
        dist.new_group(backend="gloo")


@pytest.mark.layouts("mpich-h1h1h2-auto")
def test_a_process_set_shards_among_its_ranks(run, added, rank, size):
    if size < 3:
        pytest.skip("the set must leave a rank out")
    members, pair = [0, size - 1], Pair(run)
    ranks = added(members)
    if rank in members:
        with pytest.raises(ValueError, match=r"process_set=.*init_process_group"):
            pair.wrap(process_set=ranks)
    hvd.init_process_group()
    pair.alone.ranks = members if rank in members else [rank]
    pair.wrap(process_set=ranks)
    run.steps(pair.model, pair.optimizer)
    pair.alone.steps(pair.twin, pair.plain)
    torch.testing.assert_close(stage3.weights_of(pair.model), pair.twin.state_dict())
    assert hasattr(pair.model.stem.weight, "device_mesh") == (rank in members)


@pytest.mark.parametrize("named", [True, False], ids=["distribute", "DistributedOptimizer"])
def test_a_model_that_the_program_has_sharded(run, size, named):
    hvd.init_process_group("gloo" if run.device.type == "cpu" else None)
    mesh = init_device_mesh(run.device.type, (size,))
    pair = Pair(run, lambda model: [fully_shard(m, mesh=mesh) for m in (*model.blocks, model)])
    if named:
        with pytest.raises(ValueError, match="sharded already"):
            pair.wrap(shard_units=[])
        pair.wrap()
    else:
        run.optimizers.append(hvd.DistributedOptimizer(pair.optimizer, shard=3))
    pair.train()
    for side, model, optimizer in (
        (run, pair.model, pair.optimizer),
        (pair.alone, pair.twin, pair.plain),
    ):
        optimizer.zero_grad()
        side.backward(lambda r, s=side, m=model: m(s.batch(3, [r])[0], range(r, 3)).mean())
        model(side.batch(4)[0])  # FSDP keeps the outermost weights gathered after this.
        optimizer.step()
    pair.train()


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(6, 24), nn.Linear(24, 6), nn.LayerNorm(6)

    def forward(self, inputs):
        return self.norm(self.down(self.up(inputs).tanh()))


@pytest.mark.layouts("openmpi-2-shm", "openmpi-h1h2h1h2-auto")
def test_tensor_parallelism_is_sharded_over_the_other_ranks(run, rank, size):
    if size % 2:
        pytest.skip("two ranks share each layer")
    hvd.init_process_group()
    names, shape = (("dp", "tp"), (size // 2, 2)) if size > 2 else (("tp",), (2,))
    mesh = init_device_mesh(run.device.type, shape, mesh_dim_names=names)

    def split(model):
        for block in model:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh["tp"], plan)

    pair = Pair(run)
    pair.model = nn.Sequential(Wide(), Wide()).double()
    pair.twin = copy.deepcopy(pair.model)
    split(pair.model)
    pair.optimizer, pair.plain = (optim.Adam(m.parameters()) for m in (pair.model, pair.twin))
    run.ranks, pair.alone.ranks = [rank // 2], range(size // 2)
    pair.wrap().train()
    pair.optimizer.load_state_dict(pair.plain.state_dict())
    pair.train()
    assert pair.model[0].up.weight.to_local().shape == (24 // size, 6)


class ByRows(optim.SGD):
    def step(self):
        for parameter in (p for group in self.param_groups for p in group["params"]):
            parameter.data -= parameter.grad / parameter.grad.norm()


class ScheduleFree(optim.SGD):
    def eval(self):
        raise AssertionError("this would move the weights")


def test_what_stage_3_cannot_do_is_refused_and_changes_nothing(run):
    pair = Pair(run)
    model, weights = pair.model, [p for p in pair.model.parameters() if p.dim() == 2]
    newer = [optim.Muon] if hasattr(optim, "Muon") else []
    for kind in optim.Adafactor, optim.LBFGS, ByRows, ScheduleFree, *newer:
        with pytest.raises(ValueError, match=f"{kind.__name__} cannot have shard=3"):
            run.wrap(model, kind(weights), shard=3)
    for options, error, cause in (
        ({"shard_units": nn.Conv1d}, ValueError, "Conv1d, but the model has none"),
        ({"shard_units": [nn.Tanh()]}, ValueError, "Tanh that is not in the model"),
        ({"shard_units": "blocks"}, TypeError, "must be classes of modules"),
        ({"shard_units": nn.ModuleList}, ValueError, r"has no forward\(\)"),
        ({"shard_units": [], "shard": 1}, ValueError, "shard_units= needs shard=3"),
        ({"initialize": 3}, TypeError, "initialize must be"),
        ({"initialize": print}, ValueError, "is for a model on the meta device"),
        ({"op": hvd.Sum}, ValueError, "shard=3 cannot be used with op=Sum"),
        ({"shards": 3}, TypeError, "unexpected keyword argument 'shards'"),
    ):
        with pytest.raises(error, match=cause):
            pair.wrap(**options)
    with pytest.raises(ValueError, match=r"Call distribute\(model, optimizer, shard=3\)"):
        hvd.DistributedOptimizer(pair.optimizer, shard=3)
    for options, cause in ({"max_norm": 1}, "max_norm"), ({"sparse": True}, "sparse_as_dense"):
        model.table = nn.Embedding(3, 3, **options)
        with pytest.raises(ValueError, match=f"table cannot have .*{cause}"):
            pair.wrap()
    del model.table
    with model.head.bias.register_hook(print), pytest.raises(ValueError, match="bias has a hook"):
        pair.wrap()
    pair.wrap().train()


def test_passes_that_stage_3_cannot_serve_raise(run):
    pair = Pair(run).wrap()
    with pytest.raises(RuntimeError, match="pass shard_units= without that block"):
        pair.model(run.batch(0)[0], call=lambda block, hidden: hidden @ block.up.weight.T)
    pair.train()
    with pytest.raises(RuntimeError, match="cannot have create_graph=True"):
        inputs = run.batch(0)[0].requires_grad_()
        torch.autograd.grad(pair.model(inputs).sum(), inputs, create_graph=True)
    pair.train()
    with pytest.raises(RuntimeError, match="parameters cannot be the inputs of backward"):
        run.loss(pair.model, 0).backward(inputs=list(pair.model.parameters()))
    with pytest.raises(ValueError, match=r"Call mark_local\(\) before"):
        hvd.mark_local(pair.model.head)
    with (
        pair.model.head.bias.register_post_accumulate_grad_hook(lambda _: pair.optimizer.step()),
        pytest.raises(RuntimeError, match="a hook cannot step"),
    ):
        run.loss(pair.model, 0).backward()
    pair.train()
    earlier = run.loss(pair.model, 0)
    pair.train()
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation|modified inplace"):
        earlier.backward()


def test_tensors_that_leave_the_model_by_other_ways_name_the_remedy(run):
    pair, sides = Pair(run).wrap(), []
    loss, penalty = run.loss(pair.model, 0), pair.model.head.weight.square().sum()
    with pytest.raises(RuntimeError, match=r"loss \+= penalty\.full_tensor"):
        torch.stack([loss, penalty]).sum().backward()
    with pytest.raises(RuntimeError, match=r"loss \+= penalty\.full_tensor"):
        run.loss(pair.model, 0).add_(penalty)
    pair.train()
    last = pair.model.blocks[1].gate
    with last.register_forward_hook(lambda m, args, _: sides.append(args[0] @ m.weight.T)):
        run.loss(pair.model, 0)
    with pytest.raises(RuntimeError, match="If a block computes a side loss, return that"):
        sides[0].sum().backward()
    pair.train()
    with pytest.raises(TypeError, match="Copy it before distribute"):
        copy.deepcopy(pair.model)


def test_dtensors_of_other_models_behave_as_in_plain_torch(run, rank, size):
    hvd.init_process_group()
    mesh = init_device_mesh(run.device.type, (size,), mesh_dim_names=("other",))
    partial = DTensor.from_local(torch.tensor(rank + 1.0), mesh, [Partial()])
    Pair(run).wrap().train()
    assert partial.item() == rank + 1
    assert type(torch.ones((), requires_grad=True) + partial) is DTensor


def test_a_pass_on_one_rank_alone_names_the_remedy(run, rank, restart):
    restart()
    pair = Pair(run).wrap()
    with pytest.raises(hvd.MismatchError, match="Run it on every rank, also to evaluate"):
        run.loss(pair.model, 0) if rank == 0 else hvd.barrier()
