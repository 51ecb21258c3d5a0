"""`save_checkpoint` and `load_checkpoint`, which gather nothing."""

import argparse
import copy
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from harness import peers
from harness.layouts import LOOPS
from harness.training import network
from torch import nn, optim

import rondel.torch as hvd

pytestmark = [pytest.mark.layouts(*LOOPS), pytest.mark.several_ranks]

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def folder(tmp_path):
    return peers.gather(tmp_path)[0] / "a folder"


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
        change = {"version": 2} if fault == "newer" else {"save": "../.."}
        index.write_text(json.dumps(json.loads(index.read_text()) | change))
    elif rank == 0 and fault == "none":
        shutil.rmtree(folder)
    peers.meet()
    weights = copy.deepcopy(model.state_dict())
    text = {
        "truncated": "rank-1.pt is damaged",
        "newer": "version 2",
        "path": "no save",
        "other_model": r"0.weight has the shape \[17, 6\], but \[16, 6\]",
        "other_kind": "of Adam, not of SGD",
        "none": "no checkpoint in",
    }[fault]
    with pytest.raises(FileNotFoundError if fault == "none" else hvd.RondelError, match=text):
        hvd.load_checkpoint(folder, model, optimizer)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("source", ["checkpoint_1", "master_weights_1.pt"])
def test_the_stored_formats_load(run, source, device):
    """Three ranks made both, by one step of SGD whose gradient was 1 more than each weight."""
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
