"""Stands between FSDP and one unit's collectives, each of which must wait for its turn."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rondel.torch import _internals
from rondel.torch._fsdp import forwarders, gradients
from rondel.torch._fsdp.turns import Turns

HOOK_REFUSAL = (
    "with shard=3, autograd computes no gradient for the parameter itself, so a hook of its "
    "register_hook would never run. Use register_post_accumulate_grad_hook."
)


class Unit:
    def __init__(
        self, group: _internals.FsdpGroup, root: _internals.FsdpState, *, hides: bool
    ) -> None:
        """With `hides`, the modules show their shards between the forward and backward passes.

        FSDP keeps the outermost unit gathered for that time, and `model.zero_grad()` would miss it.
        """
        self.group, self._root, self._hides = group, root, hides
        self._is_hidden = self._is_linked = False
        group.intercept(self)

    def enrol(self, turns: Turns) -> None:
        self.turns, self._number = turns, turns.enrol(self)

    def free(self) -> None:
        self._is_hidden = False
        self.group.free()

    # FSDP calls these methods.

    def around_gather(self, plain: Callable[[], None]) -> None:
        if self.group.would_gather:
            self.turns.wait_to_gather(self._number)
        plain()

    def around_arrival(self, plain: Callable[[], None]) -> None:
        if not torch.is_inference_mode_enabled():
            plain()
        else:  # FSDP keeps the tensors that it makes here, and could not train with them later.
            with torch.inference_mode(mode=False), torch.no_grad():
                plain()
        if not self._is_linked and self.group.is_gathered:
            self._is_linked = True
            for whole, shard in zip(self.group.wholes(), self.group.shards(), strict=True):
                forwarders.link(whole, shard)  # type: ignore[arg-type]

    def around_forward_start(self, plain: Callable[[], Any]) -> Any:
        if self._is_hidden:  # The program may have written into the shards since.
            self.free()
        return plain()

    def around_forward_end(self, plain: Callable[[], Any]) -> Any:
        output = plain()
        if self._hides and self.group.is_gathered and not _internals.is_in_backward():
            if torch.is_grad_enabled():
                self._is_hidden = True
                self.group.show(shards=True)
            else:
                self.free()
        return output

    def around_backward_start(self, plain: Callable[[], None]) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "with shard=3, a backward pass cannot have create_graph=True, since the weights "
                "are gone when its graph needs them. Use shard=1."
            )
        if any(_internals.hook_tables(shard)[0] for shard in self.group.shards()):
            raise RuntimeError(HOOK_REFUSAL)
        self.turns.note_backward()
        if self._is_hidden and self.group.is_gathered:
            self.group.show(shards=False)
        self._is_hidden = False
        plain()

    def around_reduce(self, plain: Callable[[], None]) -> None:
        if self.group.reduces and any(self.has_gradients()):
            self._fill(self.turns.wait_to_reduce(self._number))
        plain()

    # `Turns` calls these methods.

    def has_gradients(self) -> list[bool]:
        return self.group.has_gradients()

    def gather_for_others(self) -> None:
        self._root.prepare()
        self.group.gather_for_others()

    def reduce_now(self, used: Sequence[bool]) -> None:
        self._fill(used)
        self.group.reduce_now()

    def end_pass(self) -> None:
        if self.group.reduces and any(self.has_gradients()):
            self.reduce_now(self.turns.wait_to_reduce(self._number))

    def _fill(self, used: Sequence[bool]) -> None:
        """Give this rank a dense gradient for each parameter that any rank has one for."""
        # FSDP adds into an earlier gradient as if that were cut like its parameter.
        for shard in (shard for shard in self.group.shards() if shard.grad is not None):
            gradients.part_of_gradient(shard)
        wholes: list[Any] = self.group.wholes()
        for whole, is_used, is_held in zip(wholes, used, self.has_gradients(), strict=True):
            if is_used and not is_held:
                whole.grad = torch.zeros_like(whole)
            elif is_held and whole.grad is not None and whole.grad.is_sparse:
                whole.grad = whole.grad.to_dense()
