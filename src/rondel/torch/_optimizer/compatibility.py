"""Which of an optimizer's options go together, and why the others do not."""

from typing import Any

import torch
from torch.optim import Optimizer

from rondel._collectives.specs import Average, Sum
from rondel.torch._training.noise_monitor import GradientMonitor
from rondel.torch.averaging import Averaging
from rondel.torch.compression import _wire_of
from rondel.torch.compression._base import Method


def check(
    optimizer: Optimizer,
    plain: Any,
    compression: Any,
    op: int,
    pieces: str,
    averaging: Averaging | None,
    monitor: GradientMonitor | None,
    overlap_forward: bool,
) -> None:
    """`pieces` names the option, if any, with which the step works on other tensors."""
    is_method = isinstance(compression, Method)
    wire = None if is_method else _wire_of(compression)
    if is_method:
        _refuse(
            "this compression",
            (op not in (Average, Sum), "another op than Average or Sum", "its errors must add up"),
        )
        compression.check(optimizer, bool(pieces))
    if averaging is not None:
        if not isinstance(averaging, Averaging):
            raise TypeError(f"averaging must be such as Averaging.local_sgd(8), not {averaging!r}")
        takes_wire = wire == "" or (wire is not None and "wire" in averaging._options)
        _refuse(
            "averaging",
            (
                bool(pieces),
                pieces,
                "each rank takes a whole step of its own on the model's weights",
            ),
            (op != Average, "another op than Average", "no gradients are reduced"),
            (monitor is not None, "a monitor", "no gradients are reduced"),
            (overlap_forward, "overlap_forward=True", "no gradients are reduced"),
            (not takes_wire, "this compression", "only diloco sends changes, as fp16 or bf16"),
        )
    if monitor is not None:
        if not isinstance(monitor, GradientMonitor):
            raise TypeError(f"monitor must be a GradientMonitor, not {monitor!r}")
        why = "it compares each rank's gradient with their exact mean"
        _refuse(
            "a monitor",
            (op != Average, "another op than Average", why),
            (wire is None, "this compression", why),
            (overlap_forward, "overlap_forward=True", "it needs the whole gradient at once"),
        )
    if overlap_forward:
        is_known = plain.step.__module__.startswith("torch.optim.")
        _refuse(
            "overlap_forward=True",
            (bool(pieces), pieces, "that step needs all gradients at once"),
            (op != Average, "another op than Average", "that needs the gradients between passes"),
            (wire is None, "this compression", "only fp16 and bf16 can be cut into pieces"),
            (
                not is_known or isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam),
                plain.__name__,
                "it must be one of torch's own that update each dense parameter by itself",
            ),
        )


def _refuse(option: str, *conflicts: tuple[bool, str, str]) -> None:
    for applies, other, reason in conflicts:
        if applies:
            raise ValueError(f"{option} cannot be used with {other}, since {reason}")
