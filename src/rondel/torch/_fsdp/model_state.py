"""Keeps `state_dict()` and `load_state_dict()` of a model right, though each rank has a part."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor, nn

from rondel.torch._comm import dtensors
from rondel.torch._fsdp.turns import Turns


def watch(root: nn.Module, turns: Callable[[], Turns], *, guards_saving: bool) -> None:
    """The ranks compare their loads at their next turn."""
    for module in root.modules():
        if any(map(dtensors.is_dtensor, module.parameters(recurse=False))):
            module.register_load_state_dict_pre_hook(functools.partial(_cut, turns))
    if guards_saving:
        root.register_state_dict_post_hook(lambda _, state, prefix, __: _guard(state, prefix))


def _cut(
    turns: Callable[[], Turns], module: nn.Module, state: dict, prefix: str, *_: object
) -> None:
    """Take this rank's part of each whole tensor. torch reports one of another shape."""
    for name, own in module.named_parameters(recurse=False, remove_duplicate=False):
        whole: Any = state.get(prefix + name)
        is_whole = isinstance(whole, Tensor) and not dtensors.is_dtensor(whole)
        if is_whole and dtensors.is_dtensor(own) and whole.shape == own.shape and not own.is_meta:
            state[prefix + name] = dtensors.spread_like(own, dtensors.part_like(own, whole))
            dtensors.note_load(own, whole)
            turns().loaded.append(own)


def _guard(state: dict[str, Any], prefix: str) -> None:
    for name, value in state.items():
        is_part = dtensors.is_dtensor(value) and not isinstance(value, nn.Parameter)
        if is_part and name.startswith(prefix):
            vars(value)["__reduce_ex__"] = functools.partial(_refuse_pickle, name)


def _refuse_pickle(name: str, _: object) -> NoReturn:
    raise TypeError(
        f"with shard=3, this rank has only a part of {name}, so a file would lack the rest. On "
        "every rank, call export_weights(path, model), or save_checkpoint()."
    )
