"""`export_weights` and `load_weights`, against the safetensors library and plain modules."""

import copy
import json
import os

import pytest
import safetensors.torch
import torch
from harness import peers
from harness.peers import on_first
from harness.stage3 import weights_of
from torch import nn, optim

import rondel.torch as hvd
from rondel.torch._state import stored

pytestmark = pytest.mark.layouts("alone", "openmpi-2-shm", "mpich-h1h1h2-auto")

FORMS = ["plain", "fsdp", "columns"]


class Tied(nn.Module):
    """It has a tie, a tensor with fewer rows than ranks, and buffers of several dtypes."""

    base_model_prefix = "body"

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Embedding(37, 6), nn.Linear(6, 1), nn.BatchNorm1d(7))
        self.head = nn.Linear(6, 37, bias=False)
        self.head.weight = self.body[0].weight
        self.register_buffer("mask", torch.rand(3) < 0.5)
        self.body[2].running_mean.normal_()
        self.body[2].num_batches_tracked += seed


def in_form(model, form):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard

    if form == "plain":
        return model
    if hvd.size() == 1:
        pytest.skip("one rank has nothing to cut")

    def by_columns(parameter):
        return Shard(1) if parameter.dim() == 2 and parameter.shape[1] % hvd.size() == 0 else None

    return fully_shard(model, shard_placement_fn=by_columns if form == "columns" else None)


def assert_equal(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch, torch_group):
    monkeypatch.setattr(stored, "BUFFER", 96)


@pytest.mark.parametrize("form", FORMS)
def test_the_library_opens_an_export(folder, form):
    expected, model = Tied(1), in_form(Tied(1), form)
    hvd.export_weights(folder / "tied.safetensors", model)
    found = safetensors.torch.load_file(folder / "tied.safetensors")
    assert_equal(found, {n: t for n, t in expected.state_dict().items() if n != "head.weight"})
    safetensors.torch.load_model(other := Tied(2), folder / "tied.safetensors")
    assert_equal(other.state_dict(), expected.state_dict())
    assert os.listdir(folder) == ["tied.safetensors"]


@pytest.mark.parametrize("source", ["file", "folder", "index", "export", "checkpoint"])
@pytest.mark.parametrize("form", FORMS)
def test_weights_load_from(folder, form, source):
    expected, path = Tied(1), folder
    weights = {n: t for n, t in expected.state_dict().items() if n != "head.weight"}
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(weights)}

    def write():
        folder.mkdir()
        if source == "file":
            return safetensors.torch.save_model(expected, folder / "any name")
        for file in set(files.values()):
            part = {name: weights[name] for name in weights if files[name] == file}
            safetensors.torch.save_file(part, folder / file)
        if source == "index":
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
            safetensors.torch.save_file(weights, folder / "consolidated.safetensors")

    if source in ("export", "checkpoint"):
        saved = in_form(Tied(1), FORMS[FORMS.index(form) - 1] if hvd.size() > 1 else form)
    if source == "export":
        hvd.export_weights(path, saved)
    elif source == "checkpoint":
        hvd.save_checkpoint(path, saved, optim.SGD(saved.parameters()))
    else:
        on_first(write)
    model = in_form(Tied(2), form)
    assert hvd.load_weights(folder / "any name" if source == "file" else path, model) == ([], [])
    assert_equal(weights_of(model), expected.state_dict())
    assert model.head.weight is model.body[0].weight


@pytest.mark.several_ranks
def test_a_rank_reads_only_its_rows(folder, size, monkeypatch):
    expected, sizes, read = nn.Linear(50, 60, bias=False), [], os.preadv
    hvd.export_weights(folder, expected)
    model = in_form(nn.Linear(50, 60, bias=False, device="meta"), "fsdp").to_empty(device="cpu")
    monkeypatch.setattr(os, "preadv", lambda *given: sizes.append(read(*given)) or sizes[-1])
    hvd.load_weights(folder, model)
    assert sum(sizes) == expected.weight.nbytes // size
    assert torch.equal(model.weight.full_tensor(), peers.gather(expected.weight)[0])


def test_dtypes_and_memory_formats_stay_the_models(folder):
    torch.manual_seed(0)
    saved, model = nn.Conv2d(5, 7, 3).bfloat16(), nn.Conv2d(5, 7, 3)
    hvd.export_weights(folder, torch.compile(saved.to(memory_format=torch.channels_last)))
    hvd.load_weights(folder, model.to(memory_format=torch.channels_last))
    assert_equal(model.state_dict(), saved.float().state_dict())
    assert model.weight.is_contiguous(memory_format=torch.channels_last)


def test_a_body_and_a_model_with_a_head_load_each_others_files(folder):
    expected, model = Tied(1), Tied(2)
    hvd.export_weights(folder / "body", expected.body)
    assert hvd.load_weights(folder / "body", model, strict=False) == (["mask"], [])
    assert_equal(model.state_dict(), expected.state_dict() | {"mask": Tied(2).mask})
    body = Tied(2).body
    body.base_model_prefix = "body"
    hvd.export_weights(folder / "all", expected)
    assert hvd.load_weights(folder / "all", body, strict=False) == ([], ["mask"])
    assert_equal(body.state_dict(), expected.body.state_dict())


FAULTS = {
    "missing": "only the model has body.1.bias. With strict=False",
    "surplus": "only the file has body.3.weight",
    "shape": r"body.1.weight has the shape \[1, 6\], but \[6, 1\] in the file",
    "untied": "ties head.weight to body.0.weight, but the file's differ",
    "integers": "body.1.weight is of torch.float32, but of torch.int8",
    "truncated": r"model.safetensors is damaged.*it has \d+ bytes",
    "header": "model.safetensors is damaged.*not the JSON",
    "length": "model.safetensors is damaged.*length of a header",
    "overlap": "model.safetensors is damaged.*do not fit",
    "twice": "both copy.safetensors and model.safetensors have",
    "lost_part": "names gone.safetensors, which is no file",
    "empty": "neither a checkpoint nor a file",
    "unshared": "on rank 1, FileNotFoundError",
}


@pytest.mark.several_ranks
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_named_on_all_ranks_and_changes_nothing(folder, rank, fault):
    weights, file = copy.deepcopy(dict(Tied(1).state_dict())), folder / "model.safetensors"
    weights["head.weight"] = weights["head.weight"].clone()
    if fault == "missing":
        del weights["body.1.bias"]
    weights["head.weight"][-1, -1] += fault == "untied"
    weights |= {
        "surplus": {"body.3.weight": torch.ones(1)},
        "shape": {"body.1.weight": torch.ones(6, 1)},
        "integers": {"body.1.weight": torch.ones(1, 6, dtype=torch.int8)},
    }.get(fault, {})
    sound = safetensors.torch.save(weights)
    damaged = {
        "truncated": sound[:-1],
        "header": sound.replace(b"{", b"[", 1),
        "length": sound[:5],
        "overlap": sound.replace(b"[37,6]", b"[38,6]", 1),
    }

    def write():
        folder.mkdir()
        if fault == "lost_part":
            index = {"weight_map": {"mask": "gone.safetensors"}}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        elif fault != "empty":
            file.write_bytes(damaged.get(fault, sound))
        if fault == "twice":
            (folder / "copy.safetensors").write_bytes(sound)

    on_first(write)
    model = in_form(Tied(2), "fsdp")
    with pytest.raises(hvd.RondelError, match=f"nothing has changed: .*{FAULTS[fault]}"):
        hvd.load_weights(folder / "other" if (fault, rank) == ("unshared", 1) else folder, model)
    assert_equal(weights_of(model), Tied(2).state_dict())


def test_a_path_or_a_model_with_nothing_in_it_is_refused(folder):
    with pytest.raises(FileNotFoundError, match="no weights in"):
        hvd.load_weights(folder, Tied(1))
    hvd.export_weights(folder, Tied(1))
    with pytest.raises(hvd.RondelError, match="is on the meta device"):
        hvd.load_weights(folder, Tied(1).to("meta"))
    with pytest.raises(hvd.RondelError, match="only the model has weight, bias"):
        hvd.load_weights(folder, nn.Linear(2, 2), strict=False)
    with pytest.raises(hvd.RondelError, match="mask is no dense tensor"):
        hvd.export_weights(folder, Tied(1).to("meta"))


@pytest.mark.several_ranks
@pytest.mark.parametrize("fault", ["full_disk", "no_folder", "other_model"])
def test_an_export_that_fails_leaves_the_earlier_file(folder, rank, monkeypatch, fault):
    hvd.export_weights(folder, Tied(1))
    model, earlier = in_form(Tied(2), "fsdp"), (folder / "model.safetensors").read_bytes()

    def refuse(_):
        raise OSError(28, "No space left on device")

    if fault == "full_disk":
        monkeypatch.setattr(os, "fsync", refuse)
    elif (fault, rank) == ("other_model", 1):
        model.mask = torch.ones(4)
    text = {"full_disk": "No space left", "no_folder": "exists", "other_model": "mask is not as"}
    with pytest.raises(hvd.RondelError, match=f"is as it was: .*{text[fault]}"):
        path = folder / "model.safetensors" / "a.safetensors" if fault == "no_folder" else folder
        hvd.export_weights(path, model)
    assert [path.read_bytes() for path in folder.iterdir()] == [earlier]


@pytest.mark.thorough
@pytest.mark.layouts("openmpi-2-shm")
def test_transformers_and_rondel_open_each_others_folders(run, folder):
    import transformers

    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 8, "vocab_size": 51, "n_positions": 9}
    config = transformers.GPT2Config(**sizes, dtype="bfloat16")
    torch.manual_seed(0)
    expected = transformers.GPT2LMHeadModel(copy.deepcopy(config)).float()
    on_first(lambda: expected.transformer.save_pretrained(folder / "body", max_shard_size="2KB"))
    assert len(list(folder.glob("body/*.safetensors"))) > 1
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(config).float()
    run.wrap(model, optim.SGD(model.parameters()), shard=3)
    assert hvd.load_weights(folder / "body", model) == ([], [])
    hvd.export_weights(folder / "all", model)
    found = transformers.AutoModelForCausalLM.from_pretrained(folder / "all")
    assert_equal(found.state_dict(), expected.state_dict())
    assert found.lm_head.weight is found.transformer.wte.weight
