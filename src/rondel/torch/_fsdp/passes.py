"""Hooks a model that FSDP has sharded, so that the program may call it, or any part, as before."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

from rondel._runtime.process_sets import ProcessSet
from rondel.torch import _internals
from rondel.torch._fsdp import model_state, remedies, side_outputs
from rondel.torch._fsdp.turns import Stop, turns_of
from rondel.torch._fsdp.unit import Unit

_ATTRIBUTE = "_rondel_passes"


def is_sharded(module: nn.Module) -> bool:
    """Test whether the module itself has been given to `fully_shard`."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def roots_in(module: nn.Module) -> list[nn.Module]:
    """Return the outermost modules that have been given to `fully_shard`."""
    if is_sharded(module):
        return [module]
    return list(dict.fromkeys(root for child in module.children() for root in roots_in(child)))


def passes_of(root: nn.Module, process_set: ProcessSet, *, is_own: bool = False) -> "Passes":
    """Return the hooks of a root, and add them if need be. Every rank calls this."""
    if (passes := vars(root).get(_ATTRIBUTE)) is None:
        passes = vars(root)[_ATTRIBUTE] = Passes(root, is_own=is_own)
    passes.enrol(process_set)
    return passes


class Passes:
    def __init__(self, root: nn.Module, *, is_own: bool) -> None:
        """`is_own` says that Rondel has sharded the model, and not the program."""
        self._root = _internals.FsdpState(root)
        self._entered: list[bool] = []
        self.turns: Any = None
        self.units: list[Unit] = []
        for module in filter(is_sharded, root.modules()):
            groups = (g for g in _internals.FsdpState(module).groups if g.owner is None)
            self.units += [Unit(g, self._root, hides=is_own and module is root) for g in groups]
            module.register_forward_pre_hook(self._before_unit, prepend=True)
            module.register_forward_hook(self._after_unit, always_call=True)
            if is_own:
                module.register_forward_hook(_without_views, prepend=True)
            if module is not root:
                side_outputs.watch(module)
        if is_own:
            self._watch_parts(root)
        model_state.watch(root, lambda: self.turns, guards_saving=is_own)
        if callable(generate := getattr(root, "generate", None)):
            vars(root)["generate"] = self._stopping_after(generate)

    def enrol(self, process_set: ProcessSet) -> None:
        if (turns := turns_of(process_set)) is not self.turns:
            self.turns = turns
            for unit in self.units:
                unit.enrol(turns)

    def free(self) -> None:
        for unit in self.units:
            unit.free()

    @_internals.never_compiled
    def _before_unit(self, *_: object) -> None:
        self.turns.depth += 1
        self._root.prepare()
        if not _internals.is_in_backward() and self._root.has_failed_pass:
            self._recover()
            # zero_grad() could not reach the gradients that the failed pass had not reduced yet.
            for whole in (w for unit in self.units for w in unit.group.wholes() if w is not None):
                whole.grad = None

    def _recover(self) -> None:
        self._root.forget_passes()
        self.free()

    @_internals.never_compiled
    def _after_unit(self, _: nn.Module, __: object, output: object) -> None:
        self.turns.depth -= 1
        # torch calls this hook inside its handler of an exception too, with no output.
        if output is None and (error := sys.exc_info()[1]) is not None:
            remedies.add_for_forward(error)
            if self.turns.depth == 0 and not _internals.is_in_backward():
                self._recover()
        elif self.turns.depth == 0 and not _internals.is_in_backward():
            self.turns.stop(Stop.FORWARD)

    def _stopping_after(self, method: Any) -> Any:
        """Ranks that generate fewer tokens than others serve those until they have finished."""

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            if self.turns.depth == 0:
                self.turns.stop(Stop.METHOD)
            return result

        return call

    # A program may call a part of the model by itself, which needs the outermost unit's weights.

    def _watch_parts(self, root: nn.Module) -> None:
        own = {id(shard) for group in self._root.groups for shard in group.shards()}
        for module in root.modules():
            if module is not root and not own.isdisjoint(map(id, module.parameters())):
                module.register_forward_pre_hook(self._before_part, prepend=True, with_kwargs=True)
                module.register_forward_hook(self._after_part, always_call=True)

    @_internals.never_compiled
    def _before_part(self, module: nn.Module, args: tuple, kwargs: dict) -> Any:
        self._entered.append(enters := not self._root.is_in_forward)
        if not enters:
            return None
        self._before_unit()
        return self._root.enter(module, args, kwargs)

    @_internals.never_compiled
    def _after_part(self, module: nn.Module, args: tuple, output: Any) -> Any:
        if self._entered and self._entered.pop():
            output = self._root.leave(module, args, _without_views(module, args, output))
            self._after_unit(module, args, output)
        return output


@_internals.never_compiled
def _without_views(_: nn.Module, __: object, output: Any) -> Any:
    """A write into a view would drop FSDP's hook, and a view of a weight would lose its memory."""
    if not any(map(_is_unsafe, _internals.tensors_in(output))):
        return output

    def safe(tensor: Tensor) -> Tensor:
        if isinstance(_internals.base_of(tensor), nn.Parameter):
            return tensor.clone()
        return _Alias.apply(tensor) if _is_unsafe(tensor) else tensor

    return _internals.map_tensors(safe, output)


def _is_unsafe(tensor: Tensor) -> bool:
    base = _internals.base_of(tensor)
    return isinstance(base, nn.Parameter) or (base is not tensor and tensor.requires_grad)


class _Alias(torch.autograd.Function):
    """The result has its input's memory, but is no view to autograd."""

    @staticmethod
    def forward(_: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return gradient
