"""Checkpoints and elastic commits that move between stages, and between numbers of ranks."""

import copy
import itertools
import shutil
import socket
from pathlib import Path

import pytest
import torch
from harness import peers, stage3
from harness.stage3 import Net, assert_same, weights_of
from harness.training import OneProcess, network
from torch import nn, optim

import rondel.torch as hvd
from rondel._elastic.commits import store
from rondel._storage.checkpoint import folder as folders
from rondel.torch._state.stored import Stored

pytestmark = [*stage3.MARKS, pytest.mark.usefixtures("torch_group")]

FIXTURES = Path(__file__).parents[2] / "fixtures"
FOUR = pytest.mark.layouts("openmpi-h1h2h1h2-auto")
SLOW = pytest.mark.thorough


def made(seed, dtype=torch.float64):
    """The model has a tie and a frozen layer, and its optimizer has two groups."""
    torch.manual_seed(seed)
    model = Net(dtype)
    model.blocks[2].up.weight = model.blocks[0].up.weight
    model.blocks[1].down.requires_grad_(False)
    groups = [[p for p in model.parameters() if p.dim() == dim] for dim in (1, 2)]
    return model, optim.AdamW([{"params": groups[0], "lr": 0.02}, {"params": groups[1]}], lr=0.01)


def wrapped(run, seed, dtype=torch.float64, **options):
    model, optimizer = made(seed, dtype)
    return model, run.wrap(model, optimizer, **options)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def everything(model, optimizer):
    state_dict = optimizer.state_dict()
    masters = state_dict.get("master_weights", {}).get("values")
    return copy.deepcopy([weights_of(model), state_dict["state"], masters])


def test_training_goes_on_through_every_change_of_stage(run, folder, device):
    stages, (twin, its_optimizer) = [3, 3, 2, 3, 1, 2, 0, 3, 0], made(0)
    for step, stage in enumerate(stages):
        model, optimizer = wrapped(run, step, shard=stage)
        if step:
            with torch.no_grad():
                run.loss(model, 0)
            assert hvd.load_checkpoint(folder, model, optimizer) == step
        run.steps(model, optimizer, [step])
        OneProcess(device).steps(twin, its_optimizer, [step])
        with torch.no_grad():  # This leaves whole weights in FSDP's outermost module.
            run.loss(model, 0)
        hvd.save_checkpoint(folder, model, optimizer, step + 1, background=step % 2 == 1)
    assert_same(model, twin)
    hvd.load_checkpoint(folder, *(alone := made(1)))
    torch.testing.assert_close(everything(*alone), everything(twin, its_optimizer))


@pytest.mark.parametrize(("saved", "loaded"), [(3, 3), (3, 1), (2, 3)])
def test_fewer_ranks_load_it_and_more_load_theirs(run, folder, added, size, saved, loaded):
    first = wrapped(run, 0, shard=saved)
    run.steps(*first, [0])
    hvd.save_checkpoint(folder, *first)
    expected, some = everything(*first), added(range(1, size))
    if some.included():
        hvd.load_checkpoint(folder, *(fewer := wrapped(run, 1, shard=loaded, process_set=some)))
        assert_equal(everything(*fewer), expected)
        hvd.save_checkpoint(folder, *fewer)
    peers.meet()
    hvd.load_checkpoint(folder, *(last := wrapped(run, 2, shard=saved)))
    assert_equal(everything(*last), expected)


@pytest.mark.parametrize(("saved", "loaded"), [(3, 1), (0, 3), (3, 3)])
def test_master_weights_keep_their_bits_or_are_left_out(run, folder, saved, loaded):
    half = torch.bfloat16
    first = wrapped(run, 0, half, shard=saved, master_weights=True)
    run.steps(*first, [0], dtype=half)
    hvd.save_checkpoint(folder, *first)
    second = wrapped(run, 1, half, shard=loaded, master_weights=True)
    run.steps(*second, [1], dtype=half)
    hvd.load_checkpoint(folder, *second)
    assert_equal(everything(*second), expected := everything(*first))
    hvd.load_checkpoint(folder, *(without := wrapped(run, 2, half, shard=loaded)))
    weights, states, masters = everything(*without)
    assert_equal([weights, states[0]["exp_avg"]], [expected[0], expected[1][0]["exp_avg"].to(half)])
    assert masters is None
    run.steps(*without, [1], dtype=half)
    hvd.save_checkpoint(folder, *without)
    hvd.load_checkpoint(folder, *second)
    assert_equal(everything(*second)[0], weights_of(without[0]))
    assert everything(*second)[1][0]["exp_avg"].dtype is torch.float32
    assert everything(*second)[2] is None, "no master of the earlier weights is left"


def saved_elements(folder):
    files = [torch.load(path) for path in folder.glob("save-*/rank-*.pt")]
    return sum(state["exp_avg"].numel() for states in files for state in states if state)


@SLOW
@FOUR
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_what_every_host_holds_is_saved_once(run, folder, device, stage):
    twin, its_optimizer = made(0)
    for step, within_hosts in enumerate([True, True, False, True]):
        model, optimizer = wrapped(run, step, shard=stage, shard_within_hosts=within_hosts)
        if step:
            hvd.load_checkpoint(folder, model, optimizer)
        run.steps(model, optimizer, [step])
        OneProcess(device).steps(twin, its_optimizer, [step])
        hvd.save_checkpoint(folder, model, optimizer)
        assert saved_elements(folder) == sum(
            p.numel() for p in twin.parameters() if p.requires_grad
        )
        peers.meet()
    assert_same(model, twin)


@SLOW
@FOUR
def test_shards_that_differ_between_hosts_are_not_saved(run, folder, rank):
    model, optimizer = wrapped(run, 0, shard=3, shard_within_hosts=True)
    model.head.bias.to_local().data += rank == 3
    with pytest.raises(hvd.MismatchError, match=r"head.bias differs between rank 2 and rank 3"):
        hvd.save_checkpoint(folder, model, optimizer)


@SLOW
@FOUR
@pytest.mark.parametrize("width", [16, 7])
def test_tensor_parallelism_under_fsdp(folder, device, width):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    torch.manual_seed(0)
    twin, mesh = network(width), init_device_mesh(device.type, (2, 2), mesh_dim_names=("d", "t"))
    OneProcess(device).steps(twin, its_optimizer := optim.Adam(twin.parameters()))
    hvd.save_checkpoint(folder, twin, its_optimizer)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(network(width), mesh["t"], plan)
    optimizer = optim.Adam(fully_shard(model, mesh=mesh["d"]).parameters())
    hvd.load_checkpoint(folder, model, optimizer)
    assert_equal(weights_of(model), dict(twin.state_dict()))
    moment = optimizer.state[model[2].weight]["exp_avg"].full_tensor()
    assert_equal(moment, its_optimizer.state[twin[2].weight]["exp_avg"])
    hvd.save_checkpoint(folder, model, optimizer)
    hvd.export_weights(folder / "export", model)
    hvd.load_checkpoint(folder, other := network(width), plain := optim.Adam(other.parameters()))
    assert_equal(everything(other, plain), everything(twin, its_optimizer))
    hvd.load_weights(folder / "export", other := network(width))
    assert_equal(other.state_dict(), twin.state_dict())


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_format_loads_at_every_stage(run, version, stage):
    """Three ranks made each, by one step of SGD whose gradient was 1 more than each weight."""
    model = nn.Linear(2, 9, bias=False).bfloat16()
    optimizer = run.wrap(model, optim.SGD(model.parameters()), shard=stage, master_weights=True)
    start, source = torch.arange(18.0).view(9, 2), FIXTURES / f"checkpoint_{version}"
    expected = start - (start + 1) / 1024
    assert hvd.load_checkpoint(source, model, optimizer) == {"step": 1}
    weights = {"weight": expected.bfloat16()}
    states = {0: {"momentum_buffer": start + 1}}
    assert_equal(everything(model, optimizer), [weights, states, {0: expected}])
    hvd.load_weights(source, plain := nn.Linear(2, 9, bias=False).bfloat16())
    assert_equal(weights_of(plain), weights)


@pytest.mark.parametrize("fault", ["weights", "state", "shape"])
def test_a_load_that_fails_at_stage_3_changes_nothing(run, folder, fault):
    pair = wrapped(run, 0, shard=3)
    run.steps(*pair, [0])
    hvd.save_checkpoint(folder, *pair)
    model, optimizer = made(1)
    model.stem.register_buffer("count", torch.zeros(1), persistent=fault == "shape")
    run.steps(model, optimizer := run.wrap(model, optimizer, shard=3), [1])
    before, name = (
        everything(model, optimizer),
        "weights-1.pt" if fault == "weights" else "rank-1.pt",
    )
    if fault != "shape":
        (path,) = folder.glob(f"*/{name}")
        peers.on_first(lambda: path.write_bytes(path.read_bytes()[:-1] + b"?"))
    text = "only the model has stem.count" if fault == "shape" else f"{name} is damaged"
    with pytest.raises(hvd.RondelError, match=f"nothing has changed.*{text}"):
        hvd.load_checkpoint(folder, model, optimizer)
    assert_equal(everything(model, optimizer), before)


def test_a_disk_that_fails_after_the_check_is_named_on_all_ranks(run, folder, rank, monkeypatch):
    def refuse(*_):
        raise OSError(5, "Input/output error")

    pair = wrapped(run, 0, shard=3)
    hvd.save_checkpoint(folder, *pair)
    monkeypatch.setattr(Stored, "read_into", refuse if rank == 1 else Stored.read_into)
    with pytest.raises(hvd.RondelError, match=r"only partly loaded.*on rank 1, .*Input/output"):
        hvd.load_checkpoint(folder, *pair)
    assert folders.counts(next(folder.glob("save-*")))


def test_a_dtensor_that_would_be_stored_as_one_ranks_part_is_refused(run, folder):
    model, optimizer = wrapped(run, 0, shard=3)
    with pytest.raises(hvd.RondelError, match="extra has a DTensor"):
        hvd.save_checkpoint(folder, model, optimizer, {"average": model.state_dict()})
    with pytest.raises(TypeError, match="only a part of a DTensor"):
        hvd.elastic.TorchState(model, optimizer, average=model.state_dict())


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Runs an elastic function as a new launch would. No two hosts share a state directory."""
    disk = peers.gather(tmp_path)[0] / socket.gethostname()
    monkeypatch.setenv("RONDEL_STATE_DIR", str(disk))

    def run(state, work):
        monkeypatch.setattr(store, "_series", itertools.count(1))
        hvd.elastic.run(work)(state)
        hvd.barrier()

    run.folder = disk / "commits/state-1"
    return run


def test_an_elastic_job_goes_on_through_every_change_of_stage(run, launch, device):
    def work(state):
        run.steps(state.model, state.optimizer, [9])
        state.restore()
        run.steps(state.model, state.optimizer, [state.step])
        state.step += 1
        state.commit()
        run.steps(state.model, state.optimizer, [9])
        state.restore()

    stages, (twin, its_optimizer) = [3, 3, 2, 3, 0, 3], made(0)
    for seed, stage in enumerate(stages):
        launch(state := hvd.elastic.TorchState(*wrapped(run, seed, shard=stage), step=0), work)
    OneProcess(device).steps(twin, its_optimizer, range(len(stages)))
    assert_same(state.model, twin)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("version", [1, 2])
def test_every_format_of_commit_loads_at_every_stage(run, launch, device, version, stage):
    """Three ranks stored each, after two steps on the data of rank 0. Format 2 is of stage 3."""
    if hvd.local_rank() == 0:
        shutil.copytree(FIXTURES / f"elastic_state_{version}", launch.folder)
    twin, model = network(4), network(4)
    for index, parameter in enumerate(twin.parameters()):
        parameter.data = (torch.arange(parameter.numel()) + index).double().sin().view_as(parameter)
    its_optimizer = optim.AdamW(twin.parameters(), lr=0.01)
    for step in range(3):
        OneProcess(device).steps(twin, its_optimizer, [step], ranks=[0])
        its_optimizer.param_groups[0]["lr"] *= 0.8
    optimizer = run.wrap(model, optim.AdamW(model.parameters()), shard=stage)
    peers.meet()
    state = hvd.elastic.TorchState(model, optimizer, step=0)
    launch(state, lambda state: run.steps(model, optimizer, [state.step], ranks=[0]))
    assert_same(model, twin)
