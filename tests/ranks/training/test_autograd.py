"""Compiled autograd, gradients that are differentiated again, and passes on several threads."""

import contextlib
import io
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness.layouts import LOOPS
from harness.training import FEATURES, STEPS, WHOLE, network, sgd
from torch import func, nn
from torch.nn.utils import clip_grad_norm_

import rondel.torch as hvd

pytestmark = [
    pytest.mark.layouts(*LOOPS[:2]),
    pytest.mark.several_ranks,
    pytest.mark.gpu(None, "cuda"),
]


@contextlib.contextmanager
def without_torchs_warnings():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch")
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        yield


@pytest.mark.layouts(LOOPS[0])
def test_compiled_autograd(like_one_process):
    def train(run):
        torch._dynamo.reset()
        model = network()
        optimizer = run.wrap(model, sgd(model.parameters()), bucket_bytes=500)

        def both_passes(inputs):
            (model(inputs) - 1).square().mean().backward()

        with torch._dynamo.config.patch(compiled_autograd=True):
            compiled = torch.compile(both_passes, backend="aot_eager")
            for step in range(STEPS):
                optimizer.zero_grad()
                compiled(run.batch(step)[0])
                model[0].weight.grad.clamp_(-0.01, 0.01)
                optimizer.step()
        return model

    like_one_process(train)


@pytest.mark.parametrize("use", ["hessian_product", "penalty"])
def test_gradients_with_a_graph(like_one_process, use):
    def train(run):
        model = network()
        optimizer, parameters = run.wrap(model, sgd(model.parameters())), list(model.parameters())
        for step in range(STEPS):
            optimizer.zero_grad()
            with without_torchs_warnings():
                run.loss(model, step).backward(create_graph=True)
            gradients = [parameter.grad for parameter in parameters]
            if use == "penalty":
                optimizer.zero_grad()
                sum(gradient.square().sum() for gradient in gradients).backward()
            else:
                probes = [torch.arange(p.numel()).view_as(p) % 2 * 2.0 - 1 for p in parameters]
                products = torch.autograd.grad(gradients, parameters, probes)
                for parameter, product in zip(parameters, products, strict=True):
                    parameter.grad = parameter.grad.detach() / (product.abs() + 0.5)
            optimizer.step()
        return model

    like_one_process(train, shards=WHOLE)


def test_a_second_model_steps_inside_the_first_ones_pass(like_one_process):
    def train(run):
        models = nn.ModuleList([network(), network()])
        optimizers = [run.wrap(model, sgd(model.parameters())) for model in models]

        def step(index, batch):
            optimizers[index].zero_grad()
            run.loss(models[index], batch).backward()
            models[index][0].weight.grad.clamp_(-0.01, 0.01)
            optimizers[index].step()

        with ThreadPoolExecutor(1) as pool:
            for batch in range(STEPS):
                with models[0][0].bias.register_hook(
                    lambda _, b=batch: pool.submit(step, 1, b).result()
                ):
                    step(0, batch)
        return models

    like_one_process(train)


def test_two_threads_run_passes_through_one_model(like_one_process):
    def train(run):
        model = network(200)
        optimizer = run.wrap(model, sgd(model.parameters()), bucket_bytes=1000)
        together = threading.Barrier(2)

        def backward(loss):
            together.wait(10)
            loss.backward()

        with ThreadPoolExecutor(2) as pool:
            for step in range(8):
                optimizer.zero_grad()
                list(pool.map(backward, [run.loss(model, 2 * step + half) for half in (0, 1)]))
                clip_grad_norm_(model.parameters(), 0.3)
                optimizer.step()
        return model

    like_one_process(train)


def test_a_pass_that_waits_for_another_through_the_same_model_raises(run, restart):
    restart(RONDEL_STALL_WARNING="0.5")
    model = network()
    run.wrap(model, sgd(model.parameters()))
    first, second = run.loss(model, 0), run.loss(model, 1)
    with ThreadPoolExecutor(1) as pool:
        first.register_hook(lambda _: pool.submit(second.backward).result())
        with pytest.raises(RuntimeError, match="another thread's pass through the same model"):
            first.backward()


def normed(run, kind=hvd.SyncBatchNorm, **options):
    layers = nn.Linear(FEATURES, 5), nn.BatchNorm1d(5, **options), nn.Tanh(), nn.Linear(5, FEATURES)
    model = nn.Sequential(*layers).double()
    return kind.convert_sync_batchnorm(model) if run.distributed else model


KINDS = pytest.mark.parametrize(
    "kind", [hvd.SyncBatchNorm, nn.SyncBatchNorm], ids=["ours", "torchs"]
)


@KINDS
def test_sync_batch_norm_under_a_gradient_penalty(like_one_process, kind):
    def train(run):
        model = normed(run, kind)
        optimizer = run.wrap(model, sgd(model.parameters(), lr=0.01))
        for step in range(STEPS):
            optimizer.zero_grad()
            inputs = run.batch(step)[0].requires_grad_()
            (slope,) = torch.autograd.grad(model(inputs).square().sum(), inputs, create_graph=True)
            slope.square().mean().backward()
            optimizer.step()
        return model

    like_one_process(train)


@KINDS
@pytest.mark.parametrize("transform", ["grad", "jacfwd", "vmap"])
def test_sync_batch_norm_under_torch_func(like_one_process, kind, transform):
    def train(run):
        model = normed(run, kind, track_running_stats=False)
        optimizer = run.wrap(model, sgd(model.parameters()))

        def loss(weights, inputs):
            return (func.functional_call(model, weights, inputs) - 1).square().mean()

        def of_two_batches(weights, inputs):
            return func.vmap(loss, (None, 0))(weights, torch.stack([inputs, inputs.sin()])).sum()

        for step in range(STEPS):
            weights = {name: p.detach() for name, p in model.named_parameters()}
            derive = func.jacfwd if transform == "jacfwd" else func.grad
            found = derive(of_two_batches if transform == "vmap" else loss)(
                weights, run.batch(step)[0]
            )
            for name, parameter in model.named_parameters():
                parameter.grad = found[name].contiguous()
            optimizer.step()
        return model

    like_one_process(train)


@pytest.mark.parametrize("how", ["script", "trace", "saved"])
def test_sync_batch_norm_in_torchscript(like_one_process, how):
    def train(run):
        model = normed(run)
        with without_torchs_warnings():
            if how == "trace" and run.distributed:
                state = {name: value.clone() for name, value in model.state_dict().items()}
                model = torch.jit.trace(model, run.batch(0)[0], check_trace=False)
                model.load_state_dict(state)
            elif run.distributed:
                model = torch.jit.script(model)
            if how == "saved" and run.distributed:
                torch.jit.save(model, file := io.BytesIO())
                model = torch.jit.load(io.BytesIO(file.getvalue()))
        run.steps(model, run.wrap(model, sgd(model.parameters())), range(6))
        return model

    like_one_process(train)
