"""Matches the names in a file of weights with those of a model."""

import re
from collections.abc import Collection, Iterable

from torch import nn

_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")


def plain(name: str) -> str:
    """Return the name that a tensor had before `torch.compile` wrapped its module."""
    return _COMPILED.sub("", name)


def match(model: nn.Module, own: Collection[str], saved: Collection[str]) -> dict[str, str]:
    """Return the saved name of each of the model's names that has one.

    A Hugging Face model with a head keeps its body under a prefix, and a body alone does not. The
    file may be of the one and the model of the other.
    """
    by_plain = {plain(name): name for name in saved}
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    ways = str, lambda name: name.removeprefix(prefix), lambda name: prefix + name
    found = (
        {name: by_plain[way(plain(name))] for name in own if way(plain(name)) in by_plain}
        for way in ways
    )
    return max(found, key=len)


def unexpected(model: nn.Module, names: Iterable[str]) -> list[str]:
    """Leave out the buffers that the model no longer stores, and what it says it ignores."""
    patterns = list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())
    stored = {".".join(name.split(".")[-2:]) for name, _ in model.named_buffers()}
    stored -= {".".join(name.split(".")[-2:]) for name in model.state_dict()}
    patterns += [rf"(^|\.){re.escape(ending)}$" for ending in stored]
    return [name for name in names if not any(re.search(pattern, name) for pattern in patterns)]
