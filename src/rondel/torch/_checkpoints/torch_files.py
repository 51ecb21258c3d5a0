"""Opens the files that `torch.save` has written, without reading their tensors."""

import errno
import os
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rondel.torch import _internals
from rondel.torch._state.stored import Stored

_SIMPLE = type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size


def opened(path: Path) -> Any:
    """Return the file's contents, in whose lists and dicts the plain tensors are `Stored`."""
    contents = _outline(path)
    return _unmapped(path, mapped(path)) if contents is None else contents


def _outline(path: Path) -> Any:
    """Open the file without mapping it, since a map counts against `ulimit -d` and `ulimit -v`.

    Return None if the file has anything but plain tensors and simple values, or has a fault.
    """
    if not _internals.LOADS_ON_META:
        return None
    try:
        contents = torch.load(path, map_location="meta", weights_only=True)
    except Exception:  # The mapped file may still load, or else gives the better error.
        return None
    contents = _with_stored(path, contents, _internals.offsets_in_file(str(path)))
    return contents if _is_simple(contents, set()) else None


def mapped(path: Path) -> Any:
    """Return the file's contents, whose tensors are views of the mapped file."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        others = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        raise ValueError(
            f"{path.name} may hold only tensors, numbers, strings, lists and dicts, not {others}. "
            "Convert those, or allow them with torch.serialization.add_safe_globals"
        ) from None
    except RuntimeError as error:
        if os.strerror(errno.ENOMEM) in str(error):
            raise OSError(errno.ENOMEM, f"there is no memory to map {path}") from None
        raise ValueError(f"{path} is damaged: {error}") from None


def _unmapped(path: Path, contents: Any) -> Any:
    offset_at = _offsets_in(path)
    return _with_stored(path, contents, lambda tensor: offset_at(tensor.data_ptr()))


def _with_stored(path: Path, contents: Any, offset_of: Callable[[Tensor], int | None]) -> Any:
    """Make the plain tensors in the lists and dicts `Stored`, in place."""
    seen: dict[int, tuple[Any, Any]] = {}

    def convert(value: Any) -> Any:
        if id(value) in seen:
            return seen[id(value)][1]
        if isinstance(value, dict | list):
            seen[id(value)] = value, value
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                value[key] = convert(value[key])
        if type(value) is not Tensor or value.layout != torch.strided or value.is_quantized:
            return value
        is_special = value.is_nested or value.is_conj() or value.is_neg() or vars(value)
        if is_special or (offset := offset_of(value)) is None:
            return value
        stored = Stored(path, offset, value.dtype, value.shape, value.stride(), value.requires_grad)
        seen[id(value)] = value, stored
        return stored

    return convert(contents)


def _is_simple(value: Any, seen: set[int]) -> bool:
    """Test whether the value has nothing that is left on the meta device."""
    if type(value) in (*_SIMPLE, Stored) or id(value) in seen:
        return True
    if type(value) not in (dict, OrderedDict, Counter, list, tuple):
        return False
    seen.add(id(value))
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    attributes = getattr(value, "__dict__", {}).values()
    return all(_is_simple(part, seen) for part in [*parts, *attributes])


def _offsets_in(path: Path) -> Callable[[int], int | None]:
    """torch does not tell where a tensor lies in its file, but the kernel's list of maps does."""
    real = path.resolve()
    name, maps = os.fsencode(f"/{real.parent.name}/{real.name}"), []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        if line.endswith(name):
            addresses, _, offset, *_ = line.split()
            start, stop = (int(address, 16) for address in addresses.split(b"-"))
            maps.append((range(start, stop), int(offset, 16) - start))
    return lambda address: next((address + shift for its, shift in maps if address in its), None)
