"""Hugging Face's `Trainer`, with Rondel's optimizer in place of DDP.

trainer = rondel.transformers.Trainer(model, args, rondel={"shard": True})
"""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch

from rondel import _extras
from rondel._runtime import world
from rondel._trainers import torch_group, whole_weights
from rondel._trainers.replicas import Replicas
from rondel.torch._optimizer import trainers

_extras.require("transformers", "transformers", "accelerate")

import transformers  # noqa: E402

from rondel.accelerate import adopt, refuse_rivals  # noqa: E402

__all__ = ["Trainer"]


class Trainer(trainers.Aware, transformers.Trainer):
    """Takes the arguments of Hugging Face's class, and in `rondel` the options of `distribute`."""

    def __init__(self, *args: Any, rondel: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self._replicas = Replicas(rondel)
        if self._replicas.options.get("overlap_forward"):
            raise ValueError(
                "overlap_forward=True cannot be used with this Trainer, which takes the norm of "
                "all gradients before each step"
            )
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        refuse_rivals(
            {
                "deepspeed_plugin": args.deepspeed or None,
                "fsdp_plugin": args.fsdp or None,
                "parallelism_config": args.parallelism_config,
            }
        )
        if self._replicas.options.get("shard") and getattr(args, "enable_jit_checkpoint", False):
            raise ValueError(
                "enable_jit_checkpoint lets each rank save when its own signal comes, but with "
                "shard=True all ranks must save at the same step. Use save_steps."
            )
        torch_group.join(timedelta(seconds=args.ddp_timeout), replaces=args.ddp_backend is None)
        if args.world_size != world.size():
            # The arguments have looked for other ranks as they were made, and found none.
            args.use_cpu = args.use_cpu or not torch.accelerator.is_available()
            args.dataloader_pin_memory &= not args.use_cpu
            del args._setup_devices
            _ = args.device
        super().create_accelerator_and_postprocess()
        adopt(self.accelerator, self._replicas, trainers.TRANSFORMERS)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        output = super().train(*args, **kwargs)
        self.optimizer.optimizer.average_weights()
        return output

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        if state_dict is None and whole_weights.is_spread(self.model):
            state_dict = self.accelerator.get_state_dict(self.model)
        super()._save(output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._replicas.options.get("shard") and not self.args.should_save:
            self.optimizer.state_dict()  # The ranks that write are gathering the state.
        super()._save_optimizer_and_scheduler(output_dir)
