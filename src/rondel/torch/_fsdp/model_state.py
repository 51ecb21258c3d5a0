"""Keeps `state_dict()` and `load_state_dict()` of a model right, though each rank has a part."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor, nn

from rondel.torch._comm import dtensors
from rondel.torch._fsdp import mesh
from rondel.torch._fsdp.turns import Turns

_REMEDY = "On every rank, call export_weights(path, model) or save_checkpoint()"


def watch(root: nn.Module, turns: Callable[[], Turns], *, guards_saving: bool) -> None:
    """The ranks compare their loads at their next turn."""
    for module in root.modules():
        if any(map(dtensors.is_dtensor, module.parameters(recurse=False))):
            _Load(module, turns)
    if guards_saving:
        _guard_pickles()
        vars(root)["__deepcopy__"] = _refuse_copy
        if callable(save := getattr(root, "save_pretrained", None)):
            vars(root)["save_pretrained"] = _needing_state(save)


class _Load:
    """Lets one module load whole tensors."""

    def __init__(self, module: nn.Module, turns: Callable[[], Turns]) -> None:
        self._turns = turns
        self._wholes: dict[str, Tensor] = {}
        module.register_load_state_dict_pre_hook(self._cut)
        module.register_load_state_dict_post_hook(self._note)

    def _cut(self, module: nn.Module, state: dict, prefix: str, *_: object) -> None:
        """Take this rank's part of each whole tensor. torch reports one of another shape."""
        for name, own in module.named_parameters(recurse=False, remove_duplicate=False):
            whole: Any = state.get(prefix + name)
            is_whole = isinstance(whole, Tensor) and not dtensors.is_dtensor(whole)
            if (
                is_whole
                and dtensors.is_dtensor(own)
                and whole.shape == own.shape
                and not own.is_meta
            ):
                state[prefix + name] = dtensors.spread_like(own, dtensors.part_like(own, whole))
                self._wholes[name] = whole

    def _note(self, module: nn.Module, _: object) -> None:
        """FSDP's own hook comes before this one, and may give the part new memory."""
        while self._wholes:
            name, whole = self._wholes.popitem()
            (loaded := dtensors.loaded_into(getattr(module, name)))[:] = [whole]
            self._turns().loaded.append(loaded)


@functools.cache
def _guard_pickles() -> None:
    """A pickle of a DTensor has only this rank's part, which `torch.save` would not mention."""
    from torch.distributed.tensor import DTensor

    @functools.wraps(plain := DTensor.__reduce_ex__)
    def reduce(tensor: Any, protocol: Any) -> Any:
        if mesh.is_own(tensor.device_mesh) and not all(p.is_replicate() for p in tensor.placements):
            raise TypeError(
                f"with shard=3, this rank has only a part of a tensor of shape {list(tensor.shape)}"
                f", so a file would lack the rest. {_REMEDY}, or take the tensor's full_tensor()."
            )
        return plain(tensor, protocol)

    DTensor.__reduce_ex__ = reduce  # type: ignore[method-assign]


def _refuse_copy(_: object) -> NoReturn:
    raise TypeError(
        "a model with shard=3 cannot be copied. Copy it before distribute. To keep an average of "
        "the weights in that copy, update it from each parameter's full_tensor(), on every rank."
    )


def _needing_state(save: Callable) -> Callable:
    @functools.wraps(save)
    def save_pretrained(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("state_dict") is None:
            raise TypeError(
                f"with shard=3, save_pretrained would see only this rank's parts. {_REMEDY}, or "
                "pass whole tensors as state_dict=."
            )
        return save(*args, **kwargs)

    return save_pretrained
