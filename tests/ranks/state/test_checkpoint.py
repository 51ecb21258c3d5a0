"""`save_checkpoint` and `load_checkpoint`, which gather nothing."""

import argparse
import contextlib
import copy
import errno
import fcntl
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from harness import peers
from harness.layouts import LOOPS
from harness.peers import on_first
from harness.training import network
from torch import nn, optim

import rondel.torch as hvd
from rondel._runtime import world
from rondel._storage.checkpoint import checksums
from rondel._storage.checkpoint import folder as folders
from rondel._storage.lock import Lock

pytestmark = [pytest.mark.layouts(*LOOPS), pytest.mark.several_ranks]

FIXTURES = Path(__file__).parents[2] / "fixtures"


def trained(run, width=16, **options):
    model = network(width)
    optimizer = run.wrap(model, optim.Adam(model.parameters()), **options)
    run.steps(model, optimizer)
    return model, optimizer


@pytest.mark.parametrize("target", ["sharded", "whole", "fewer", "plain", "closed"])
@pytest.mark.parametrize("shard", [True, False])
def test_it_loads_in_any_form(run, folder, counted, added, rank, shard, target):
    model, optimizer = trained(run, 200, shard=shard)
    with counted() as counts:
        hvd.save_checkpoint(folder, model, optimizer, {"step": 4 + rank})
    assert counts["sent"] < model[2].weight.nbytes / 10
    weights, state = model.state_dict(), optimizer.state_dict()

    other = network(200)
    loaded = optim.Adam(other.parameters(), lr=5)
    if target != "plain":
        ranks = added([0, 1] if target == "fewer" else range(hvd.size()))
        run.wrap(other, loaded, shard=target != "whole", process_set=ranks)
    if target == "closed":
        loaded.close()
    assert hvd.load_checkpoint(folder, other, loaded) == {"step": 4}
    torch.testing.assert_close(other.state_dict(), weights, rtol=0, atol=0)
    torch.testing.assert_close(loaded.state_dict()["state"], state["state"], rtol=0, atol=0)
    assert loaded.state_dict()["param_groups"] == state["param_groups"]
    peers.meet()


def test_training_goes_on_as_one_processs_does(like_one_process, folder):
    def train(run):
        model = nn.Sequential(network(), nn.Linear(6, 6).double().requires_grad_(False))
        optimizer = run.wrap(model, optim.Adam(model.parameters()))
        for steps in (range(3), range(3, 6)):
            run.steps(model, optimizer, steps)
            if run.distributed:
                hvd.save_checkpoint(folder, model, optimizer)
                optimizer = run.wrap(model, optim.Adam(model.parameters()))
                hvd.load_checkpoint(folder, model, optimizer)
        return model

    like_one_process(train)
    assert len(list(folder.iterdir())) == 2, "the index, and only the last save"


@pytest.mark.parametrize("fault", ["full_disk", "bad_extra", "unshared_folder"])
def test_a_save_that_fails_leaves_the_earlier_one(run, folder, rank, monkeypatch, fault):
    model, optimizer = trained(run, shard=True)
    hvd.save_checkpoint(folder, model, optimizer, "earlier")
    before, target, extra = sorted(folder.rglob("*")), folder, None

    def refuse(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        if fault == "bad_extra":
            extra, text = argparse.Namespace(), "not argparse.Namespace"
        elif fault == "full_disk":
            patch.setattr(os, "fsync", refuse if rank == 1 else os.fsync)
            text = "on rank 1, .*No space left"
        else:
            target, text = folder.with_name("own") if rank == 1 else folder, "all hosts share"
        with pytest.raises(hvd.RondelError, match=text):
            hvd.save_checkpoint(target, model, optimizer, extra)
    assert hvd.load_checkpoint(folder, model, optimizer) == "earlier"
    assert sorted(folder.rglob("*")) == before


@pytest.mark.parametrize(
    "fault", ["truncated", "newer", "path", "other_model", "other_kind", "none"]
)
def test_a_load_that_fails_names_the_cause_and_changes_nothing(run, folder, rank, fault):
    hvd.save_checkpoint(folder, *trained(run, shard=True))
    model, optimizer = trained(run, 17 if fault == "other_model" else 16, shard=True)
    if fault == "other_kind":
        optimizer = run.wrap(model, optim.SGD(model.parameters()), shard=True)
    index = folder / "checkpoint.json"
    if rank == 0 and fault == "truncated":
        os.truncate(next(folder.glob("*/rank-1.pt")), 500)
    elif rank == 0 and fault in ("newer", "path"):
        change = {"version": 4} if fault == "newer" else {"save": "../.."}
        index.write_text(json.dumps(json.loads(index.read_text()) | change))
    elif rank == 0 and fault == "none":
        shutil.rmtree(folder)
    peers.meet()
    weights = copy.deepcopy(model.state_dict())
    text = {
        "truncated": "rank-1.pt is damaged",
        "newer": "version 4",
        "path": "no save",
        "other_model": r"0.weight has the shape \[17, 6\], but \[16, 6\]",
        "other_kind": "of Adam, not of SGD",
        "none": "no checkpoint in",
    }[fault]
    with pytest.raises(FileNotFoundError if fault == "none" else hvd.RondelError, match=text):
        hvd.load_checkpoint(folder, model, optimizer)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def damaged(sound, draw):
    place = draw.randrange(len(sound))
    flipped = sound[:place] + bytes([sound[place] ^ 1 << draw.randrange(8)]) + sound[place + 1 :]
    return draw.choice([flipped] * 4 + [sound[:place], sound + draw.choice([b"\0", b" "])])


@pytest.mark.parametrize("tries", [4, pytest.param(150, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("shard", [True, False])
def test_damage_anywhere_is_found_on_every_rank(run, folder, monkeypatch, shard, tries):
    monkeypatch.setattr(checksums, "BLOCK", 4096)
    options = {"shard": shard, "compression": hvd.Compression.sign()}
    hvd.save_checkpoint(folder, *trained(run, 32, **options))
    model, optimizer = trained(run, 32, **options)
    weights, draw = copy.deepcopy(model.state_dict()), random.Random(tries)
    paths = sorted(path for path in folder.rglob("*") if path.suffix)
    assert len(paths) == 3 + hvd.size() + (hvd.size() if shard else 1)
    for path, sound in [(path, path.read_bytes()) for path in paths]:
        for data in [damaged(sound, draw) for _ in range(tries)]:
            on_first(lambda path=path, data=data: path.write_bytes(data))
            with pytest.raises(hvd.RondelError, match=f"{path.name}.* damaged"):
                hvd.load_checkpoint(folder, model, optimizer)
        on_first(lambda path=path, sound=sound: path.write_bytes(sound))
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    hvd.load_checkpoint(folder, model, optimizer)


@pytest.mark.parametrize("version", [1, 2])
def test_a_flipped_weight_is_found_in_a_ranks_own_copy(run, tmp_path, rank, version):
    own = shutil.copytree(FIXTURES / f"checkpoint_{version}", tmp_path / f"copy-{rank}")
    model = nn.Linear(2, 9, bias=False).bfloat16()
    if rank == 1:
        path = next(own.glob("*/common.pt"))
        weight = torch.load(path)["model"]["weight"].view(torch.uint8).numpy().tobytes()
        path.write_bytes(path.read_bytes().replace(weight, weight[:-1] + b"\1"))
    with pytest.raises(hvd.RondelError, match=r"on rank 1, .*common.pt is damaged"):
        hvd.load_checkpoint(own, model, optim.SGD(model.parameters()))


@pytest.mark.thorough
def test_no_damage_to_format_1_loads_as_other_values(folder):
    def load():
        model = nn.Linear(2, 9, bias=False).bfloat16()
        optimizer = optim.SGD(model.parameters())
        extra = hvd.load_checkpoint(folder, model, optimizer)
        return extra, model.state_dict(), optimizer.state_dict()["state"]

    on_first(lambda: shutil.copytree(FIXTURES / "checkpoint_1", folder))
    expected, draw = load(), random.Random(1)
    for path, sound in [(path, path.read_bytes()) for path in sorted(folder.glob("*/*.pt"))]:
        for data in [damaged(sound, draw) for _ in range(150)]:
            on_first(lambda path=path, data=data: path.write_bytes(data))
            with contextlib.suppress(hvd.RondelError):
                torch.testing.assert_close(load(), expected, rtol=0, atol=0)
        on_first(lambda path=path, sound=sound: path.write_bytes(sound))


@pytest.mark.parametrize("fault", ["missing", "empty"])
def test_saves_without_an_index_are_damaged_and_stay(run, folder, fault):
    pair, index = trained(run, shard=True), folder / "checkpoint.json"
    hvd.save_checkpoint(folder, *pair, "earlier")
    (earlier,) = folder.glob("save-*")
    on_first(index.unlink if fault == "missing" else lambda: index.write_text(""))
    with pytest.raises(hvd.RondelError, match=f"is damaged.*Copy {earlier}"):
        hvd.load_checkpoint(folder, *pair)
    for extra in "later", "last":
        hvd.save_checkpoint(folder, *pair, extra)
    assert hvd.load_checkpoint(folder, *pair) == "last"
    assert len(list(folder.glob("save-*"))) == 2
    on_first(lambda: shutil.copy(earlier / index.name, index))
    assert hvd.load_checkpoint(folder, *pair) == "earlier"


def test_a_save_under_way_refuses_another_and_is_no_checkpoint_yet(run, folder):
    pair, other = trained(run, shard=True), folders.Replacement(folder)
    on_first(lambda: (other.begin(), other.save.mkdir()))
    with pytest.raises(hvd.RondelError, match=r"another job is saving there: process \d+ on"):
        hvd.save_checkpoint(folder, *pair)
    assert list(folder.glob("save-*")) == [peers.gather(other.save)[0]]
    on_first(other.close)
    with pytest.raises(FileNotFoundError):
        hvd.load_checkpoint(folder, *pair)
    hvd.save_checkpoint(folder, *pair)
    assert len(list(folder.iterdir())) == 2
    on_first(lambda: ((lock := Lock(folder / "lock")).acquire(), lock.release()))


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_save_by_another_job_does_not_hurt_a_load(run, folder, rank, monkeypatch, has_locks):
    pair, later = trained(run, shard=True), folder.with_name("later")
    hvd.save_checkpoint(folder, *pair, "earlier")
    hvd.save_checkpoint(later, *pair, "later")
    check, sources = checksums.check, list(later.glob("save-*"))

    def save_meanwhile():
        with contextlib.closing(folders.Replacement(folder, world.current().job)) as other:
            other.begin()
            shutil.copytree(sources[0], other.save)
            other.commit({path.name: checksums.of_file(path) for path in other.save.glob("*.pt")})
            other.remove_earlier()

    def disturbed(*arguments):
        monkeypatch.setattr(checksums, "check", check)
        on_first(save_meanwhile)
        check(*arguments)

    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(checksums, "check", disturbed)
    monkeypatch.setattr(fcntl, "flock", fcntl.flock if has_locks else refuse)
    assert hvd.load_checkpoint(folder, *pair) == ("earlier" if has_locks else "later")
    hvd.save_checkpoint(folder, *pair)
    assert len(list(folder.iterdir())) == 2


def test_a_full_disk_is_named_with_the_file(run, folder, rank, monkeypatch):
    pair, opened = trained(run, 200, shard=True), Path.open

    def on_full_disk(path, mode="r", *arguments, **options):
        is_full = (path.name, mode) == ("rank-1.pt", "wb")
        return opened(Path("/dev/full") if is_full else path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", on_full_disk)
    with pytest.raises(hvd.RondelError, match=r"on rank 1, .*rank-1.pt: No space left on device"):
        hvd.save_checkpoint(folder, *pair)
    assert not list(folder.iterdir())


def test_large_state_loads_as_a_copy_in_its_memory_format(folder):
    torch.manual_seed(0)
    model = nn.Conv2d(512, 256, 3).to(memory_format=torch.channels_last)
    saved, loaded = (optim.SGD(model.parameters(), momentum=0.9) for _ in range(2))
    expected = torch.arange(float(model.weight.numel())).view_as(model.weight)
    saved.state[model.weight]["momentum_buffer"] = torch.empty_like(model.weight).copy_(expected)
    hvd.save_checkpoint(folder, model, saved)
    hvd.load_checkpoint(folder, model, loaded)
    found = loaded.state[model.weight]["momentum_buffer"]
    assert torch.equal(found, expected) and found.stride() == model.weight.stride()
    assert str(folder) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("source", ["checkpoint_1", "checkpoint_2", "master_weights_1.pt"])
def test_the_stored_formats_load(run, source, device):
    """Three ranks made each, by one step of SGD whose gradient was 1 more than each weight."""
    model = nn.Linear(2, 9, bias=False).bfloat16()
    optimizer = optim.SGD(model.parameters())
    run.wrap(model, optimizer, shard=True, master_weights=True)
    start = torch.arange(18.0).view(9, 2)
    expected = start - (start + 1) / 1024
    if source.endswith(".pt"):
        optimizer.load_state_dict(torch.load(FIXTURES / source))
    else:
        assert hvd.load_checkpoint(FIXTURES / source, model, optimizer) == {"step": 1}
        assert torch.equal(model.weight, expected.bfloat16())
    saved = optimizer.state_dict()
    assert torch.equal(saved["master_weights"]["values"][0], expected)
    assert torch.equal(saved["state"][0]["momentum_buffer"], start + 1)
    assert saved["param_groups"][0]["lr"] == 1 / 1024
