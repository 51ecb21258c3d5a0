"""Training in which no gradients are reduced, since each rank steps on its own."""

import torch

import rondel
from rondel.torch._trainer import Trainer


class OwnSteps(Trainer):
    def describe(self) -> str:
        raise NotImplementedError

    def before_step(self) -> None:
        raise NotImplementedError

    def after_step(self) -> None:
        raise NotImplementedError

    def share_overflow(self) -> None:
        """A `GradScaler` must skip the step on all ranks, if any has a gradient that overflowed."""
        gradients = [p.grad for p in self.parameters() if p.grad is not None]
        values = [g.coalesce().values() if g.is_sparse else g for g in gradients]
        own = torch.tensor([not all(v.isfinite().all() for v in values)], device="cpu")
        if rondel.allreduce(
            own, name=f"overflow in {self.title}", op=rondel.Max, process_set=self.process_set
        ):
            for gradient in gradients:
                gradient.mul_(torch.nan)
