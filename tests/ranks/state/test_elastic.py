"""Elastic state. New objects, and a count of states that starts anew, stand in for a launch."""

import collections
import enum
import itertools
import json
import pathlib
import random
import shutil
import socket

import numpy as np
import pytest
import torch
from harness import layouts, peers, training
from harness.training import network
from torch import nn

import rondel.torch as hvd
from rondel._elastic.commits import files, store
from rondel._elastic.commits.snapshot import Snapshot
from rondel._elastic.generators import Generators
from rondel.common.exceptions import HostsUpdatedInterrupt
from rondel.torch.elastic import ElasticSampler, State, TorchState
from rondel.torch.elastic import state as handlers

pytestmark = pytest.mark.layouts("alone", "openmpi-5-shm", "openmpi-h1h2h1h2-auto", *layouts.LOOPS)
FIXTURE = pathlib.Path(__file__).parents[2] / "fixtures/elastic_state_1"


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """This host's state directory, which no other host uses."""
    folder = hvd.broadcast_object(tmp_path) / socket.gethostname()
    monkeypatch.setenv("RONDEL_STATE_DIR", str(folder))
    return folder / "commits/state-1"


def launch(state, work=lambda state: None):
    store._series = itertools.count(1)
    result = hvd.elastic.run(work)(state)
    hvd.barrier()
    return result


def on_each_host(action):
    if hvd.local_rank() == 0:
        action()
    hvd.barrier()


def trainer(run, dtype=torch.float64, reverse=False, **options):
    model = network(dtype=dtype).to(run.device)
    optimizer = torch.optim.AdamW(list(model.parameters())[:: -1 if reverse else 1], lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    return TorchState(model, run.wrap(model, optimizer, **options), schedule=schedule, step=0)


def until(run, end, commits=True, **options):
    def work(state):
        while state.step < end:
            run.steps(state.model, state.optimizer, [state.step], **options)
            state.schedule.step()
            state.step += 1
            if commits:
                state.commit()

    return work


@pytest.mark.parametrize("shard_at_first", [False, True])
def test_a_new_launch_goes_on_from_the_last_commit(like_one_process, disk, shard_at_first):
    def train(run):
        if not run.distributed:
            until(run, 6, commits=False)(state := trainer(run))
            return state.model
        on_each_host(lambda: shutil.rmtree(disk, ignore_errors=True))
        first = trainer(run, shard=shard_at_first)
        launch(first, lambda s: (until(run, 3)(s), until(run, 5, commits=False)(s)))
        if hvd.cross_size() > 1 or hvd.local_size() < hvd.size():
            on_each_host(lambda: hvd.rank() == 0 and shutil.rmtree(disk))
        launch(second := trainer(run, reverse=True), until(run, 6))
        return second.model

    like_one_process(train)


@pytest.mark.parametrize("shard", [False, True])
def test_master_weights_keep_their_bits(run, disk, shard):
    def make():
        torch.manual_seed(0)
        return trainer(run, torch.bfloat16, shard=shard, master_weights=True)

    until(run, 4, commits=False, dtype=torch.bfloat16)(undisturbed := make())
    launch(make(), until(run, 2, dtype=torch.bfloat16))
    launch(resumed := make(), until(run, 4, dtype=torch.bfloat16))
    expected, found = (s.optimizer.state_dict() for s in (undisturbed, resumed))
    for key in "state", "master_weights":
        torch.testing.assert_close(found[key], expected[key], rtol=0, atol=0)


def test_a_commit_with_master_weights_serves_a_sharded_optimizer_without(run, disk):
    options = {"dtype": torch.bfloat16}
    launch(trainer(run, master_weights=True, **options), until(run, 2, **options))
    launch(state := trainer(run, shard=True, **options), until(run, 3, **options))
    states = state.optimizer.state_dict()["state"].values()
    assert {(float(s["step"]), s["exp_avg"].dtype) for s in states} == {(3, torch.bfloat16)}


def test_a_parameters_state_may_be_a_bare_tensor():
    optimizer = torch.optim.SGD([weight := nn.Parameter(torch.zeros(3))], lr=1)
    optimizer.state[weight] = torch.ones(3)
    state = TorchState(optimizer=optimizer)
    optimizer.state[weight].add_(1)
    state.restore()
    assert optimizer.state[weight].tolist() == [1] * 3


@pytest.mark.parametrize("shard", [False, True])
def test_restore_goes_back_as_often_as_it_is_called(like_one_process, shard):
    def train(run):
        state = trainer(run, shard=shard)
        group = state.optimizer.param_groups[0]
        until(run, 2)(state)
        for _ in range(2 * run.distributed):
            until(run, 4, commits=False)(state)
            state.restore()
        assert state.step == 2 and group is state.optimizer.param_groups[0]
        until(run, 5)(state)
        return state.model

    like_one_process(train, shards=[False])


@pytest.mark.parametrize("shard", [False, True])
def test_format_1_opens(run, disk, shard):
    """Three ranks with a sharded optimizer stored it, after two steps on the data of rank 0."""
    on_each_host(lambda: shutil.copytree(FIXTURE, disk))
    state = fixture_state(run, shard)
    launch(state, until(run, 4, ranks=[0]))
    expected = fixture_state(plain := training.OneProcess(run.device), shard)
    until(plain, 4, commits=False, ranks=[0])(expected)
    torch.testing.assert_close(state.model.state_dict(), expected.model.state_dict())
    assert state.sampler.state_dict() == {"epoch": 2, "processed_num": 6}
    assert state.history["losses"].tolist() == [0.5, 0.25] and state.history["best"] == 3


def fixture_state(run, shard):
    model = network(4)
    for index, parameter in enumerate(model.parameters()):
        parameter.data = (torch.arange(parameter.numel()) + index).double().sin().view_as(parameter)
    optimizer = torch.optim.AdamW(model.to(run.device).parameters(), lr=0.01)
    others = {"sampler": ElasticSampler(range(20)), "history": None, "step": 0}
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    return TorchState(model, run.wrap(model, optimizer, shard=shard), schedule=schedule, **others)


def test_a_damaged_copy_gives_way_to_another_and_then_to_the_commit_before(disk, capfd):
    def damage(number):
        for path in disk.glob(f"commit-{number}-*"):
            data = bytearray(path.read_bytes())
            data[-9] ^= 1
            path.write_bytes(data)

    def count(state):
        for state.step in range(1, 6):
            state.weights += 1
            state.commit()

    def resumed():
        launch(state := TorchState(step=0, weights=torch.zeros(50_000)))
        assert state.weights.eq(state.step).all()
        return state.step

    launch(TorchState(step=0, weights=torch.zeros(50_000)), count)
    assert {path.name[:9] for path in disk.iterdir()} == {"commit-4-", "commit-5-"}
    if hvd.local_size() < hvd.size():
        on_each_host(lambda: hvd.rank() == 0 and damage(5))
        assert resumed() == 5
    on_each_host(lambda: damage(5))
    assert resumed() == 4
    assert hvd.rank() or "'weights' does not match its checksum" in capfd.readouterr().err
    on_each_host(lambda: damage(4))
    with pytest.raises(hvd.RondelError, match="commit 4 is not whole"):
        resumed()


@pytest.mark.several_ranks
@pytest.mark.parametrize("fault", ["flipped", "removed", "cut_off"])
def test_only_a_first_commit_that_never_counted_is_given_up(run, disk, monkeypatch, fault):
    def spoil():
        for path in disk.glob("commit-1-*.part-1-*"):
            path.write_bytes(b"?" + path.read_bytes()[1:]) if fault == "flipped" else path.unlink()

    mark = files.CommitFolder.mark
    with monkeypatch.context() as patch:
        if fault == "cut_off":  # The job is killed before it gets to take the mark away.
            patch.setattr(
                files.CommitFolder, "mark", lambda *a, is_pending: mark(*a, is_pending=True)
            )
        launch(trainer(run, shard=True), until(run, 1))
    on_each_host(spoil)
    before, state = sorted(disk.iterdir()), trainer(run, shard=True)
    if fault == "cut_off":
        launch(state)
        assert state.step == 0 and not list(disk.iterdir())
    else:
        with pytest.raises(hvd.RondelError, match="commit 1 is not whole"):
            launch(state)
        assert sorted(disk.iterdir()) == before


def test_a_commit_that_cannot_be_read_stays_until_a_later_one_counts(disk, monkeypatch):
    def count(state):
        for _ in range(2):
            state.step += 1
            state.commit()

    def refuse(*_):
        raise OSError(5, "Input/output error")

    launch(TorchState(step=0), count)
    mapped = files.mapped
    with monkeypatch.context() as patch:
        patch.setattr(files, "mapped", lambda p: refuse() if "commit-2-" in p else mapped(p))
        patch.setattr(files.CommitFolder, "write", refuse)
        launch(state := TorchState(step=0), TorchState.commit)
        assert state.step == 1
    launch(state := TorchState(step=0))
    assert state.step == 2


def test_a_job_that_has_lost_its_folder_to_another_commits_no_more(disk):
    def work(state):
        lock = disk.parent / files.RANKS_LOCK
        if hvd.rank() == 0:
            lock.write_text(json.dumps(json.loads(lock.read_text()) | {"job": "another"}))
        with pytest.raises(hvd.RondelError, match="another job is using the state directory"):
            state.commit()

    launch(TorchState(step=0), work)
    assert not list(disk.iterdir())


def test_the_second_host_holds_the_state_of_rank_0_and_not_its_own(disk, rank):
    def work(state):
        state.own = np.full(100_000, rank + 1)
        state.commit()

    launch(TorchState(own=None, alike=np.arange(100_000)), work)
    if hvd.local_size() < hvd.size():
        on_each_host(lambda: rank == 0 and shutil.rmtree(disk))
    launch(state := TorchState(own=None, alike=None))
    assert (state.own == 1).all() and (state.alike == np.arange(100_000)).all()


def test_a_commit_is_a_copy_of_its_moment(disk):
    def work(state):
        state.model.weight.data.fill_(1)
        state.commit()
        for value in range(2, 9):
            state.model.weight.data.fill_(value)
            state.save()

    launch(TorchState(nn.Linear(1000, 1000)), work)
    launch(state := TorchState(nn.Linear(1000, 1000)))
    assert state.model.weight.eq(1).all()


class Phase(enum.Enum):
    WARM = 1
    COLD = 2


class Counting(nn.Conv2d):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


@pytest.mark.gpu(None, "cuda")
def test_every_kind_of_value_is_synced_and_stored(disk, rank):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(Counting(2, 3, 3), nn.BatchNorm2d(3))
        model.to(memory_format=torch.channels_last)[0].calls = seed
        shared = torch.randn(3, 4).t()
        values = {
            "temperature": nn.Parameter(torch.randn(())),
            "generator": torch.Generator().manual_seed(seed),
            "scaler": torch.amp.GradScaler("cpu", init_scale=2.0 + seed),
            "phase": Phase(1 + bool(seed)),
            "tensors": [shared, shared, shared.bool(), shared.bfloat16(), shared.to_sparse()],
            "more": [torch.empty(0, 2), torch.randn(3, dtype=torch.cfloat).conj()],
            "recent": collections.deque([seed, np.float32(seed), np.full((2, 2), seed).T], 5),
        }
        return TorchState(model, **values), values

    def check(state, given):
        expected, _ = make(0)
        assert state.temperature is given["temperature"] and state.phase is Phase.WARM
        assert state.tensors[0] is state.tensors[1] and state.model[0].calls == 0
        assert state.scaler.get_scale() == 2 and state.generator.initial_seed() == rank
        for name in "temperature", "tensors", "more", "recent":
            torch.testing.assert_close(getattr(state, name), getattr(expected, name))
        torch.testing.assert_close(state.model[0].weight, expected.model[0].weight)

    state, given = make(rank)
    launch(state, TorchState.commit)
    check(state, given)
    state, given = make(7)
    launch(state)
    check(state, given)


def test_a_users_own_state_and_handler_survive_a_launch(disk, monkeypatch):
    class Mine(State):
        def __init__(self, model, totals):
            self.model, self.totals, self.kept, self.step = model, totals, {}, 0
            self.place = hvd.rank()
            super().__init__(hvd.broadcast_object, hvd.rank)

        def save(self):
            self.weights = [p.detach().clone() for p in self.model.parameters()]
            self.kept["step"] = self.step

        def restore(self):
            self.step = self.kept["step"]
            for parameter, value in zip(self.model.parameters(), self.weights, strict=True):
                parameter.data.copy_(value)

        def sync(self):
            pass

    class RandomHandler(handlers.StateHandler):
        def save(self):
            self.saved = self.value.getstate()

        def restore(self):
            self.value.setstate(self.saved)

        def sync(self):
            self.value.setstate(hvd.broadcast_object(self.value.getstate()))

    def work(state):
        state.step, state.totals[0] = 7, 3
        state.model.bias.data.fill_(5)
        state.commit()

    launch(Mine(nn.Linear(2, 2), torch.zeros(2)), work)
    launch(state := Mine(model := nn.Linear(2, 2), totals := torch.zeros(2)))
    assert state.step == 7 and model.bias.eq(5).all() and totals.tolist() == [3, 0]
    assert state.place == hvd.rank()

    on_each_host(lambda: shutil.rmtree(disk))
    monkeypatch.setattr(handlers, "_registry", handlers.get_handler_registry())
    handlers.set_handler_registry(
        [*handlers.get_handler_registry(), (random.Random, RandomHandler)]
    )
    launch(TorchState(draw=random.Random(hvd.rank())), TorchState.commit)
    launch(TorchState(draw=(draw := random.Random(99))))
    assert draw.random() == random.Random(0).random()


def test_the_order_is_restore_callbacks_sync(disk):
    calls = []

    def make():
        state = TorchState(step=0)
        state.sync, state.reset = lambda: calls.append("sync"), lambda: calls.append("reset")
        state.register_reset_callbacks([lambda: calls.append(state.step)])
        return state

    def work(state):
        calls.append("work")
        state.step += 1
        if state.step == 1:
            state.commit()
        elif len(calls) == 6:
            raise hvd.HorovodInternalError("on every rank")
        elif len(calls) == 10:
            raise HostsUpdatedInterrupt(skip_sync=True)

    launch(make(), work)
    launch(make(), work)
    relaunch = ["reset", 1, "sync", "work"]
    assert calls == ["sync", "work", *relaunch, *relaunch, "reset", 2, "work"]


def test_what_does_not_fit_is_named_and_the_commit_stays(disk):
    launch(TorchState(nn.Linear(2, 2), step=3), TorchState.commit)
    with pytest.raises(ValueError, match=r"(?s)does not fit.*'model'.*size mismatch"):
        launch(TorchState(nn.Linear(2, 3), step=0))
    with pytest.raises(TypeError, match="'batches' cannot be part of the state"):
        TorchState(batches=(x for x in ()))
    with pytest.raises(ValueError, match="'commit' is one of the state's own names"):
        TorchState(commit=1)
    with pytest.raises(TypeError, match="must be a State"):
        hvd.elastic.run(print)({})
    launch(state := TorchState(nn.Linear(2, 2), step=0, new=1))
    assert (state.step, state.new) == (3, 1)


@pytest.mark.layouts("alone")
@pytest.mark.parametrize("seed", range(25))
def test_the_sampler_skips_and_repeats_nothing_across_resizes(seed, monkeypatch):
    draw = random.Random(seed)
    length, committed, seen = draw.randint(1, 90), {"epoch": 3, "processed_num": 0}, []
    while committed["processed_num"] < length:
        size, batch, steps, samplers = (
            draw.randint(1, 7),
            draw.randint(1, 4),
            draw.randint(0, 3),
            [],
        )
        for rank in range(size):
            monkeypatch.setattr("rondel._runtime.world.size", lambda size=size: size)
            monkeypatch.setattr("rondel._runtime.world.rank", lambda rank=rank: rank)
            samplers.append(sampler := ElasticSampler(range(length), seed=seed))
            sampler.load_state_dict(committed)
            handlers.SamplerStateHandler(sampler).restore()
            next(iter(sampler))  # as to find a batch's shape
            sampler.set_epoch(3)
        shares = [list(sampler) for sampler in samplers]
        assert {len(share) for share in shares} == {len(samplers[0])}
        seen += itertools.chain(*zip(*(share[: steps * batch] for share in shares), strict=True))
        for step in range(steps):
            samplers[0].record_batch(step, batch)
        committed = samplers[0].state_dict()
    random.Random(seed + 3).shuffle(order := list(range(length)))
    assert seen[:length] == order and len(seen) < length + size
    samplers[0].set_epoch(3)  # at the end of an epoch, as Horovod's docs have it
    assert samplers[0].processed_num == 0


def test_sync_gives_every_rank_the_weights_of_rank_0(rank):
    torch.manual_seed(rank)
    model = network()
    state = TorchState(model, torch.optim.SGD(model.parameters(), lr=1 + rank), epoch=10 + rank)
    state.sync()
    peers.assert_same_bits(*model.parameters())
    state.epoch += 1
    state.restore()
    assert state.epoch == 10


def test_values_that_come_after_the_state_is_made(disk, capfd):
    def work(state):
        state.best, state.forgotten = nn.Linear(1, 1), 1
        state.commit()
        with pytest.raises(TypeError, match="cut off from the model"):
            state.optimizer = torch.optim.SGD(state.best.parameters())

    launch(TorchState(best=None), work)
    assert hvd.rank() or "state.forgotten is not committed" in capfd.readouterr().err
    launch(state := TorchState(best=None))
    assert isinstance(state.best, nn.Linear)


@pytest.mark.several_ranks
@pytest.mark.parametrize(
    "options",
    [
        {"compression": hvd.Compression.power_sgd(1)},
        {"compression": hvd.Compression.sign(), "shard": True},
        {"averaging": hvd.Averaging.diloco(2)},
        {"overlap_forward": True},
    ],
    ids=lambda options: " ".join(options),
)
def test_the_options_for_slow_links_go_on_as_if_undisturbed(run, disk, options):
    """But replicas that are apart go on from their mean, and with the inner state of rank 0."""

    def make():
        torch.manual_seed(0)
        return trainer(run, **options)

    until(run, 3, commits=False)(undisturbed := make())
    undisturbed.optimizer.average_weights()
    hvd.broadcast_optimizer_state(undisturbed.optimizer, 0)
    until(run, 6, commits=False)(undisturbed)
    launch(make(), until(run, 3))
    launch(resumed := make(), until(run, 6))
    weights = (state.model.state_dict() for state in (resumed, undisturbed))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-12)


GENERATORS = {
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda g: torch.rand(1, generator=g, device="cpu").item(),
    ),
    "numpy": (np.random.default_rng, lambda g: g.random()),
    "random": (random.Random, lambda g: g.random()),
}


@pytest.mark.parametrize("kind", GENERATORS)
def test_each_rank_keeps_its_own_generator(disk, rank, kind):
    make, draw = GENERATORS[kind]
    expected = make(rank)

    def work(state):
        for _ in range(1 + rank):
            assert draw(state.noise) == draw(expected)
        state.sync()
        state.commit()
        draw(state.noise)
        state.restore()

    for _ in range(3):
        launch(TorchState(noise=make(rank)), work)


@pytest.mark.several_ranks
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_new_rank_follows_the_first_only_if_they_began_alike(rank, is_shared):
    generators, first = Generators(), random.Random(0)
    digest = Generators()
    digest.add("noise", Snapshot.of(first))
    generators.add("noise", Snapshot.of(random.Random(0 if is_shared else rank)))
    first.random()
    stored = Snapshot.of((digest._first["noise"][1], [tuple(Snapshot.of(first))]))
    chosen = generators.of_this_rank({"noise": Snapshot.of(first), "noise.ranks": stored})
    expected = first if is_shared or rank == 0 else random.Random(rank)
    assert chosen["noise"].load().random() == expected.random()
