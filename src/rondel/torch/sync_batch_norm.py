"""Batch norm over the batches of all ranks, on the CPU and on GPUs."""

from typing import Any

import torch
from torch import Tensor, nn

from rondel._runtime.process_sets import ProcessSet, global_process_set
from rondel.torch._comm.total import Total, number_of, total_
from rondel.torch._internals import BatchNorm, is_transformed

__all__ = ["SyncBatchNorm"]

_TORCH_LAYERS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


class SyncBatchNorm(BatchNorm):
    """A batch norm that trains on the statistics of all ranks' batches, even uneven or empty ones.

    In evaluation it never communicates. `process_set` chooses the ranks, and the other arguments
    are those of `torch.nn.BatchNorm2d`.
    """

    # A layer that Horovod pickled has no process set of its own.
    process_set: ProcessSet = global_process_set
    __jit_ignored_attributes__ = ("process_set",)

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

    def __prepare_scriptable__(self) -> "SyncBatchNorm":
        self._set_number = number_of(self.process_set)
        return self

    def _check_input_dim(self, input: Tensor) -> None:
        _check_shape(input, self.num_features)

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            _check_shape(input, self.num_features)
            mean, variance = self.running_mean, self.running_var
            if not self.training:
                is_own = mean is None
                return nn.functional.batch_norm(
                    input, mean, variance, self.weight, self.bias, is_own, 0.0, self.eps
                )
            sums = torch.ops.rondel.total(_sums(input), "batch norm statistics", self._set_number)
            _track(sums, mean, variance, self.num_batches_tracked, self.momentum)
            return _apply_statistics(input, sums, self.weight, self.bias, self.eps)
        return self._eager(input)

    @torch.jit.unused
    def _eager(self, input: Tensor) -> Tensor:
        if not self.training or self.process_set.size() == 1:
            return super().forward(input)
        return normalize(self, input, self.process_set)


def normalize(layer: Any, input: Tensor, process_set: ProcessSet) -> Tensor:
    """Run a batch norm's training pass on the statistics of all ranks. The host reads none."""
    _check_shape(input, layer.num_features)
    # The name differs, so that an evaluation on one rank cannot pair with the others' training.
    how = "" if torch.is_grad_enabled() else " under no_grad, but without model.eval()"
    name, operands = f"batch norm statistics{how}", (layer.weight, layer.bias, layer.eps)
    if torch.jit.is_tracing() or is_transformed():
        total = Total.apply if is_transformed() else torch.ops.rondel.total
        sums = total(_sums(input), "batch norm statistics", number_of(process_set))
        output = _apply_statistics(input, sums, *operands)
    else:
        sums = total_(_sums(input.detach()), name, process_set)
        output = _Normalize.apply(input, layer.weight, layer.bias, layer.eps, sums, process_set)
    if layer.track_running_stats:
        _track(
            sums, layer.running_mean, layer.running_var, layer.num_batches_tracked, layer.momentum
        )
    return output


# TorchScript compiles the following functions too.


def _check_shape(input: Tensor, channels: int) -> None:
    if input.dim() < 2 or input.shape[1] != channels:
        raise ValueError(
            f"expected an input of shape [N, {channels}, ...], but got {list(input.shape)}"
        )


def _math_type(input: Tensor) -> torch.dtype:
    return torch.promote_types(input.dtype, torch.float32)


def _other_axes(input: Tensor) -> list[int]:
    return [0] + list(range(2, input.dim()))  # noqa: RUF005


def _by_channel(values: Tensor, input: Tensor) -> Tensor:
    return values.to(_math_type(input)).view([-1] + [1] * (input.dim() - 2))


def _sums(input: Tensor) -> Tensor:
    """Return the count of a channel's values, then each channel's sum, then each sum of squares.

    Sums travel, so that a rank which has joined counts as an empty batch. In float64, the sum of
    squares keeps more of the variance than a float32 input has.
    """
    channels = input.shape[1]
    if input.numel() == 0:  # The empty sum keeps this rank in the backward pass.
        return input.sum().double().repeat(2 * channels + 1)
    variance, mean = torch.var_mean(input.to(_math_type(input)), _other_axes(input), correction=0)
    variance, mean = variance.double(), mean.double()
    moments = torch.cat([torch.ones_like(mean[:1]), mean, variance + mean * mean])
    return moments * (input.numel() // channels)


def _moments(sums: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and variance."""
    mean, square = (sums[1:] / sums[0].clamp(min=1)).view(2, -1).unbind()
    return mean, (square - mean * mean).clamp(min=0)


def _apply_statistics(
    input: Tensor, sums: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """Normalize with plain operations, which can be differentiated any number of times."""
    mean, variance = _moments(sums)
    output = (input - _by_channel(mean, input)) * _by_channel((variance + eps).rsqrt(), input)
    if weight is not None:
        output = output * _by_channel(weight, input)
    if bias is not None:
        output = output + _by_channel(bias, input)
    return output.to(input.dtype)


def _track(
    sums: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    momentum: float | None,
) -> None:
    if running_mean is not None and running_var is not None and batches is not None:
        count, (mean, variance) = sums[0].detach(), _moments(sums.detach())
        batches.add_(1)
        weight = (count > 1).double()  # One value has no variance.
        weight = weight / batches.double() if momentum is None else weight * momentum
        unbiased = variance * count / (count - 1).clamp(min=1)
        running_mean.copy_(running_mean.double().lerp(mean, weight))
        running_var.copy_(running_var.double().lerp(unbiased, weight))


class _Normalize(torch.autograd.Function):
    """The usual path, which keeps only the input for its backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        sums: Tensor,
        process_set: ProcessSet,
    ) -> Tensor:
        ctx.save_for_backward(input, weight, sums)
        ctx.eps, ctx.process_set = eps, process_set
        dtype = _math_type(input)
        operands = (None if t is None else t.to(dtype) for t in (*_moments(sums), weight, bias))
        mean, variance, weight_, bias_ = operands
        return nn.functional.batch_norm(input, mean, variance, weight_, bias_, eps=eps)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, sums = ctx.saved_tensors
        number, builds_graph = number_of(ctx.process_set), torch.is_grad_enabled()
        if builds_graph:  # For a second derivative, the statistics must be a part of the graph.
            sums = Total.apply(_sums(input), "batch norm statistics, again", number)
        (mean, variance), axes = _moments(sums), _other_axes(input)
        inverse = (variance + ctx.eps).rsqrt()
        centred, incoming = input - _by_channel(mean, input), incoming.to(_math_type(input))
        grad_bias = incoming.sum(axes)
        grad_weight = (incoming * centred).sum(axes) * inverse
        grad_input = None
        if ctx.needs_input_grad[0]:
            own = torch.stack([grad_bias.double(), grad_weight])
            shift, slope = Total.apply(own, "batch norm gradients", number) / sums[0].clamp(min=1)
            scale = _by_channel(inverse if weight is None else inverse * weight, input)
            slope, shift = _by_channel(-slope * inverse, input), _by_channel(shift, input)
            if builds_graph:
                grad_input = (centred * slope - shift + incoming) * scale
            else:
                grad_input = centred.mul_(slope).sub_(shift).add_(incoming).mul_(scale)
        wanted = zip((grad_input, grad_weight, grad_bias), ctx.needs_input_grad, strict=False)
        return *(gradient if is_needed else None for gradient, is_needed in wanted), *[None] * 3
