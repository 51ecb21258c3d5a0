"""Training in which no gradients are reduced, since each rank steps on its own."""

import torch

import rondel
from rondel.torch._strategy.base import Trainer


class OwnSteps(Trainer):
    def describe(self) -> str:
        raise NotImplementedError

    def before_step(self) -> None:
        raise NotImplementedError

    def after_step(self) -> None:
        raise NotImplementedError

    def share_overflow(self) -> None:
        """A `GradScaler` must skip the step on all ranks, if any has a gradient that overflowed."""
        parameters = self.parameters()
        # The flag stays on the GPU, so that the host does not wait for it.
        device = next((p.device for p in parameters if p.is_cuda), torch.device("cpu"))
        gradients = [p.grad for p in parameters if p.grad is not None]
        values = [g.coalesce().values() if g.is_sparse else g for g in gradients]
        finite = [value.isfinite().all().to(device) for value in values]
        all_finite = torch.stack([*finite, torch.ones((), dtype=torch.bool, device=device)])
        all_finite = all_finite.all(0, keepdim=True)
        name = f"overflow in {self.title}"
        rondel.allreduce_(all_finite, name=name, op=rondel.Min, process_set=self.process_set)
        # One gradient that is not finite is enough for the scaler, so the smallest is spoiled.
        sized = [(v.numel(), g) for v, g in zip(values, gradients, strict=True) if v.numel()]
        if sized:
            smallest = min(sized, key=lambda pair: pair[0])[1]
            smallest.mul_(torch.where(all_finite[0], 1.0, torch.nan).to(smallest.device))
