"""Opens the files that `torch.save` has written, without reading their tensors."""

import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rondel.torch._comm.broadcast import is_plain
from rondel.torch._state.stored import Stored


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
        raise ValueError(f"{path} is damaged: {error}") from None


def unmapped(path: Path, contents: Any) -> Any:
    """Make the plain tensors in the lists and dicts of a mapped file `Stored`, in place."""
    offset_of = _offsets_in(path)

    def convert(value: Any) -> Any:
        if isinstance(value, dict | list):
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                value[key] = convert(value[key])
        if type(value) is not torch.Tensor or not is_plain(value) or value.is_nested:
            return value
        offset = offset_of(value.data_ptr())
        if offset is None or value.is_conj() or value.is_neg() or vars(value):
            return value
        return Stored(path, offset, value.dtype, value.shape, value.stride(), value.requires_grad)

    return convert(contents)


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
