"""Loops from real training code, and random ones made of the same ingredients."""

import contextlib
import copy
import functools
import gc
import io
import random

import pytest
import torch
from harness.layouts import LOOPS
from harness.training import FEATURES, STEPS, WHOLE, network, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

import rondel.torch as hvd

pytestmark = [pytest.mark.layouts(*LOOPS[:2]), pytest.mark.several_ranks]


def test_actor_and_critic_with_a_target_network(like_one_process):
    def train(run):
        actor, critic = network(), network()
        of_actor, of_critic = (
            run.wrap(m, torch.optim.Adam(m.parameters())) for m in (actor, critic)
        )
        target = copy.deepcopy(critic).requires_grad_(False)
        for step in range(2 * STEPS):
            states, rewards = run.batch(step)
            with torch.no_grad():
                values = rewards + 0.9 * target(actor(states))
            of_critic.zero_grad()
            nn.functional.mse_loss(critic(states), values).backward()
            of_critic.step()
            if step % 2:
                critic.requires_grad_(step % 4 == 1)
                of_actor.zero_grad()
                (-critic(actor(states)).mean()).backward()
                of_actor.step()
                critic.requires_grad_(True)
                for slow, fast in zip(target.parameters(), critic.parameters(), strict=True):
                    slow.data.lerp_(fast.data, 0.1)
        return nn.ModuleList([actor, critic, target])

    like_one_process(train)


def test_second_order_meta_learning(like_one_process):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()))

        def after_adapting(rank, step):
            weights = dict(model.named_parameters())
            inner = run.loss(model, step, ranks=[rank])
            gradients = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
            fast = {n: w - 0.1 * g for (n, w), g in zip(weights.items(), gradients, strict=True)}
            return run.loss(lambda x: torch.func.functional_call(model, fast, x), 50, ranks=[rank])

        for step in range(STEPS):
            optimizer.zero_grad()
            run.backward(lambda rank, step=step: after_adapting(rank, step))
            optimizer.step()
        return model

    like_one_process(train)


def test_reptile_trains_copies_and_assigns_the_gradients(like_one_process):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()))
        for _ in range(STEPS):
            learners = [copy.deepcopy(model) for _ in run.ranks]
            for rank, learner in zip(run.ranks, learners, strict=True):
                run.steps(learner, sgd(learner.parameters()), range(1 + rank), ranks=[rank])
            for own, *adapted in zip(
                model.parameters(), *(m.parameters() for m in learners), strict=True
            ):
                own.grad = (own - torch.stack(adapted).mean(0)).detach()
            optimizer.step()
        return model

    like_one_process(train)


def test_sharpness_aware_steps_and_weight_averaging(like_one_process):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()))
        average = torch.optim.swa_utils.AveragedModel(model)
        for step in range(STEPS):
            optimizer.zero_grad()
            run.loss(model, step).backward()
            norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
            moves = [(p, 0.05 * p.grad / norm) for p in model.parameters()]
            for parameter, move in moves:
                parameter.data += move
            model.zero_grad()
            run.loss(model, step).backward()
            for parameter, move in moves:
                parameter.data -= move
            optimizer.step()
            average.update_parameters(model)
        return average

    like_one_process(train, shards=WHOLE)


def test_adversarial_inputs_and_a_recurrent_network_in_truncated_pieces(like_one_process):
    def train(run):
        model = nn.GRU(FEATURES, FEATURES, batch_first=True).double()
        optimizer, state = run.wrap(model, sgd(model.parameters())), None
        for step in range(STEPS):
            inputs, targets = run.batch(step, shape=(3, FEATURES))
            inputs = inputs.clone().requires_grad_()
            nn.functional.mse_loss(model(inputs)[0], targets).backward()
            optimizer.zero_grad()
            outputs, state = model((inputs + 0.1 * inputs.grad.sign()).detach(), state)
            nn.functional.mse_loss(outputs, targets).backward()
            optimizer.step()
            state = state.detach()
        return model

    like_one_process(train)


def test_fine_tuning_with_a_new_head_and_a_parametrized_layer(like_one_process):
    def train(run):
        model = network()
        run.steps(model, run.wrap(model, sgd(model.parameters())))
        model.requires_grad_(False)
        nn.utils.parametrizations.weight_norm(model[2]).requires_grad_(True)
        model[4] = nn.Linear(16, FEATURES).double()
        run.steps(model, run.wrap(model, sgd([p for p in model.parameters() if p.requires_grad])))
        return model

    like_one_process(train)


@pytest.mark.layouts(LOOPS[0])
def test_torch_compile(like_one_process):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()), bucket_bytes=100)
        run.steps(torch.compile(model, backend="aot_eager"), optimizer)
        return model

    like_one_process(train)


def test_a_cast_that_swaps_the_parameters_contents(like_one_process, request):
    torch.__future__.set_swap_module_params_on_conversion(True)
    request.addfinalizer(lambda: torch.__future__.set_swap_module_params_on_conversion(False))

    def train(run):
        model = network(dtype=torch.float32)
        optimizer = run.wrap(model, sgd(model.parameters()))
        model.double()
        for step in range(STEPS):
            optimizer.zero_grad()
            run.loss(model, step).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
        return model

    like_one_process(train)


def test_an_embedding_that_gains_rows(like_one_process):
    def train(run):
        model = nn.Embedding(5, FEATURES).double()
        optimizer = run.wrap(model, sgd(model.parameters(), momentum=0))
        for _ in range(2):
            run.steps(lambda inputs: inputs * model.weight.mean(0), optimizer)
            optimizer.zero_grad()
            model.weight.data = torch.cat([model.weight.data, model.weight.data[:2] + 1])
        return model

    like_one_process(train)


def test_ranks_collect_an_abandoned_optimizer_at_different_times(like_one_process, rank, request):
    request.addfinalizer(gc.enable)
    gc.disable()

    def train(run):
        model = network()
        wrap = functools.partial(hvd.distribute, model) if run.distributed else lambda plain: plain
        optimizer = wrap(sgd(model.parameters()))
        optimizer.cycle = optimizer
        run.steps(model, optimizer)
        optimizer = run.wrap(model, sgd(model[4].parameters()))
        for step in range(STEPS):
            if (step, rank) == (1, 0):
                gc.collect()
            run.steps(model, optimizer, [step])
        return model

    like_one_process(train, shards=[False])


def test_one_rank_looks_at_gradients_between_steps_of_declared_passes(like_one_process, rank):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()), backward_passes_per_step=2)
        for step in range(STEPS):
            model.zero_grad()
            for part in range(2):
                run.loss(model, step + part).backward()
            optimizer.step()
            if rank == 0:
                with run.no_sync(optimizer):
                    run.loss(model, 9).backward()
        return model

    like_one_process(train)


def test_a_lazy_layer_is_refused_by_name(run):
    model = nn.Sequential(nn.LazyLinear(3))
    with pytest.raises(ValueError, match=r"0\.weight is lazy.*forward pass"):
        run.wrap(model, sgd(model.parameters()))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, FEATURES, sparse=True)
        self.layers = nn.ModuleList(nn.Linear(FEATURES, FEATURES) for _ in range(4))
        self.layers[3].weight = self.layers[0].weight

    def forward(self, values, route):
        values = values + self.table(values[:, 0].abs().mul(9).long())
        for index, reentrant in route:
            layer = self.layers[index]
            if reentrant is None:
                values = layer(values).tanh()
            else:
                values = checkpoint(layer, values, use_reentrant=reentrant).tanh()
        return values


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.thorough) for n in range(12, 40))]
)
def test_a_random_loop(like_one_process, request, seed, size):
    waits_in_step = seed % 4 == 0
    if waits_in_step:
        request.getfixturevalue("restart")(RONDEL_WAIT="step")

    def train(run):
        draw, model = random.Random(seed), Branching().double()
        kind = draw.choice([sgd, torch.optim.AdamW, torch.optim.Adagrad])
        declared = draw.choice([1, 1, 2, 3])
        options = {
            "backward_passes_per_step": declared,
            "bucket_bytes": draw.choice([1, 400, None]),
        }

        def make():
            made = (
                kind(model.layers.parameters()),
                torch.optim.SGD(model.table.parameters(), lr=0.1),
            )
            return [run.wrap(model, optimizer, **options) for optimizer in made]

        def backward(index, absent):
            routes = [
                [(draw.randrange(4), draw.choice([None, None, True, False])) for _ in range(3)]
                for _ in range(size)
            ]
            for rank in set(run.ranks) - set(absent):
                loss = run.loss(lambda x, rank=rank: model(x, routes[rank]), index, ranks=[rank])
                (loss / len(run.ranks)).backward()

        optimizers = make()
        for step in range(6):
            event = draw.choice(["none", "freeze", "rate", "resume", "evaluate"])
            if event == "freeze":
                model.layers[draw.randrange(1, 3)].requires_grad_(draw.random() < 0.5)
            elif event == "rate":
                optimizers[0].param_groups[0]["lr"] *= 0.5
            elif event == "resume":
                torch.save(optimizers[0].state_dict(), file := io.BytesIO())
                optimizers = make()
                optimizers[0].load_state_dict(torch.load(io.BytesIO(file.getvalue())))
            elif event == "evaluate" and hvd.rank() == 0:
                model(run.batch(step)[0], [(1, None)])

            for owner in draw.choice([optimizers, [model]]):
                owner.zero_grad()
            for part in range(draw.randrange(3)):  # local passes, which a rank may lack
                with run.no_sync(optimizers[0]), run.no_sync(optimizers[1]):
                    lacks = declared == 1 and draw.random() < 0.5
                    backward(10 * step + part, [draw.randrange(size)] if lacks else [])
            for part in range(draw.randrange(1, 4)):
                lacks = waits_in_step and draw.random() < 0.3
                backward(10 * step + 5 + part, [draw.randrange(size)] if lacks else [])
            if draw.random() < 0.5:
                if run.distributed:
                    for optimizer in optimizers:
                        optimizer.synchronize()
                nn.utils.clip_grad_norm_(model.layers.parameters(), 0.2)
            if draw.random() < 0.85:
                for optimizer in optimizers:
                    optimizer.step()
        return model

    like_one_process(train, tolerance=1e-8)


def test_gradient_surgery_between_two_tasks(like_one_process):
    def train(run):
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()))
        for step in range(STEPS):
            by_task = []
            for task in range(2):
                optimizer.zero_grad()
                run.loss(model, 10 * task + step).backward()
                by_task.append([parameter.grad.clone() for parameter in model.parameters()])
            for parameter, a, b in zip(model.parameters(), *by_task, strict=True):
                parameter.grad = a + b - (a * b).sum() / b.square().sum() * b
            optimizer.step()
        return model

    like_one_process(train)


def test_the_optimizer_trains_master_copies(like_one_process):
    def train(run):
        model = network()
        masters = {p: p.detach().clone().requires_grad_() for p in model.parameters()}
        optimizer = run.wrap(model, sgd(masters.values()))
        for step in range(STEPS):
            model.zero_grad()
            run.loss(model, step).backward()
            for parameter, master in masters.items():
                master.grad = parameter.grad.clone()
            nn.utils.clip_grad_norm_(masters.values(), 0.05)
            optimizer.step()
            for parameter, master in masters.items():
                parameter.data.copy_(master)
        return model

    like_one_process(train)


def test_each_parameter_steps_inside_backward(like_one_process):
    def train(run):
        model = network()
        optimizers = {p: run.wrap(model, sgd([p])) for p in model.parameters()}

        def step_now(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        with contextlib.ExitStack() as hooks:
            for parameter in model.parameters():
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(step_now))
            for step in range(STEPS):
                run.loss(model, step).backward()
        return model

    like_one_process(train)
