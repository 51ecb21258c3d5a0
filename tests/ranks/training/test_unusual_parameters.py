"""Parameters and buffers that are no plain, dense and shared tensors."""

import contextlib
import copy
from pathlib import Path

import pytest
import torch
from harness import peers
from harness.layouts import LOOPS
from harness.training import FEATURES, STEPS, OneProcess, network, sgd
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils import _pytree

import rondel.torch as hvd

pytestmark = [pytest.mark.layouts(*LOOPS), pytest.mark.several_ranks]
aten = torch.ops.aten


class Scaled(torch.Tensor):
    """A wrapper with no memory of its own, as quantization libraries make them."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(
            cls, codes.shape, dtype=scale.dtype, device=codes.device
        )

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is aten.detach.default:
            return cls(args[0].codes, args[0].scale)
        plain = _pytree.tree_map_only(Scaled, lambda t: t.codes * t.scale, (args, kwargs or {}))
        result = op(*plain[0], **plain[1])
        if op._schema.is_mutable and isinstance(args[0], Scaled):
            args[0].codes.copy_(result / args[0].scale)
            return args[0]
        return result


class Flattens(Scaled):
    def __tensor_flatten__(self):
        return ["codes", "scale"], None


def plain_copy(model):
    """A model of dense tensors, for the comparison."""
    values = (t.detach().to_dense() + 0 for t in [*model.parameters()])
    return nn.ParameterList(nn.Parameter(value) for value in values)


@pytest.mark.gpu(None)
@pytest.mark.parametrize("kind", [Scaled, Flattens])
@pytest.mark.parametrize("trains", [False, True], ids=["frozen", "trained"])
def test_a_tensor_subclass(like_one_process, kind, trains):
    def train(run):
        model = network()
        codes, scale = torch.randn(16, 16).double(), torch.rand([1]).double() / 4 + 0.1
        model[2].weight = nn.Parameter(kind(codes, scale), requires_grad=trains)
        run.steps(model, run.wrap(model, sgd(model.parameters(), foreach=False)))
        return plain_copy(model)

    like_one_process(train)


class Graph(nn.Module):
    def __init__(self, edges):
        super().__init__()
        self.edges, self.rest = edges, network()

    def forward(self, inputs):
        return self.rest(torch.sparse.mm(self.edges, inputs.T).T)


def edges(layout=torch.sparse_coo):
    dense = torch.randn(FEATURES, FEATURES, dtype=torch.float64)
    return dense.where(dense > 0, 0).to_sparse(layout=layout)


@pytest.mark.gpu(None)
@pytest.mark.parametrize("trains", [False, True], ids=["frozen", "trained"])
def test_a_sparse_parameter(like_one_process, trains):
    def train(run):
        model = Graph(nn.Parameter(edges(), requires_grad=trains))
        run.steps(model, run.wrap(model, sgd(model.parameters(), weight_decay=0, foreach=False)))
        return plain_copy(model)

    like_one_process(train, shards=[False] if trains else [False, True])


@pytest.mark.gpu(None)
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_parameters_that_cannot_train_are_refused_by_name(run):
    on_meta = nn.Parameter(torch.empty(FEATURES, FEATURES, device="meta"))
    for parameter, options, cause in (
        (nn.Parameter(edges()), {"shard": True}, "edges cannot be sparse"),
        (nn.Parameter(edges(torch.sparse_csr)), {}, r"edges has the layout .*to_sparse_coo"),
        (on_meta, {}, r"edges is on the meta device.*to_empty"),
    ):
        model = Graph(parameter)
        with pytest.raises(ValueError, match=cause):
            run.wrap(model, sgd(model.parameters()), **options)


def test_float8_inference_and_meta_tensors_that_do_not_train(like_one_process, layout):
    def train(run):
        model = network()
        with torch.inference_mode():
            model.register_buffer("table", torch.randn(4, 3).t())
            model.frozen = nn.Parameter(torch.randn(3), requires_grad=False)
        model.register_buffer("narrow", torch.randn(5).to(torch.float8_e4m3fn))
        model.narrow_weight = nn.Parameter(torch.randn(5).to(torch.float8_e5m2), False)
        model.offloaded = nn.Parameter(torch.empty(3, device="meta"), requires_grad=False)
        model.register_buffer("unused", torch.empty(3, device="meta"))
        run.steps(model, run.wrap(model, sgd(model.parameters())))
        if run.distributed:
            hvd.sync_buffers(model)
        del model.offloaded, model.unused
        model.narrow = model.narrow.float()
        model.narrow_weight.data = model.narrow_weight.data.float()
        return model

    like_one_process(train)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("by_horovods_calls", [False, True])
def test_an_embedding_with_max_norm(like_one_process, dtype, by_horovods_calls):
    def train(run):
        model = nn.Sequential(nn.Embedding(40, 3, max_norm=1.0, dtype=dtype))
        optimizer = sgd(model.parameters())
        if run.distributed and by_horovods_calls:
            hvd.broadcast_parameters(model.state_dict(), 0)
            run.optimizers.append(hvd.DistributedOptimizer(optimizer, **run.options))
        else:
            run.wrap(model, optimizer)
        for step in range(6):
            optimizer.zero_grad()
            rows = run.batch(step)[0].abs().mul(12).long().clamp(max=39)
            (model(rows) - 1).square().mean().backward()
            model[0].weight.grad.add_(model[0].weight.detach(), alpha=0.1)
            optimizer.step()
        return model

    like_one_process(train, tolerance=1e-11 if dtype is torch.float64 else 1e-5)


def test_another_use_of_a_weight_with_max_norm_is_refused(run):
    run.wrap(table := nn.Embedding(9, 3, max_norm=1.0), sgd(table.parameters()))
    with pytest.raises(ValueError, match=r"weight has max_norm, and PowBackward0 uses"):
        (table(torch.tensor([1])).sum() + table.weight.pow(2).sum()).backward()
    model = nn.Sequential(nn.Embedding(9, 3, max_norm=1.0), nn.Linear(3, 9))
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match=r"max_norm, and another layer shares its weight"):
        run.wrap(model, sgd(model.parameters()))


def mixture(rank):
    torch.manual_seed(rank)
    expert = nn.Sequential(nn.Linear(FEATURES, 3 + rank), nn.Linear(3 + rank, FEATURES))
    expert.register_buffer("number", torch.tensor([float(rank)]))
    return nn.Sequential(network(), expert.double())


def mark(model, how):
    names = [f"1.{name}" for name in model[1].state_dict()]
    if how == "mark_local":
        hvd.mark_local(model[1])
    elif how == "ddps_function":
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
            model, names
        )
    else:
        model._ddp_params_and_buffers_to_ignore = names


@pytest.mark.parametrize("how", ["mark_local", "ddps_function", "ddps_list"])
@pytest.mark.parametrize("shard", [False, True], ids=["one_optimizer", "sharded_and_plain"])
def test_each_rank_has_an_expert_of_its_own(run, device, rank, size, how, shard):
    alone, everyone = OneProcess(device), [mixture(r) for r in range(size)]
    shared = everyone[0][0]
    together = nn.ModuleList([shared, *(model[1] for model in everyone)])
    optimizer = sgd(together.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        for r, (_, expert) in enumerate(everyone):
            alone.loss(nn.Sequential(shared, expert), step, ranks=[r]).backward()
        for parameter in shared.parameters():
            parameter.grad /= size
        clip_grad_norm_(together.parameters(), 0.3)
        optimizer.step()

    mark(model := mixture(rank), how)
    optimizers = [sgd(part.parameters()) for part in (model if shard else [model])]
    run.wrap(model, optimizers[0], shard=shard)
    for step in range(STEPS):
        model.zero_grad()
        run.loss(model, step).backward()
        clip_grad_norm_(model.parameters(), 0.3)
        for optimizer in optimizers:
            optimizer.step()
        hvd.broadcast_parameters(model.state_dict(), 0)
        hvd.broadcast_optimizer_state(optimizers[0], 0)
        hvd.sync_buffers(model)
    expected = nn.Sequential(shared, everyone[rank][1]).state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=1e-11)


def test_a_checkpoint_holds_every_ranks_expert(run, tmp_path, added, rank, size):
    def fresh():
        mark(model := mixture(rank), "mark_local")
        return model, run.wrap(model, sgd(model.parameters()))

    folder, (model, optimizer), (loaded, its_optimizer) = (
        hvd.broadcast_object(tmp_path),
        fresh(),
        fresh(),
    )
    run.steps(model, optimizer)
    hvd.save_checkpoint(folder, model, optimizer)
    hvd.load_checkpoint(folder, loaded, its_optimizer)
    run.steps(model, optimizer)
    run.steps(loaded, its_optimizer)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)

    alone, before = added([0]), copy.deepcopy(loaded.state_dict())
    with (
        contextlib.closing(
            hvd.DistributedOptimizer(sgd(loaded.parameters()), process_set=alone)
        ) as one,
        pytest.raises(hvd.RondelError, match=f"local tensors of {size} ranks"),
    ):
        hvd.load_checkpoint(folder, loaded, one)
    torch.testing.assert_close(loaded.state_dict(), before, rtol=0, atol=0)


def test_an_overflow_in_one_ranks_expert_skips_the_step_on_all(run, device, rank):
    mark(model := mixture(rank).float(), "mark_local")
    optimizer, scaler = (
        run.wrap(model, sgd(model.parameters())),
        torch.amp.GradScaler(device.type, 4),
    )
    before = copy.deepcopy(model.state_dict())
    scaler.scale(run.loss(model, 0, dtype=torch.float32)).backward()
    model[1][0].bias.grad[0] = torch.inf if rank == 1 else 0
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_local_tensors_are_refused_where_they_would_be_lost(run, rank):
    mark(model := mixture(rank), "mark_local")
    optimizer = run.wrap(model, sgd(model[0].parameters()), shard=True)
    with pytest.raises(ValueError, match=r"shard=True cannot be used with mark_local\(\)"):
        optimizer.add_param_group({"params": model[1].parameters()})
    with pytest.raises(ValueError, match=r"mark_local.* cannot be elastic state"):
        hvd.elastic.TorchState(model, optimizer)
    with pytest.raises(ValueError, match="before you wrap the optimizer"):
        hvd.mark_local(model[0])
    with pytest.raises(TypeError, match="expected modules and tensors, but got str"):
        hvd.mark_local("1.weight")
    run.steps(model, optimizer)
    peers.assert_same_bits(*model[0].parameters())


@pytest.mark.layouts(LOOPS[0])
def test_a_stored_checkpoint_with_local_tensors_opens(run, rank):
    model = nn.ModuleList([nn.Linear(1, 1, bias=False), nn.Linear(1, 1 + rank, bias=False)])
    hvd.mark_local(model[1])
    optimizer = run.wrap(model, torch.optim.SGD(model.parameters(), momentum=0.5))
    hvd.load_checkpoint(Path(__file__).parents[2] / "fixtures/checkpoint_2_local", model, optimizer)
    momenta = [optimizer.state[p]["momentum_buffer"].tolist() for p in model.parameters()]
    assert [p.tolist() for p in model.parameters()] == [[[1]], [[2 + rank]] * (1 + rank)]
    assert momenta == [[[4]], [[1]] * (1 + rank)]
