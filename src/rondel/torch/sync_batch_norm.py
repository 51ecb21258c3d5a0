"""Batch norm over the batches of all ranks, on the CPU and on GPUs."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rondel import _collectives
from rondel._collectives.specs import Sum
from rondel._runtime.process_sets import ProcessSet, global_process_set
from rondel.torch._comm.tensors import ADAPTER
from rondel.torch._internals import BatchNorm, not_traced

__all__ = ["SyncBatchNorm"]

_TORCH_LAYERS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_layers: "weakref.WeakSet[SyncBatchNorm]" = weakref.WeakSet()


class SyncBatchNorm(BatchNorm):
    """A batch norm that trains on the statistics of all ranks' batches, even uneven or empty ones.

    In evaluation it never communicates. `process_set` chooses the ranks, and the other arguments
    are those of `torch.nn.BatchNorm2d`.
    """

    # A layer that Horovod pickled has no process set of its own.
    process_set: ProcessSet = global_process_set

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,  # noqa: FBT001, FBT002
        track_running_stats: bool = True,  # noqa: FBT001, FBT002
        *,
        process_set: ProcessSet = global_process_set,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_set = process_set
        _layers.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _layers.add(self)

    @classmethod
    def convert_sync_batchnorm(
        cls, module: nn.Module, process_set: ProcessSet = global_process_set
    ) -> Any:
        """Replace torch's batch norms in `module`, and return the module or its own replacement.

        The new layers hold the same parameters and buffers, so an optimizer made earlier works.
        """
        if not isinstance(module, nn.Module):
            raise TypeError(f"expected a model, but got {type(module).__name__}")
        replaced: dict[nn.Module, nn.Module] = {}
        for path, layer in list(module.named_modules(remove_duplicate=False)):
            if not isinstance(layer, BatchNorm) or isinstance(layer, SyncBatchNorm):
                continue
            if not any(type(layer).forward is known.forward for known in _TORCH_LAYERS):
                raise ValueError(
                    f"{path or 'the model'} is a {type(layer).__name__} with a forward of its own, "
                    "which SyncBatchNorm would lose. Build it on hvd.SyncBatchNorm instead."
                )
            if isinstance(layer.weight, nn.UninitializedParameter):
                raise ValueError(f"{path or 'the model'} is lazy: run it once before converting it")
            replaced.setdefault(layer, cls._like(layer, process_set))
        for path, layer in list(module.named_modules(remove_duplicate=False)):
            if path and layer in replaced:
                module.set_submodule(path, replaced[layer])
        return replaced.get(module, module)

    @classmethod
    def _like(cls, layer: BatchNorm, process_set: ProcessSet) -> "SyncBatchNorm":
        new = cls(
            layer.num_features,
            layer.eps,
            layer.momentum,
            layer.affine,
            layer.track_running_stats,
            process_set=process_set,
            device="meta",
        )
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(new, name, getattr(layer, name))
        return new.train(layer.training)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"expected an input of shape [N, {self.num_features}, ...], but got "
                f"{list(input.shape)}"
            )

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.process_set.size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        count, mean, variance = _statistics(input.detach(), self.process_set)
        if self.track_running_stats:
            self._track(count, mean, variance)
        return _Normalize.apply(
            input, self.weight, self.bias, count, mean, variance, self.eps, self.process_set
        )

    @torch.no_grad()
    def _track(self, count: Tensor, mean: Tensor, variance: Tensor) -> None:
        batches = self.num_batches_tracked
        running_mean, running_var = self.running_mean, self.running_var
        assert batches is not None and running_mean is not None and running_var is not None
        batches.add_(1)
        factor = 1 / batches.double() if self.momentum is None else self.momentum
        weight = (count > 1).double() * factor  # One value has no variance.
        unbiased = variance * count / (count - 1).clamp(min=1)
        for running, value in ((running_mean, mean), (running_var, unbiased)):
            running.copy_(running.double().lerp(value, weight))


def _statistics_beside(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Return the buffers of the layers whose weights are among `parameters`, in that order."""
    layers = {id(layer.weight): layer for layer in _layers}
    return [b for p in parameters if id(p) in layers for b in layers[id(p)].buffers()]


@not_traced
def _total(tensor: Tensor, name: str, process_set: ProcessSet) -> Tensor:
    return _collectives.allreduce(
        ADAPTER, tensor, name=name, op=Sum, process_set=process_set, in_place=True
    )


def _math_type(input: Tensor) -> torch.dtype:
    return torch.promote_types(input.dtype, torch.float32)


def _other_axes(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _statistics(input: Tensor, process_set: ProcessSet) -> tuple[Tensor, Tensor, Tensor]:
    """Return each channel's count, mean and variance over all ranks. The host reads none of them.

    Sums travel, so that a rank which has joined counts as an empty batch. In float64, the sum of
    squares keeps more of the variance than a float32 input has.
    """
    channels = input.shape[1]
    sums = input.new_zeros(2 * channels + 1, dtype=torch.float64)
    if input.numel():
        own = torch.var_mean(input.to(_math_type(input)), _other_axes(input), correction=0)
        variance, mean = (part.double() for part in own)
        moments = torch.cat([mean.new_ones(1), mean, variance + mean * mean])
        sums = moments * (input.numel() // channels)
    # The name differs, so that an evaluation on one rank cannot pair with the others' training.
    how = "" if torch.is_grad_enabled() else " under no_grad, but without model.eval()"
    _total(sums, f"batch norm statistics{how}", process_set)
    mean, square = (sums[1:] / sums[0].clamp(min=1)).view(2, channels)
    return sums[0], mean, (square - mean * mean).clamp(min=0)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        count: Tensor,
        mean: Tensor,
        variance: Tensor,
        eps: float,
        process_set: ProcessSet,
    ) -> Tensor:
        ctx.save_for_backward(input, weight, count, mean, variance)
        ctx.eps, ctx.process_set = eps, process_set
        dtype = _math_type(input)
        operands = (None if t is None else t.to(dtype) for t in (mean, variance, weight, bias))
        mean_, variance_, weight_, bias_ = operands
        return nn.functional.batch_norm(input, mean_, variance_, weight_, bias_, eps=eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, count, mean, variance = ctx.saved_tensors
        dtype, axes = _math_type(input), _other_axes(input)

        def by_channel(values: Tensor) -> Tensor:
            return values.to(dtype).view(-1, *[1] * (input.dim() - 2))

        inverse = (variance + ctx.eps).rsqrt()
        centred, incoming = input - by_channel(mean), incoming.to(dtype)
        grad_bias = incoming.sum(axes)
        grad_weight = (incoming * centred).sum(axes) * inverse
        grad_input = None
        if ctx.needs_input_grad[0]:
            sums = torch.stack([grad_bias.double(), grad_weight])
            sums = _total(sums, "batch norm gradients", ctx.process_set)
            shift, slope = sums / count.clamp(min=1)
            scale = inverse if weight is None else inverse * weight
            grad_input = centred.mul_(by_channel(-slope * inverse)).sub_(by_channel(shift))
            grad_input.add_(incoming).mul_(by_channel(scale))
        wanted = zip((grad_input, grad_weight, grad_bias), ctx.needs_input_grad, strict=False)
        return *(gradient if is_needed else None for gradient, is_needed in wanted), *[None] * 5
