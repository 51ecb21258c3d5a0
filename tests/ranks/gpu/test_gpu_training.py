"""Buckets among streams. The stand-in shows a missing wait every time, and a real GPU mostly."""

import pytest
import standin
import torch
from harness import peers
from harness.layouts import GPUS
from harness.training import FEATURES, OneProcess, network, sgd
from standin import posing
from torch import nn

import rondel.torch as hvd

pytestmark = [pytest.mark.layouts(*GPUS), pytest.mark.several_ranks]

ON_STANDIN, ON_A_REAL_GPU = pytest.mark.gpu("standin"), pytest.mark.gpu("cuda")


def gradients_of_one_process(model, device):
    loss = OneProcess(device).loss(model, 0)
    return torch.autograd.grad(loss, list(model.parameters()))


def warmed_up(run, **options):
    model = network(width=40)
    optimizer = run.wrap(model, sgd(model.parameters()), bucket_bytes=1000, **options)
    run.steps(model, optimizer)
    optimizer.zero_grad()
    return model, optimizer


@ON_STANDIN
@pytest.mark.layouts(GPUS[0])
@pytest.mark.parametrize("algorithm", ["auto", "ring"])
def test_a_step_returns_while_the_gpu_has_not_begun_it(run, device, algorithm):
    model, optimizer = warmed_up(run, algorithm=algorithm)
    optimizer.param_groups[0]["lr"] = 0
    expected, gpu = gradients_of_one_process(model, device), standin.calls()
    stream = gpu.new_stream(False)
    gpu.close_gate(stream)
    try:
        with posing.on_stream(stream):
            run.loss(model, 0).backward()
            optimizer.step()
        assert not torch.allclose(model[0].weight.grad, expected[0])
    finally:
        gpu.open_gate()
        gpu.synchronize(stream)
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected))


@ON_STANDIN
def test_a_bucket_waits_for_every_stream_that_wrote_to_it(run, device):
    model, gpu, usual = network(width=40), standin.calls(), posing.state.stream
    streams = [gpu.new_stream(False) for _ in range(3)]

    def switch(index):
        posing.state.stream = streams[index % 3]

    def write_late(index, parameter):
        values = parameter.grad.clone()
        parameter.grad.fill_(torch.nan)
        gpu.upload(parameter.grad.data_ptr(), values.data_ptr(), values.nbytes, streams[index % 3])

    class Finish(torch.autograd.Function):
        forward = staticmethod(lambda ctx, inputs: inputs.clone())

        @staticmethod
        def backward(ctx, incoming):
            # As autograd's engine does before its callbacks, this runs before Rondel's.
            torch.autograd.Variable._execution_engine.queue_callback(back_to_the_usual_stream)
            return incoming

    def back_to_the_usual_stream():
        posing.state.stream = usual

    nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in model.parameters()]
    for index, node in enumerate(nodes):
        node.register_prehook(lambda _, index=index: switch(index))
        node.register_hook(lambda *_, index=index, p=node.variable: write_late(index, p))
    run.wrap(model, sgd(model.parameters()), bucket_bytes=2000)
    expected = gradients_of_one_process(model, device)
    posing.state.recorded = recorded = []
    try:
        Finish.apply(run.loss(model, 0)).backward()
    finally:
        posing.state.stream, posing.state.recorded = usual, None
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected))
    assert {(p.grad.data_ptr(), usual) for p in model.parameters()} <= set(recorded)


@ON_STANDIN
def test_a_tensors_memory_waits_for_the_stream_that_takes_the_result():
    gpu, tensor = standin.calls(), torch.ones(5)
    handle = hvd.allreduce_async(tensor)
    posing.state.recorded = recorded = []
    with posing.on_stream(stream := gpu.new_stream(True)):
        result = hvd.synchronize(handle)
    posing.state.recorded = None
    assert recorded == [(tensor.data_ptr(), stream), (result.data_ptr(), stream)]


@ON_STANDIN
@pytest.mark.layouts(GPUS[0])
def test_a_bucket_of_many_tensors_is_packed_and_unpacked_at_once(run):
    model = nn.Sequential(*(nn.Linear(FEATURES, FEATURES) for _ in range(50))).double()
    run.steps(model, run.wrap(model, sgd(model.parameters())))
    before = standin.calls().count(b"launches")
    run.loss(model, 0).backward()
    assert standin.calls().count(b"launches") - before == 2


@ON_STANDIN
def test_a_model_on_two_gpus_is_refused_with_the_remedy(run, rank):
    model = network()
    posing.place(model[2].bias, rank + 1)
    places = rf"0\.weight is on cuda:{rank}, 2\.bias is on cuda:{rank + 1}"
    with pytest.raises(ValueError, match=rf"{places}.*select_gpu"):
        run.wrap(model, sgd(model.parameters()))
    hvd.allreduce(torch.ones(3))
    with pytest.raises(ValueError, match=rf"through cuda:{rank}, but was given data on cuda:7"):
        hvd.allreduce(posing.place(torch.ones(3), 7))


@ON_A_REAL_GPU
def test_a_step_never_synchronizes_the_host(run, layout):
    if layout.transport != "nccl":
        pytest.skip("staging needs the data on the host")
    model, optimizer = warmed_up(run)
    inputs, targets = run.batch(0)
    torch.cuda._sleep(4_000_000_000)
    (asleep := torch.cuda.Event()).record()
    nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()
    assert not asleep.query()
    peers.assert_same_bits(*model.parameters())


@ON_A_REAL_GPU
def test_a_layer_that_runs_late_on_a_side_stream(like_one_process):
    side = torch.cuda.Stream()

    class Aside(nn.Linear):
        def forward(self, inputs):
            main = torch.cuda.current_stream()
            side.wait_stream(main)
            inputs.record_stream(side)
            with torch.cuda.stream(side):
                outputs = super().forward(inputs)
                outputs.register_hook(lambda _: torch.cuda._sleep(100_000_000))
            main.wait_stream(side)
            outputs.record_stream(main)
            return outputs

    def train(run):
        model = nn.Sequential(network(), Aside(FEATURES, FEATURES), network()).double()
        run.steps(model, run.wrap(model, sgd(model.parameters()), bucket_bytes=1000))
        return model

    like_one_process(train)


@ON_A_REAL_GPU
def test_a_model_that_is_partly_on_the_cpu(like_one_process):
    class OnCpu(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs.cpu()).to(inputs.device)

    def train(run):
        model = nn.Sequential(network(), OnCpu(FEATURES, FEATURES, device="cpu"), network())
        run.steps(model.double(), run.wrap(model, sgd(model.parameters()), bucket_bytes=1000))
        return model

    like_one_process(train)
