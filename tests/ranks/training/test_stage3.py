"""With `shard=3`, ordinary loops end with one process's weights."""

import functools
import warnings

import pytest
import torch
from harness import data, stage3
from harness.stage3 import WIDTH, Block, Net, whole
from harness.training import FEATURES, ROWS, STEPS, network, sgd
from torch import nn, optim
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

import rondel.torch as hvd
from rondel.torch._fsdp.blocks import plan

pytestmark = stage3.MARKS
without_torchs_group = stage3.without_torchs_group


@pytest.fixture
def compare(device):
    return functools.partial(stage3.compare, device=device)


def losses(run, model, index, options_of):
    """Each rank calls the model with its own options, or not at all if they are None."""

    def loss_of(rank):
        inputs, targets = run.batch(index, ranks=[rank])
        options = options_of(rank)
        return None if options is None else mse_loss(model(inputs, **options), targets)

    return loss_of


class Lion(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                mean = self.state[p].setdefault("mean", torch.zeros_like(p))
                p.data = p - group["lr"] * mean.lerp_(p.grad, 0.1).sign()


KINDS = {
    "SGD": sgd,
    "fused": functools.partial(optim.AdamW, fused=True),
    "foreach": functools.partial(optim.Adam, foreach=True),
    "Adagrad": functools.partial(optim.Adagrad, initial_accumulator_value=0.1),
    "own": Lion,
}


@pytest.mark.layouts(*stage3.LOOPS, "torchrun-h1h1h2-auto")
@pytest.mark.parametrize("kind", KINDS)
def test_optimizers_with_groups_and_schedulers(compare, kind, size):
    def train(run):
        model = Net()
        weights, biases = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
        optimizer = KINDS[kind]([{"params": weights}, {"params": biases, "lr": 0.02}])
        before = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        run.wrap(model, optimizer)
        after = optim.lr_scheduler.StepLR(optimizer, 2)
        for index in range(STEPS):
            run.steps(model, optimizer, [index])
            before.step(), after.step()
        if run.distributed:
            assert "sharded in 4 units; this rank updates" in optimizer.describe()
        return model

    for parameter in compare(train).parameters():
        assert len(parameter.to_local()) <= -(-len(parameter) // size)


@pytest.mark.parametrize("how", ["passes", "no_sync", "plain"])
def test_accumulation_keeps_the_gradients_sharded(compare, how):
    def train(run):
        model = Net()
        options = {"backward_passes_per_step": 2} if how == "passes" else {}
        optimizer = run.wrap(model, sgd(model.parameters()), **options)
        for index in range(3):
            loss = run.loss(model, index)
            model.zero_grad()  # The outermost unit is gathered at this point.
            with run.no_sync(optimizer) if how == "no_sync" else torch.enable_grad():
                loss.backward()
            assert all(type(p.grad) is type(p.data) for p in model.parameters())
            (run.loss(model, index + 10) + run.loss(model, index + 20)).backward()
            optimizer.step()
        return model

    compare(train)


@pytest.mark.parametrize("how", ["rondel", "torch", "inf", "value", "by hand"])
def test_clipping_goes_by_the_whole_norm(compare, how):
    norms = {}

    def train(run):
        model = Net()
        model.scale = nn.Parameter(torch.tensor(2.0, dtype=torch.float64))
        earlier = list(model.parameters())
        optimizer = run.wrap(model, sgd(model.parameters()))
        for index in range(3):
            optimizer.zero_grad()
            (run.loss(model, index) * model.scale).backward()
            if how == "value":
                norm = nn.utils.clip_grad_value_(model.parameters(), 0.01) or 0
            elif how == "by hand":
                norm = sum(p.grad.norm().item() ** 2 for p in earlier) ** 0.5
                of_blocks = [p.grad for p in model.blocks.parameters()]
                total = float(nn.utils.get_total_norm(of_blocks))
                assert total == pytest.approx(norms.setdefault(("blocks", index), total))
                for parameter in earlier:
                    parameter.grad.data.mul_(0.1 / norm)
            elif how == "rondel" and run.distributed:
                norm = optimizer.clip_grad_norm_(0.1)
            else:
                norm = nn.utils.clip_grad_norm_(earlier, 0.1, "inf" if how == "inf" else 2)
            assert float(norm) == pytest.approx(norms.setdefault(index, float(norm)), abs=1e-11)
            optimizer.step()
        return model

    compare(train)


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_in_one_ranks_shard_skips_the_step_on_all(compare, device, fused):
    def train(run):
        model = Net(torch.float32)
        optimizer = run.wrap(model, sgd(model.parameters(), fused=fused))
        scaler = torch.amp.GradScaler(device.type, init_scale=1024)
        for index in range(STEPS):
            optimizer.zero_grad()
            scaler.scale(run.loss(model, index, dtype=torch.float32)).backward()
            if index in (1, 2):  # Only the first rank has a row of this weight.
                gradient = model.blocks[1].gate.weight.grad
                (gradient.to_local() if run.distributed else gradient).fill_(torch.inf)
            if index >= 2:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 256
        return model

    compare(train, tolerance=1e-6)


def test_master_weights_add_up_updates_that_bfloat16_would_lose(run, size):
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(2))).bfloat16()
    model.apply(lambda module: [p.data.fill_(1) for p in module.parameters(recurse=False)])
    optimizer = optim.SGD(model.parameters(), lr=2**-14, momentum=0.5)
    run.wrap(model, optimizer, shard=3, master_weights=True)
    master, momentum = 1, 0
    for _ in range(20):
        optimizer.zero_grad()
        inputs = torch.full([4], 2.0 * size * (hvd.rank() == 1), dtype=torch.bfloat16)
        (model[0](inputs) + model[1](inputs)).sum().backward()
        optimizer.step()
        momentum = momentum / 2 + 2
        master -= 2**-14 * momentum
    saved = optimizer.state_dict()
    torch.testing.assert_close(
        saved["master_weights"]["values"][1], torch.full([4, 4], master).cpu()
    )
    assert whole(model[1].weight).eq(1 - 2**-8).all()
    optimizer.load_state_dict(saved)
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"], rtol=0, atol=0)
    assert saved["state"][0]["momentum_buffer"].dtype is torch.float32


def test_float16_with_master_weights_and_a_scaler(compare, device):
    def train(run):
        model = Net(torch.float32).half()
        model = model if run.distributed else model.float()
        optimizer = run.wrap(model, sgd(model.parameters()), master_weights=True)
        scaler = torch.amp.GradScaler(device.type, init_scale=256)
        for index in range(STEPS):
            optimizer.zero_grad()
            inputs, targets = run.batch(index, dtype=torch.float32)
            loss = mse_loss(model(inputs.to(model.stem.bias.dtype)).float(), targets)
            scaler.scale(loss * (torch.inf if index == 1 and 0 in run.ranks else 1)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5 * scaler.get_scale())
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 128
        return model.half()

    compare(train, tolerance=2e-3)


def test_weighted_loss_beside_another_optimizer(compare, size):
    def train(run):
        model, other = Net(), network()
        optimizer, unused = (run.wrap(each, sgd(each.parameters())) for each in (model, other))
        for index in range(3):
            model.zero_grad(set_to_none=False)
            counts = [[(rank + part) % ROWS for rank in range(size)] for part in range(2)]
            for part in range(2):
                for rank in run.ranks:
                    count = counts[part][rank]
                    inputs, targets = run.batch(2 * index + part, ranks=[rank])
                    loss = (model(inputs[:count]) - targets[:count]).square().sum()
                    total = sum(map(sum, counts))
                    (hvd.weighted_loss(loss, count) if run.distributed else loss / total).backward()
            optimizer.step()
        del unused
        return model

    compare(train)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Linear(base.in_features, 2, bias=False, dtype=torch.float64)
        self.up = nn.Linear(2, base.out_features, bias=False, dtype=torch.float64)

    def forward(self, inputs):
        return self.base(inputs) + self.up(self.down(inputs))


def test_lora_and_weights_that_thaw(compare):
    def train(run):
        model = Net().requires_grad_(False)
        for block in model.blocks[1:]:
            block.up = Adapted(block.up)
        optimizer = run.wrap(model, sgd([p for p in model.parameters() if p.requires_grad]))
        run.steps(model, optimizer, [0, 1])
        optimizer.add_param_group({"params": list(model.blocks[0].requires_grad_().parameters())})
        run.steps(model, optimizer, [2, 3])
        return model

    compare(train)


def test_tied_weights(compare):
    def train(run):
        model = Net()
        model.blocks[2].up.weight = model.blocks[0].up.weight
        model.blocks[1].down.bias = model.stem.bias
        first, last = nn.Linear(FEATURES, FEATURES), nn.Linear(FEATURES, FEATURES)
        last.weight = first.weight
        model = nn.Sequential(first, model, last).double()
        run.steps(model, run.wrap(model, sgd(model.parameters())))
        assert last.weight is first.weight
        return model

    model = compare(train)
    assert hasattr(model[0].weight, "device_mesh") and hasattr(model[1].stem.bias, "device_mesh")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("around", ["blocks", "model"])
def test_activation_checkpointing(compare, reentrant, around):
    def train(run):
        model, call = Net(), functools.partial(checkpoint, use_reentrant=reentrant)
        optimizer = run.wrap(model, sgd(model.parameters()))

        def forward(inputs, path):
            if around == "blocks":
                return model(inputs, path, call)
            return call(model, inputs.requires_grad_(), path)

        for index in range(3):
            optimizer.zero_grad()
            paths = lambda rank: {"path": [0, 2] if rank == index else range(3)}  # noqa: B023, E731
            run.backward(losses(run, forward, index, paths))
            optimizer.step()
        return model

    compare(train)


DIFFERENCES = {
    "a parameter": lambda rank, step: {"gated": rank == step},
    "a unit": lambda rank, step: {"path": [i for i in range(3) if i != (rank + step) % 3]},
    "one rank's unit": lambda rank, step: {"path": [0, 2] if rank == step else [0]},
    "all units": lambda rank, step: {"path": [] if rank == step % 2 else range(3)},
    "order and repeats": lambda rank, step: {"path": [[2, 1, 0], [1, 1, 2, 1], [0]][rank % 3]},
    "no pass": lambda rank, step: None if rank == step % 2 else {},
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_ranks_that_use_different_parts(compare, difference):
    unused = {}

    def train(run):
        model = Net()
        optimizer = run.wrap(model, sgd(model.parameters()))
        for index in range(STEPS):
            optimizer.zero_grad()
            options_of = functools.partial(DIFFERENCES[difference], step=index)
            run.backward(losses(run, model, index, options_of))
            if run.distributed and difference != "no pass":
                hvd.allreduce(torch.ones(1))  # Every rank has finished its pass.
            optimizer.step()
            names = [name for name, p in model.named_parameters() if p.grad is None]
            assert names == unused.setdefault(index, names)
        return model

    compare(train)


def test_a_pass_through_two_models_with_different_numbers_of_passes(compare):
    def train(run):
        first, second = Net(), Net()
        optimizers = [run.wrap(model, sgd(model.parameters())) for model in (first, second)]

        def both(inputs, path):
            return second(first(inputs, path), path)

        for index in range(2):
            run.backward(losses(run, both, index, lambda rank: {"path": range(rank % 2, 3)}))
            run.backward(losses(run, both, 9, lambda rank: {"path": [1]} if rank == 1 else None))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return nn.ModuleList([first, second])

    compare(train)


def test_two_optimizers_share_a_model_and_a_tensor_outside_it(compare):
    def train(run):
        model, scale = Net(), nn.Parameter(torch.rand(2, dtype=torch.float64))
        blocks = optim.Adam(model.blocks.parameters())
        ends = sgd([*model.stem.parameters(), *model.head.parameters(), scale])
        run.wrap(model, blocks), run.wrap(model, ends)
        for index in range(3):
            blocks.zero_grad(), ends.zero_grad()
            (run.loss(model, index) * scale.sum()).backward()
            blocks.step(), ends.step()
        return nn.ModuleList([model, nn.ParameterList([scale])])

    compare(train)


@pytest.mark.parametrize("how", ["full_tensor", "after", "before"])
def test_a_penalty_on_the_weights(compare, how):
    def train(run):
        model = Net()
        optimizer = run.wrap(model, sgd(model.parameters()))
        for index in range(2):
            optimizer.zero_grad()
            loss, penalty = run.loss(model, index), sum(p.abs().sum() for p in model.parameters())
            if how == "full_tensor":
                loss += 0.01 * (penalty.full_tensor() if run.distributed else penalty)
            elif how == "after":
                loss = loss + 0.01 * penalty
            else:
                loss = sum(p.norm() for p in model.parameters()) / 100 - loss
            loss.backward()
            optimizer.step()
        return model

    compare(train)


class Balanced(Block):
    def forward(self, inputs):
        output = super().forward(inputs)
        self.side = self.gate(output).square().mean()
        self.up.sides = {"size": (self.up.weight * self.down.weight.T).sum()}
        return output


@pytest.mark.parametrize("alone", [False, True])
def test_side_losses_that_blocks_leave_in_attributes(compare, alone):
    def train(run):
        model = Net()
        model.blocks = nn.ModuleList(Balanced() for _ in range(3)).double()
        optimizer = run.wrap(model, sgd(model.parameters()))
        for index in range(3):
            optimizer.zero_grad()
            loss = run.loss(model, index)
            side = sum(block.side + block.up.sides["size"] for block in model.blocks) / 10
            (side if alone else loss + side).backward()
            optimizer.step()
        return model

    compare(train)


def test_small_blocks_stay_in_their_parent_within_a_bound():
    def count_units(*widths):
        model = nn.Sequential(*(nn.Linear(w, w, bias=False, device="meta") for w in widths))
        return len(plan(model, None))

    assert count_units(*[64] * 300) == 1
    assert count_units(*[64] * 300, 512, 512) == 3
    assert count_units(*[256] * 100) == 1 + 100 - 64
    assert count_units(*[512] * 100) == 101


class Talker(Net):
    def encode(self, inputs):
        return self.blocks[0](self.stem(inputs))

    def generate(self, inputs, length):
        for _ in range(length):
            inputs = self(inputs)
        return inputs


def test_evaluation_and_other_methods_between_the_passes(compare, rank):
    results = {}

    def train(run):
        model, inputs = Talker(), data.sample(rank, (2, FEATURES), torch.float64).to(run.device)
        optimizer = run.wrap(model, sgd(model.parameters()))
        for index in range(3):
            with torch.inference_mode():
                found = [model.generate(inputs, 1 + rank), model.encode(inputs)]
            if run.distributed:
                hvd.allreduce(torch.ones(1))
            optimizer.zero_grad()
            own, targets = run.batch(index)
            mse_loss(model.head(model.encode(own)) + model.forward(own), targets).backward()
            found.append(model(inputs).detach())  # No backward pass follows this one.
            optimizer.step()
            torch.testing.assert_close(found, results.setdefault(index, found), rtol=0, atol=1e-11)
        return model

    compare(train)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.rand(3, WIDTH))

    def forward(self):
        return self.table[:2]


class Viewing(Net):
    def __init__(self):
        super().__init__()
        self.positions = Positions().double()

    def forward(self, inputs):
        hidden = self.stem(inputs) * self.positions()
        return self.head(self.blocks[0].up(hidden).relu_() @ hidden.new_ones(7, WIDTH))


def test_outputs_that_are_views(compare):
    def train(run):
        model = Viewing()
        optimizer = run.wrap(model, sgd(model.parameters()), shard_units=[nn.Linear, Positions])
        run.steps(model, optimizer, shape=(2, FEATURES))
        return model

    compare(train)


class Assorted(nn.Module):
    """Its layers keep their weights in unusual ways, and one has a type of its own."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
        self.lstm = nn.LSTM(FEATURES, FEATURES, batch_first=True)
        layer = nn.TransformerEncoderLayer(FEATURES, 2, 8, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(FEATURES, FEATURES))
        self.table = nn.Embedding(3, FEATURES, sparse=True)
        self.double()
        self.narrow = nn.Linear(FEATURES, FEATURES, dtype=torch.float32)

    def forward(self, inputs):
        hidden = self.conv(inputs).sum(1) + self.table(torch.arange(3))
        return self.narrow(self.normed(self.encoder(self.lstm(hidden)[0])).float()).double()[
            :, None
        ]


def test_assorted_layers(compare):
    def train(run):
        model = Assorted()
        model.table.sparse = run.distributed
        optimizer = run.wrap(model, sgd(model.parameters()), sparse_as_dense=True)
        for index in range(3):
            optimizer.zero_grad()
            inputs, targets = run.batch(index, shape=(2, 3, FEATURES))
            mse_loss(model(inputs), targets[:, :1]).backward()
            optimizer.step()
        assert not run.distributed or "3 units, and 2 parameters stay" in optimizer.describe()
        return model

    compare(train, tolerance=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("part", ["model", "blocks"])
def test_compiled(compare, part):
    def train(run):
        torch.compiler.reset()
        model = Net()
        for block in model.blocks if part == "blocks" else ():
            block.compile(backend="aot_eager")
        optimizer = run.wrap(model, sgd(model.parameters()))
        call = torch.compile(model, backend="aot_eager") if part == "model" else model
        with warnings.catch_warnings():  # The compiler reads the gradients of its inputs.
            warnings.filterwarnings("ignore", "The .grad attribute")
            run.steps(call, optimizer)
        return model

    compare(train)


def test_autocast(compare, device):
    def train(run):
        model = Net(torch.float32)
        optimizer = run.wrap(model, sgd(model.parameters()))
        for index in range(STEPS):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16):
                loss = sum(run.loss(model, i, dtype=torch.float32) for i in (index, index + 9))
            loss.backward()
            optimizer.step()
        return model

    compare(train, tolerance=0.02)


def test_batch_norm_and_a_closure_behave_as_without_sharding(run):
    models = []
    for shard in (0, 3):
        torch.manual_seed(hvd.rank())
        model = nn.Sequential(nn.BatchNorm1d(FEATURES), Net(), nn.BatchNorm1d(FEATURES)).double()
        optimizer = run.wrap(model, sgd(model.parameters()), shard=shard)

        def closure(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            (loss := run.loss(model, 0)).backward()
            return loss

        models.append((model, [optimizer.step(closure).item() for _ in range(3)]))
    stage3.assert_same(models[1][0], models[0][0])
    assert models[1][1] == pytest.approx(models[0][1])


@pytest.mark.parametrize("how", ["class", "modules", "predicate", "none"])
def test_shard_units_overrides_the_blocks(compare, how):
    def train(run):
        model = Net()
        units, count = {
            "class": (nn.Linear, 11),
            "modules": ([model.blocks[1], model.head], 3),
            "predicate": (lambda m: isinstance(m, Block) or m is model.blocks[0].up, 5),
            "none": ([], 1),
        }[how]
        optimizer = run.wrap(model, sgd(model.parameters()), shard_units=units)
        run.steps(model, optimizer, [0, 1])
        assert not run.distributed or f"in {count} units" in optimizer.describe()
        return model

    compare(train)


@pytest.mark.layouts("openmpi-h1h2h1h2-auto")
def test_each_host_holds_a_whole_set_of_shards(compare):
    if hvd.allgather_object(hvd.local_rank()) != [0, 0, 1, 1]:
        pytest.skip("this case is for two hosts whose ranks alternate")

    def train(run):
        model = Net()
        optimizer = run.wrap(model, sgd(model.parameters()))
        for index in range(3):
            optimizer.zero_grad()
            run.backward(losses(run, model, index, lambda r: {"path": range(r % 3, 3)}))
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return model

    weight = compare(train, shard_within_hosts=True).stem.weight
    assert weight.device_mesh.mesh.tolist() == [[0, 2], [1, 3]]
    assert len(weight.to_local()) == WIDTH // 2
