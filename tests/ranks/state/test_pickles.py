"""Pickles that hold Rondel's objects open in every later release. See fixtures/write_pickles.py."""

import importlib
import io
import pickletools
import zipfile
from inspect import unwrap
from pathlib import Path

import pytest
import torch
from harness import peers
from torch import nn

import rondel
import rondel.torch as hvd

FOLDER = Path(__file__).parents[2] / "fixtures/pickles_1"

pytestmark = [pytest.mark.layouts("openmpi-2-shm"), pytest.mark.gpu(None)]


def load(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


def train(model, rank, steps=3, **options):
    optimizer = hvd.distribute(model, torch.optim.SGD(model.parameters(), 0.1, 0.9), **options)
    inputs = torch.randn(4, 3, generator=torch.Generator().manual_seed(rank))
    for _ in range(steps):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    optimizer.average_weights()
    optimizer.close()
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("name", ["model", "overlapped_model"])
def test_a_model_with_sync_batch_norm_gives_its_outputs_and_trains_on(name, rank):
    stored = load(name)
    model = stored["model"]
    assert type(model[1]) is hvd.SyncBatchNorm
    assert model[1].process_set is hvd.global_process_set
    torch.testing.assert_close(model(load("model")["inputs"]), stored["outputs"])
    train(model.train(), rank)
    peers.assert_same_bits(model[1].running_mean)


def test_a_layer_finds_its_process_set(added):
    first = added([0])
    assert load("process_set_model").process_set.process_set_id == first.process_set_id


@pytest.mark.parametrize("name", ["optimizer", "sharded_optimizer", "deferring_optimizer"])
def test_an_optimizer_is_the_plain_one_with_its_whole_state(name):
    stored = load(name)
    assert type(stored["optimizer"]) is torch.optim.AdamW
    found = stored["optimizer"].state_dict()["state"]
    assert found and all(state["step"] == 3 for state in found.values())
    torch.testing.assert_close(found, stored["state"]["state"], rtol=0, atol=0)


def test_samplers_keep_their_order():
    stored = load("sampler")
    assert type(stored["sampler"]) is hvd.ShardSampler
    assert (stored["sampler"].epoch, list(stored["sampler"])) == (2, stored["order"])
    stored["sampler"].load_state_dict(stored["sampler"].state_dict(len(stored["order"])))
    elastic = load("elastic_sampler")
    assert elastic["sampler"].processed_num == 4
    assert len(list(elastic["sampler"])) == len(elastic["order"])


def test_options_train_as_new_ones_do(rank):
    options, compression, averaging = load("options"), hvd.Compression, hvd.Averaging
    assert options["ops"] == [hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product]
    assert options["sets"][0] is hvd.global_process_set
    assert options["casts"] == [compression.none, compression.fp16, compression.bf16]
    assert [type(error).__name__ for error in options["errors"]] == [
        "PeerError",
        "MismatchError",
        "HostsUpdatedInterrupt",
    ]
    assert options["monitor"].variance > 0
    compressors = [compression.int8(), compression.sign(), compression.qsgd()]
    compressors += [compression.terngrad(), compression.top_k(0.25), compression.dgc(0.25)]
    compressors += [compression.random_k(0.25), compression.power_sgd(2)]
    averagings = [averaging.local_sgd(2), averaging.diloco(2), averaging.sma(0.25)]
    pairs = [
        *(("compression", *both) for both in zip(options["compressors"], compressors, strict=True)),
        *(
            ("averaging", *both)
            for both in zip(options["averagings"], [*averagings, averaging.pairs()], strict=True)
        ),
        ("monitor", options["monitor"], hvd.GradientMonitor(4)),
    ]
    for keyword, *values in pairs:
        weights = []
        for value in values:
            torch.manual_seed(0)
            weights.append(train(nn.Linear(3, 64), rank, **{keyword: value}))
        assert torch.equal(*weights), values


def test_every_public_class_and_function_is_found():
    names = load("names")
    assert len(names) > 100
    for path, value in names.items():
        module, _, name = path.rpartition(".")
        found = getattr(importlib.import_module(module), name)
        # Both packages had the same function, to which torch's now adds a derivative.
        was_shared = module == "rondel.torch" and value is getattr(rondel, name, None)
        assert unwrap(value) is unwrap(found) if was_shared else value is found, path


@pytest.mark.parametrize("path", sorted(FOLDER.iterdir()), ids=lambda path: path.stem)
def test_a_new_pickle_names_no_private_module(path):
    torch.save(load(path.stem), file := io.BytesIO())
    pickled = zipfile.ZipFile(file).read("archive/data.pkl")
    names = {name for op, name, _ in pickletools.genops(pickled) if op.name == "GLOBAL"}
    assert not [name for name in names if name.startswith("rondel") and "._" in name]
