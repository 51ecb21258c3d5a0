"""Deep Gradient Compression (Lin et al. 2018): top-k of the velocity that each rank has built up.

    u = m u + g,  v = v + u;  the largest of v are sent, and cleared in both u and v.

So momentum is applied before compression, and must not be applied again after it.
"""

import torch
from torch import Tensor

from rondel import _checks
from rondel.torch.compression._base import CompressionContext, Payload
from rondel.torch.compression._top_k import TopK

_FIRST_RATIO, _STAGES = 0.25, 4


class Dgc(TopK):
    """Sends the top-k of each rank's velocity. The ratio falls to `ratio` over `warmup_steps`."""

    is_repeatable = False
    scaled = "residual", "velocity"

    def __init__(
        self, ratio: float = 0.01, momentum: float | None = None, warmup_steps: int = 0
    ) -> None:
        super().__init__(ratio)
        is_number = _checks.is_real(momentum)
        if momentum is not None and not (is_number and 0 <= momentum < 1):
            raise ValueError(f"momentum must be from 0 to below 1, but is {momentum!r}")
        self.momentum = momentum
        self.warmup_steps = _checks.count("warmup_steps", warmup_steps, least=0)

    def check(self, optimizer: torch.optim.Optimizer, *, updates_copies: bool) -> None:
        for group in _with_momentum(optimizer):
            odd = [key for key in ("nesterov", "dampening", "maximize") if group.get(key)]
            odd += ["shard or master_weights"] if updates_copies else []
            odd += ["a momentum of its own"] if self.momentum is not None else []
            if odd:
                raise ValueError(
                    f"dgc applies momentum before it compresses, and cannot take SGD's over with "
                    f"{odd[0]}. Give SGD momentum=0, and pass dgc(momentum={group['momentum']})."
                )

    def after_step(self, optimizer: torch.optim.Optimizer, was_skipped: Tensor | None) -> None:
        """Take the gradient out of SGD's momentum buffer, which then holds only weight decay."""
        for group in _with_momentum(optimizer):
            for parameter in group["params"]:
                buffer = optimizer.state.get(parameter, {}).get("momentum_buffer")
                gradient = parameter.grad
                if buffer is not None and gradient is not None and not gradient.is_sparse:
                    is_sure = was_skipped is None
                    buffer.sub_(gradient if is_sure else gradient.masked_fill(was_skipped, 0))

    def _encode(self, values: Tensor, context: CompressionContext) -> Payload:
        is_sgds = self.momentum is None and "dampening" in context.group
        momentum = context.group["momentum"] if is_sgds else self.momentum
        if not momentum:
            return self._largest(values, self._ratio_at(context.step))
        if (earlier := context.earlier.get("velocity")) is None:
            velocity = torch.zeros_like(values)
        elif context.repeat:  # A late gradient must not decay the velocity a second time.
            velocity = earlier.view(-1).clone()
        else:
            velocity = earlier.view(-1) * (
                momentum if context.scale_ratio is None else momentum * context.scale_ratio
            )
            values.add_(velocity)
        if context.gradient is not None:
            velocity.view(context.gradient.shape).add_(context.gradient)
        payload = self._largest(values, self._ratio_at(context.step))
        context.kept["velocity"] = velocity.index_fill_(0, payload[0].long(), 0).view_as(
            context.values
        )
        return payload

    def _ratio_at(self, step: int) -> float:
        if step >= self.warmup_steps or self.ratio >= _FIRST_RATIO:
            return self.ratio
        stage = step * _STAGES // self.warmup_steps
        return _FIRST_RATIO * (self.ratio / _FIRST_RATIO) ** (stage / _STAGES)


def _with_momentum(optimizer: torch.optim.Optimizer) -> list[dict]:
    return [group for group in optimizer.param_groups if "dampening" in group and group["momentum"]]
