"""Keeps the gradients of `backward(create_graph=True)` differentiable across their average.

The reduction changes only a gradient's values, so its graph is still that of this rank's data.
`attach` puts a node for the average behind that graph. If `torch.autograd.grad` passes through the
node, as for a Hessian-vector product, its results for the parameters are averaged too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rondel._collectives import grouped, handles
from rondel._collectives.specs import Average
from rondel.torch import _internals
from rondel.torch._reducer import hooks
from rondel.torch._strategy.config import Config

_passed: list[Config] = []
"""The optimizers whose nodes the running call of `torch.autograd.grad` has passed."""


def attach(config: Config, parameters: Sequence[Tensor]) -> None:
    """Replace the reduced gradients by equal ones whose derivative is that of the average."""
    dense = [p for p in parameters if p.grad is not None and not p.grad.is_sparse]
    with torch.enable_grad():
        means = _Mean.apply(config, _as_they_are, *(p.grad for p in dense)) if dense else ()
    for parameter, mean in zip(dense, means, strict=True):
        parameter.grad = mean


@_internals.only_inner_frames_traced
def differentiate(run: Callable[[], tuple], inputs: Sequence[Any]) -> tuple:
    """Run `torch.autograd.grad`, and average what it has derived from averaged gradients."""
    _passed.clear()
    results = list(run())
    passed, _passed[:] = list(_passed), []
    indices = [
        index
        for index, (tensor, result) in enumerate(
            zip(inputs, results, strict=True) if passed else ()
        )
        if result is not None and hooks.owner_of(id(tensor)) is not None
    ]
    if indices:
        with torch.enable_grad():
            means = _Mean.apply(passed[0], _averaged, *(results[index] for index in indices))
        for index, mean in zip(indices, means, strict=True):
            results[index] = mean
    return tuple(results)


def _as_they_are(config: Config, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach() for tensor in tensors]


def _averaged(config: Config, tensors: Sequence[Tensor]) -> list[Tensor]:
    name = f"derivatives of the gradients of {config.title}, from create_graph=True"
    means: dict[int, Tensor] = {}
    for on_gpu in (False, True):
        if some := {index: t for index, t in enumerate(tensors) if t.is_cuda == on_gpu}:
            handle = grouped.start_allreduce(some.values(), name, process_set=config.process_set)
            means.update(zip(some, handles.synchronize(handle), strict=True))
    return [means[index] for index in range(len(tensors))]


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, config: Config, average: Callable, *tensors: Tensor) -> tuple:
        ctx.config = config
        return tuple(average(config, tensors))

    @staticmethod
    @_internals.not_traced
    def backward(ctx: Any, *incoming: Tensor) -> tuple:
        if ctx.config.op != Average:
            raise RuntimeError(
                "the gradients of backward(create_graph=True) can be differentiated only with "
                f"op=Average, but {ctx.config.title} has another op"
            )
        _passed.append(ctx.config)
        return None, None, *_Mean.apply(ctx.config, _averaged, *incoming)
