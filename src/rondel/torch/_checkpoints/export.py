"""Writes a model's weights as one safetensors file.

The first rank writes the file from start to end, and the others send it their parts a slab at a
time. So no rank holds more than a slab of another's weights, and the hosts need share no disk.
"""

import copy
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rondel._collectives import rooted
from rondel._errors import RondelError
from rondel._runtime.process_sets import ProcessSet, global_process_set
from rondel._storage.durable import replacing, sync_folder
from rondel.torch._checkpoints import contents, names, safetensors_files
from rondel.torch._checkpoints.contents import Holders
from rondel.torch._checkpoints.participants import Participants
from rondel.torch._comm.dtensors import is_dtensor
from rondel.torch._comm.tensors import ADAPTER
from rondel.torch._state import local, stored, weights
from rondel.torch._state.boxes import Box, box_of, own_part
from rondel.torch._state.pieces import is_dense


def export_weights(
    path: str | os.PathLike, model: nn.Module, *, process_set: ProcessSet = global_process_set
) -> None:
    """Write the model's `state_dict()` as plain safetensors, at any stage. Every rank calls this.

    A `path` that ends in `.safetensors` is the file. Any other is a folder, which gets
    `model.safetensors` and, for a Hugging Face model, its configuration.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a path and then a model, but got {type(model).__name__}")
    path, ranks = Path(path), Participants(process_set, "export_weights()")
    is_folder = path.suffix != safetensors_files.SUFFIX
    file = path / safetensors_files.NAME if is_folder else path
    tensors: dict[str, Tensor] = {}
    boxes: dict[str, Box] = {}

    def require(problem: str | None) -> None:
        if problem:
            raise RondelError(f"cannot export to {file}, which is as it was: {problem}")

    def look() -> None:
        tensors.update(_tensors_of(model, ranks))
        boxes.update({name: box_of(t) for name, t in tensors.items() if is_dtensor(t)})

    require(ranks.attempt(look))
    split = contents.holders(boxes, ranks)
    forms = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}
    first_forms, ties = ranks.gather((forms, _ties(tensors)) if ranks.is_first else None)[0]

    def check() -> None:
        for name in sorted({name for name, _ in forms.items() ^ first_forms.items()}):
            raise ValueError(f"{name} is not as on the first rank")
        contents.require_whole(split, {name: tensors[name].shape for name in boxes})

    require(ranks.attempt(check))
    # With the widest elements first, every tensor is aligned.
    order = sorted((n for n in first_forms if n not in ties), key=lambda n: -forms[n][0].itemsize)
    slabs = (slab for name in order for slab in _slabs(tensors[name], split.get(name), ranks))

    def write() -> None:
        try:
            if ranks.is_first:
                header = safetensors_files.header({name: forms[name] for name in order}, ties)
                _write(file, header, slabs, model if is_folder else None)
        finally:
            for _ in slabs:  # The other ranks must get to their end.
                pass

    require(ranks.attempt(write))
    if problem := ranks.attempt_on_first(lambda: sync_folder(file.parent)):
        raise RondelError(f"{file} may not be on the disk yet: {problem}")


def _tensors_of(model: nn.Module, ranks: Participants) -> dict[str, Tensor]:
    state = model.state_dict()
    local.learn_ignored(model)
    if ranks.count > 1 and local.any_of([*model.parameters(), *model.buffers()], ranks.process_set):
        raise ValueError("tensors that were given to mark_local() need save_checkpoint()")
    for name, value in state.items():
        if (
            not torch.is_tensor(value)
            or nn.parameter.is_lazy(value)
            or not is_dense(own_part(value))
        ):
            raise ValueError(f"{name} is no dense tensor with values, so use save_checkpoint()")
        if value.dtype not in safetensors_files.DTYPES.values():
            raise ValueError(f"{name} is of {value.dtype}, which safetensors cannot hold")
    return {names.plain(name): value for name, value in state.items()}


def _ties(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Return the first name of each tensor that comes again under another."""
    first: dict[Any, str] = {}
    kept = {name: first.setdefault(key, name) for name, key in weights.ties_of(tensors).items()}
    return {name: its for name, its in kept.items() if its != name}


def _slabs(tensor: Tensor, holders: Holders | None, ranks: Participants) -> Iterator[Tensor]:
    """Yield the tensor's bytes on the first rank. Without `holders`, that rank has all of them."""
    if (holders is None and not ranks.is_first) or not tensor.numel():
        return
    whole, part = Box.whole(tensor.shape), own_part(tensor)
    holders = holders or {0: whole}
    for slab in whole.slabs(stored.BUFFER // tensor.dtype.itemsize):
        overlaps = {rank: both for rank, box in holders.items() if (both := box.overlap(slab))}
        own = overlaps.get(ranks.rank)
        sent = torch.empty(own.size if own else 0, dtype=tensor.dtype, device="cpu")
        if own:
            sent.view(own.shape).copy_(own.within(holders[ranks.rank]).cut(part))
        data = sent.view(torch.uint8)
        if list(overlaps) != [0]:
            data = rooted.gather(ADAPTER, data, ranks.ranks[0], ranks.name, ranks.process_set)
        if ranks.is_first:
            yield _arranged(data, slab, list(overlaps.values()), tensor.dtype)


def _arranged(data: Tensor, slab: Box, boxes: list[Box], dtype: torch.dtype) -> Tensor:
    if len(boxes) == 1:
        return data
    new = torch.empty_like(data)
    for box, run in zip(boxes, data.view(dtype).split([box.size for box in boxes]), strict=True):
        box.within(slab).cut(new.view(dtype).view(slab.shape)).copy_(run.view(box.shape))
    return new


def _write(file: Path, header: bytes, slabs: Iterator[Tensor], model: nn.Module | None) -> None:
    """With a `model`, the folder also gets what `from_pretrained` needs beside the weights."""
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary = file.with_name(f".{file.name}.{uuid.uuid4().hex}")
    with replacing(file, temporary), temporary.open("wb") as opened:
        opened.write(header)
        for slab in slabs:
            opened.write(slab.numpy().data)
        opened.flush()
        os.fsync(opened.fileno())
        if model is not None:
            _write_configuration(model, file.parent)


def _write_configuration(model: nn.Module, folder: Path) -> None:
    for name in "config", "generation_config":
        if hasattr(config := getattr(model, name, None), "save_pretrained"):
            own: Any = copy.deepcopy(config)
            # transformers casts the weights to this dtype, which a cast of the model leaves stale.
            if name == "config" and hasattr(model, "dtype"):
                own.dtype = model.dtype
            own.save_pretrained(folder)
