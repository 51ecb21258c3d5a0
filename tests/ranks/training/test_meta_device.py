"""A model on the meta device gets the values that one process would have built it with."""

import copy
import os

import pytest
import torch
from harness import stage3
from harness.stage3 import Net, assert_same
from harness.training import OneProcess, sgd
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import rondel.torch as hvd
from rondel.torch._fsdp import loans

pytestmark = stage3.MARKS[:2]
without_torchs_group = stage3.without_torchs_group


def on_meta(build):
    with torch.device("meta"):
        return build()


def seeded(build):
    torch.manual_seed(0)
    return build()


@pytest.fixture(autouse=True)
def in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def scaled(module):
    """This initializer reads whole weights, and those of other modules too."""
    if isinstance(module, Net):
        for parameter in module.parameters():
            parameter.data /= parameter.norm()
        nn.init.orthogonal_(module.blocks[0].up.weight)


@pytest.mark.parametrize("shard", [0, 1, 3])
@pytest.mark.parametrize("function", [None, scaled], ids=["default", "function"])
def test_the_values_are_those_of_one_process(run, rank, shard, function):
    twin = seeded(lambda: Net().apply(function or id))
    model = on_meta(Net)
    optimizer, plain = (optim.Adagrad(m.parameters(), lr=0.1) for m in (model, twin))
    torch.manual_seed(rank)
    run.wrap(model, optimizer, shard=shard, initialize=function)
    assert_same(model, twin, tolerance=0)
    run.steps(model, optimizer)
    OneProcess(run.device).steps(twin, plain)
    assert_same(model, twin, tolerance=1e-9)


@pytest.mark.several_ranks
def test_few_tensors_are_whole_at_a_time(run, size, monkeypatch):
    held, plain = [], loans.Lender.fetch

    def fetch(lender, wanted):
        plain(lender, wanted)
        held.append(sum(loan.numel() > 0 for loan in lender._loans.values()))

    def deep():
        return nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(24)))

    def halved(module):
        for parameter in module.parameters():
            parameter.data /= 2

    monkeypatch.setattr(loans.Lender, "fetch", fetch)
    twin, model = seeded(lambda: deep().apply(halved)), on_meta(deep)
    seeded(lambda: run.wrap(model, sgd(model.parameters()), shard=3, initialize=halved))
    assert_same(model, twin, tolerance=0)
    assert 0 < max(held) <= 12 // size + 2


def test_ranks_with_parts_of_different_sizes_gather_at_the_same_points(run):
    def narrow():  # The first rank has all rows.
        return nn.Sequential(*(nn.Linear(8, 1, bias=False) for _ in range(8)))

    def chained(module):
        for first, second in zip(module.children(), list(module.children())[1:], strict=False):
            second.weight.data += first.weight + module[0].weight

    twin, model = seeded(lambda: narrow().apply(chained)), on_meta(narrow)
    seeded(lambda: run.wrap(model, sgd(model.parameters()), shard=3, initialize=chained))
    assert_same(model, twin, tolerance=0)


def test_a_recurrent_layer_uses_its_new_weights(run):
    twin, model = (make(lambda: nn.LSTM(4, 4)) for make in (seeded, on_meta))
    seeded(lambda: run.wrap(model, sgd(model.parameters()), shard=3))
    assert model(torch.ones(2, 4))[0].equal(twin(torch.ones(2, 4))[0])


def test_tensors_that_have_values_keep_them(run):
    model = seeded(lambda: nn.Sequential(Net(), nn.BatchNorm1d(6)))
    model[1].running_mean.fill_(3)
    twin = copy.deepcopy(model)
    model[0].head, twin[0].head = (
        on_meta(lambda: nn.Linear(10, 6)),
        seeded(lambda: nn.Linear(10, 6)),
    )
    model[1].bias = nn.Parameter(torch.empty(6, device="meta"))
    seeded(lambda: run.wrap(model, sgd(model.parameters()), shard=3))
    assert_same(model, twin, tolerance=0)


@pytest.mark.several_ranks
def test_a_model_that_the_program_has_sharded(run, size):
    hvd.init_process_group()
    twin, model, mesh = seeded(Net), on_meta(Net), init_device_mesh(run.device.type, (size,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = seeded(lambda: run.wrap(model, sgd(model.parameters()), shard=3))
    run.steps(model, optimizer)
    OneProcess(run.device).steps(twin, sgd(twin.parameters()))
    assert_same(model, twin)


class Masked(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.ones(3, 3).tril().bool(), persistent=False)
        self.offset = nn.Parameter(torch.zeros(1, 4))


class Resettable(Masked):
    def reset_parameters(self):
        self.mask = torch.ones(3, 3).tril().bool()
        self.offset = nn.Parameter(torch.zeros(1, 4))


def test_a_tensor_that_nothing_initializes_is_refused(run):
    model = on_meta(Masked)
    with pytest.raises(ValueError, match=r"nothing initializes offset, mask: .*reset_parameters"):
        run.wrap(model, sgd(model.parameters()), shard=3)
    model = on_meta(Net)
    model.blocks[1].table = torch.ones(2, device="meta")
    with pytest.raises(ValueError, match=r"blocks\.1\.table is on the meta device, but is neither"):
        run.wrap(model, sgd(model.parameters()), shard=3)


def shrink(layer):
    layer.weight.data *= 0.5


class Rescaled(Net):
    def __init__(self):
        super().__init__()
        shrink(self.head)


class Copied(nn.Sequential):
    def __init__(self):
        super().__init__(copy.deepcopy(nn.Linear(4, 4)))
        self.apply(self.prepare)

    @staticmethod
    def prepare(module):
        for parameter in module.parameters():
            parameter.data.zero_()


class Replaced(Net):
    def __init__(self):
        super().__init__()
        self.head.bias = nn.Parameter(torch.ones_like(self.head.bias))


def zeroed():
    model = Net()
    nn.init.zeros_(model.head.bias)
    return model


@pytest.mark.parametrize("shard", [0, 3])
def test_writes_on_the_meta_device_are_not_lost_in_silence(run, shard):
    for build in Rescaled, Copied, Replaced, zeroed:
        cause = r"head\.bias was changed" if build is zeroed else f"{build.__name__} writes into"
        model = on_meta(build)
        with pytest.raises(ValueError, match=f"{cause}.* no effect.*initialize="):
            run.wrap(model, sgd(model.parameters()), shard=shard)

    def repeat(module):
        return shrink(module.head) if isinstance(module, Rescaled) else None

    twin, model = seeded(Rescaled), on_meta(Rescaled)
    seeded(lambda: run.wrap(model, sgd(model.parameters()), shard=shard, initialize=repeat))
    assert_same(model, twin, tolerance=0)


class Careful(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Transformer(4, 2, 1, 1, 4, batch_first=True), nn.Embedding(3, 4, 0))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.constant_(self[1].weight, 3)


def test_writes_that_an_initializer_repeats_are_accepted(run):
    model = on_meta(Careful)
    run.wrap(model, sgd(model.parameters()), shard=3)
    assert stage3.whole(model[1].weight).eq(3).all()


@pytest.mark.parametrize("shard", [0, 3])
def test_weights_come_from_a_file_and_unsaved_buffers_from_initializers(run, tmp_path, shard):
    path, twin = hvd.broadcast_object(tmp_path / "weights.safetensors"), seeded(Resettable)
    twin.offset.data += 1
    hvd.export_weights(path, twin)
    model = on_meta(Masked)
    with pytest.raises(ValueError, match="nothing initializes mask:"):
        run.wrap(model, sgd(model.parameters()), shard=shard, initialize=path)
    model = on_meta(Resettable)
    run.wrap(model, sgd(model.parameters()), shard=shard, initialize=os.fspath(path))
    assert_same(model, twin, tolerance=0)
    assert model.mask.equal(twin.mask)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["GPT2", "Llama"])
def test_hugging_face_models(run, tmp_path, rank, name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
    options = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "intermediate_size": 32}
    config = getattr(transformers, f"{name}Config")(**sizes, **options, eos_token_id=None)

    def build():
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float64)

    twin, model = seeded(build), on_meta(build)
    run.wrap(model, sgd(model.parameters()), shard=3)
    for key, weight in stage3.weights_of(model).items():
        expected = twin.state_dict()[key]
        assert weight.std().item() == pytest.approx(expected.std().item(), rel=0.3), key

    folder, model = hvd.broadcast_object(tmp_path), on_meta(build)
    if rank == 0:
        twin.save_pretrained(folder)
    hvd.barrier()
    optimizer = run.wrap(model, sgd(model.parameters()), shard=3, initialize=folder)
    tokens = torch.randint(50, (hvd.size(), 8), generator=torch.Generator(run.device))
    own, plain = tokens[rank : rank + 1], sgd(twin.parameters())
    model.gradient_checkpointing_enable()
    texts = []
    for each, its, batch in (model, optimizer, own), (twin, plain, tokens):
        for _ in range(2):
            its.zero_grad()
            each(batch, labels=batch).loss.backward()
            its.step()
        texts.append(each.eval().generate(own, max_new_tokens=2 + rank, do_sample=False))
    assert_same(model, twin, tolerance=1e-6)  # The library computes its loss in float32.
    assert texts[0].equal(texts[1])
    if hvd.size() > 1:
        with pytest.raises(TypeError, match=r"save_pretrained would see.*export_weights"):
            model.save_pretrained(folder)
