"""Buckets are reduced while backward goes on."""

import copy

import pytest
import standin
import torch
from harness import peers
from harness.layouts import FEW
from harness.training import OneProcess, network, sgd

import rondel

pytestmark = [pytest.mark.layouts(*FEW), pytest.mark.several_ranks]

WIDTH = 300


def backward_with_pause(run, model, pause):
    """Call `pause()` inside backward, when all layers but the first have their gradients."""
    inputs, targets = run.batch(0)
    hidden = model[0](inputs)
    seen = []
    hidden.register_hook(lambda gradient: seen.append((pause(), model[0].weight.grad)))
    torch.nn.functional.mse_loss(model[1:](hidden), targets).backward()
    ((result, first_gradient),) = seen
    assert first_gradient is None
    return result


def operations():
    return rondel._runtime.world.current().engine.statistics()["operations"]


@pytest.mark.parametrize("earlier_steps", [0, 3])
def test_a_bucket_is_averaged_in_place_before_backward_ends(run, device, layout, earlier_steps):
    model = network(WIDTH)
    # A hook on the node is not put off, so it sees the tensor that autograd made.
    # A second tensor on its memory, as from detach(), would make Rondel reduce a copy.
    gradients = []
    node = torch.autograd.graph.get_gradient_edge(model[4].weight).node
    node.register_hook(lambda *_: gradients.append(model[4].weight.grad))
    optimizer = run.wrap(model, sgd(model.parameters(), lr=0.01), bucket_bytes=1000)
    run.steps(model, optimizer, range(earlier_steps))
    optimizer.zero_grad()

    twin = network(WIDTH)
    twin.load_state_dict(copy.deepcopy(model.state_dict()))
    OneProcess(device).loss(twin, 0).backward()
    before = operations()

    def averaged():
        if layout.gpu == "standin":
            standin.calls().run_ahead()
        right = torch.allclose(gradients[-1], twin[4].weight.grad, rtol=0, atol=1e-13)
        return right and operations() > before

    assert backward_with_pause(run, model, lambda: peers.wait_until(averaged))
    assert model[4].weight.grad.data_ptr() == gradients[-1].data_ptr()


def test_a_single_bucket_waits_for_its_last_gradient(run):
    model = network(WIDTH)
    optimizer = run.wrap(model, sgd(model.parameters(), lr=0.01), bucket_bytes=1 << 30)
    run.steps(model, optimizer)
    optimizer.zero_grad()
    before = operations()

    def look():
        peers.meet()
        return operations()

    assert backward_with_pause(run, model, look) == before
    assert operations() > before


def test_buckets_follow_the_order_of_backward_not_of_the_parameters(run):
    model = network(WIDTH)
    optimizer = run.wrap(model, sgd(list(model.parameters())[::-1], lr=0.01), bucket_bytes=1000)
    run.steps(model, optimizer)
    optimizer.zero_grad()
    before = operations()
    assert backward_with_pause(run, model, lambda: peers.wait_until(lambda: operations() > before))


def test_a_steady_loop_never_negotiates(run, counted):
    model = network(WIDTH)
    optimizer = run.wrap(model, sgd(model.parameters(), lr=0.01), bucket_bytes=1000)
    run.steps(model, optimizer)
    with counted() as counts:
        run.steps(model, optimizer)
    assert counts["negotiations"] == 0
    assert "bucket" in optimizer.describe()
