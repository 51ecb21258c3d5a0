"""What Rondel wraps in torch goes on working for code that has nothing to do with Rondel."""

import gc
import weakref

import pytest
import torch
from harness.layouts import LOOPS
from harness.training import network, sgd
from torch import nn

import rondel.torch as hvd

pytestmark = [pytest.mark.layouts(LOOPS[0]), pytest.mark.gpu(None)]


def makes_a_tensor(values: torch.Tensor) -> torch.Tensor:
    return values + torch.tensor([1.0]) + torch.as_tensor(2.0)


@pytest.fixture(autouse=True, params=["before_the_first_step", "with_an_update_put_off"])
def training(request, run):
    model = network()
    optimizer = run.wrap(model, sgd(model.parameters()), overlap_forward=True)
    run.steps(model, optimizer, range(3 * (request.param == "with_an_update_put_off")))


def test_a_whole_graph_still_compiles():
    model = network(dtype=torch.float32)
    model(inputs := torch.ones(2, 6)).sum().backward()

    def everything(inputs):
        nn.utils.clip_grad_norm_(list(model.parameters()), 0.1)
        model[0].bias.grad = model[0].bias.grad.data * 0
        return makes_a_tensor(model[2:](model[:2](inputs)))

    torch._dynamo.reset()
    found = torch.compile(everything, fullgraph=True, backend="eager")(inputs)
    torch.testing.assert_close(found, model(inputs) + 3)
    assert not model[0].bias.grad.any()


def test_constructors_and_attributes_are_still_known_to_torch():
    with torch.device("meta"):
        assert torch.tensor([1.0]).is_meta and torch.as_tensor(1).is_meta
    assert torch.jit.script(makes_a_tensor)(torch.ones(1)) == 4
    assert torch.overrides.resolve_name(torch.Tensor.data.__get__) == "torch.Tensor.data.__get__"
    assert torch.Tensor.grad.__get__ in torch.overrides.get_default_nowrap_functions()


def test_a_dropped_optimizer_is_freed_at_once(run, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    model = network()
    optimizer = hvd.distribute(model, sgd(model.parameters()))
    run.steps(model, optimizer)
    strategy = weakref.ref(optimizer._rondel.strategy)
    del optimizer
    assert strategy() is None
