"""Fills a model from a checkpoint or from safetensors files. Each rank reads only its own part."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rondel import _checks
from rondel._runtime.process_sets import ProcessSet, global_process_set
from rondel._storage.checkpoint import index
from rondel.torch._checkpoints import background, names, safetensors_files, saved
from rondel.torch._checkpoints.participants import Participants
from rondel.torch._checkpoints.saved import Plan
from rondel.torch._state import stored, weights
from rondel.torch._state.boxes import Box, box_of
from rondel.torch._state.pieces import Split, fill, is_dense
from rondel.torch._state.weights import Weights

_MOST_LISTED = 5


def load_weights(
    path: str | os.PathLike,
    model: nn.Module,
    *,
    strict: bool = True,
    process_set: ProcessSet = global_process_set,
) -> tuple[list[str], list[str]]:
    """Fill the model in place, at any stage. Every rank calls this, and reads only its own part.

    `path` is a checkpoint's folder, a safetensors file, or a folder of such files. The result is
    the names that only the model has, and those that only the files have. Unless `strict=False`,
    any such name is a `RondelError`, and nothing changes.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a path and then a model, but got {type(model).__name__}")
    strict, source = _checks.flag("strict", strict), Path(path)
    ranks = Participants(process_set, "load_weights()")
    background.finish(ranks)
    missing: list[str] = []
    unexpected: list[str] = []

    def plan(found: Weights, ties: Mapping[str, str]) -> Plan:
        own = model.state_dict()
        found = found | {name: found[kept] for name, kept in ties.items() if name not in found}
        matched = names.match(model, own, found)
        chosen = _with_ties(own, {name: found[its] for name, its in matched.items()})
        used = {*matched.values(), *ties, *(ties.get(name) for name in matched.values())}
        missing[:] = [name for name in own if name not in chosen]
        unexpected[:] = names.unexpected(model, (name for name in found if name not in used))
        if (strict and (missing or unexpected)) or (own and not chosen):
            raise ValueError(_misfit(missing, unexpected))
        kept = {name: own.pop(name) for name in missing}
        weights.require_fit(own, chosen, "file")
        for name, value in chosen.items():
            _require_same_kind(name, own[name], value)
        return weights.plan_load(model, own, chosen, kept)

    is_seen = os.path.exists(source), os.path.exists(source / index.NAME) or _has_saves(source)
    everyone = ranks.gather(is_seen)
    if not any(exists for exists, _ in everyone):
        raise FileNotFoundError(f"there are no weights in {source}: no such file or folder")
    if any(is_checkpoint for _, is_checkpoint in everyone):
        saved.load_latest(source, ranks, lambda save: plan(save.weights(), {}), ("rank-", "own-"))
    else:
        saved.run(source, ranks, lambda: plan(*safetensors_files.read(source)))
    return missing, unexpected


def _has_saves(folder: Path) -> bool:
    try:
        return bool(index.saves_in(folder))
    except OSError:
        return False


def _with_ties(own: Weights, chosen: Weights) -> Weights:
    """Give the value of a tied weight to all of its names. A file often has only one of them."""
    tied: dict[Any, list[str]] = {}
    for name, key in weights.ties_of(own).items():
        tied.setdefault(key, []).append(name)
    for group in tied.values():
        if present := [name for name in group if name in chosen]:
            for other in present[1:]:
                if _differ(own[other], chosen[present[0]], chosen[other]):
                    raise ValueError(
                        f"the model ties {other} to {present[0]}, but the file's differ"
                    )
            chosen = dict.fromkeys(group, chosen[present[0]]) | chosen
    return chosen


def _differ(target: torch.Tensor, *values: Any) -> bool:
    """Compare this rank's part of two saved tensors, a little at a time."""
    if not all(isinstance(v, Split) or is_dense(v) for v in values):
        return False
    if any(value.shape != target.shape for value in values):
        return False  # The shape is reported later.
    splits = [v if isinstance(v, Split) else Split.of(v, v.shape) for v in values]

    def read(split: Split, box: Box) -> torch.Tensor:
        new = torch.empty(box.size, dtype=target.dtype, device="cpu")
        fill(new.view(box.shape), box, split.pieces(box))
        return new.view(torch.uint8)

    slabs = box_of(target).slabs(stored.BUFFER // target.dtype.itemsize)
    return any(not torch.equal(*(read(s, slab) for s in splits)) for slab in slabs if slab.size)


def _require_same_kind(name: str, target: Any, value: Any) -> None:
    """A cast would turn the integers of a quantized model into wrong weights."""
    if torch.is_tensor(target) and isinstance(value, stored.Stored):
        here, there = target.dtype, value.dtype
        if (here.is_floating_point, here.is_complex) != (there.is_floating_point, there.is_complex):
            raise ValueError(f"{name} is of {here}, but of {there} in the file")


def _misfit(missing: list[str], unexpected: list[str]) -> str:
    parts = []
    for owner, its in ("model", missing), ("file", unexpected):
        if its:
            more = f" and {len(its) - _MOST_LISTED} more" * (len(its) > _MOST_LISTED)
            parts.append(f"only the {owner} has {', '.join(its[:_MOST_LISTED])}{more}")
    return f"{'; '.join(parts)}. With strict=False, the names that both have are loaded"
