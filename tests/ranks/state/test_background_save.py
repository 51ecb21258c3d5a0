"""`save_checkpoint(background=True)`. A gate holds the threads back while training goes on."""

import argparse
import copy
import os
import threading

import pytest
import torch
from harness import peers
from harness.layouts import LOOPS
from harness.training import network
from torch import optim

import rondel.torch as hvd
from rondel._storage.checkpoint import folder as folders
from rondel._storage.checkpoint import index

pytestmark = pytest.mark.layouts("alone", "torchrun-h1h1h2-auto", *LOOPS)


@pytest.fixture
def gate(monkeypatch):
    """Files of a save wait for this event, and then meet its `error`, if this rank has set one."""
    event, write = threading.Event(), folders.write
    event.error = None

    def held(path, fill):
        if threading.current_thread() is not threading.main_thread():
            assert event.wait(60)
            if event.error:
                raise event.error
        write(path, fill)

    monkeypatch.setattr(folders, "write", held)
    yield event
    event.set()


def trained(run, **options):
    model = network()
    optimizer = run.wrap(model, optim.Adam(model.parameters()), **options)
    run.steps(model, optimizer, [0])
    return model, optimizer


@pytest.mark.parametrize("shard", [0, 1])
def test_it_saves_the_values_at_the_call_while_training_goes_on(run, folder, gate, shard):
    model, optimizer = trained(run, shard=shard)
    expected = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
    extra = {"losses": [1.0], "best": torch.ones(2)}
    handle = hvd.save_checkpoint(folder, model, optimizer, extra, background=True)
    run.steps(model, optimizer, [1, 2])
    extra["losses"].append(2.0), extra["best"].zero_(), optimizer.param_groups[0].update(lr=9)
    assert not handle.done() and index.read(folder).save is None
    peers.meet()
    gate.set()
    assert peers.wait_until(handle.done), "the save counts with no further call"
    assert index.read(folder).save is not None
    handle.wait()
    extra = hvd.load_checkpoint(folder, model, optimizer)
    found = [model.state_dict(), optimizer.state_dict()["state"]]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert (extra["losses"], extra["best"].tolist()) == ([1.0], [1, 1])
    assert optimizer.param_groups[0]["lr"] == 1e-3


def test_the_next_save_or_load_waits(run, folder, gate):
    pair = trained(run, shard=1)
    threading.Timer(0.3, gate.set).start()
    for step in range(3):
        hvd.save_checkpoint(folder, *pair, step, background=True)
    assert hvd.load_checkpoint(folder, *pair) == 2
    assert len(os.listdir(folder)) == 2


@pytest.mark.parametrize("call", ["wait", "save", "load", "load_weights", "shutdown"])
def test_a_failure_is_raised_on_all_ranks_by(run, folder, gate, rank, size, request, call):
    if call == "shutdown":
        request.getfixturevalue("restart")
    pair = trained(run, shard=1)
    hvd.save_checkpoint(folder, *pair, "earlier")
    before = sorted(folder.rglob("*.pt"))
    gate.error = OSError("No space left") if rank == size - 1 else None
    handle = hvd.save_checkpoint(folder, *pair, "later", background=True)
    gate.set()
    calls = {
        "wait": handle.wait,
        "save": lambda: hvd.save_checkpoint(folder, *pair, "last"),
        "load": lambda: hvd.load_checkpoint(folder, *pair),
        "load_weights": lambda: hvd.load_weights(folder, pair[0]),
        "shutdown": hvd.shutdown,
    }
    for action in calls[call], handle.wait:
        with pytest.raises(hvd.RondelError, match=r"background has failed.*No space left"):
            action()
    hvd.init()
    model = network()
    assert hvd.load_checkpoint(folder, model, optim.Adam(model.parameters())) == "earlier"
    assert sorted(folder.rglob("*.pt")) == before


def test_an_extra_that_could_not_be_loaded_is_a_failure(run, folder):
    handle = hvd.save_checkpoint(folder, *trained(run), argparse.Namespace(), background=True)
    with pytest.raises(hvd.RondelError, match=r"not argparse\.Namespace"):
        handle.wait()
    assert not os.listdir(folder)


@pytest.mark.several_ranks
def test_a_process_set_saves_by_itself(run, folder, added, rank, size):
    ranks = added([size - 2, size - 1])
    if ranks.included():
        pair = trained(run, shard=1, process_set=ranks)
        hvd.save_checkpoint(folder, *pair, rank, background=True).wait()
        assert hvd.load_checkpoint(folder, *pair) == size - 2
    peers.meet()
