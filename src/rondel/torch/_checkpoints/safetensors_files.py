"""Reads and writes the headers of safetensors files.

A file is the length of its header in eight bytes, least first; the header, which is JSON with each
tensor's dtype, shape and range of bytes; and those bytes, with no gaps. The library of that name
maps a whole file to read it, and writes only tensors that one process holds whole.
"""

import json
import math
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from rondel.torch._state.stored import Stored

SUFFIX = ".safetensors"
NAME = f"model{SUFFIX}"
_MOST_HEADER = 100_000_000
_LENGTH = struct.Struct("<Q")
_METADATA = "__metadata__"
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


def header(
    forms: Mapping[str, tuple[torch.dtype, Sequence[int]]], ties: Mapping[str, str]
) -> bytes:
    """Return the start of a file with these tensors. `ties` gives other names of the tensors."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    entries: dict[str, Any] = {_METADATA: {**ties, "format": "pt"}}
    end = 0
    for name, (dtype, shape) in forms.items():
        start, end = end, end + dtype.itemsize * math.prod(shape)
        entries[name] = {"dtype": names[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MOST_HEADER:
        raise ValueError(f"the header has {len(text)} bytes, and safetensors allows {_MOST_HEADER}")
    return _LENGTH.pack(len(text)) + text


def read(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """Return the tensors of a file or a folder, and the other names that tied ones have."""
    tensors: dict[str, Stored] = {}
    notes: dict[str, str] = {}
    for file in _files_in(path) if path.is_dir() else [path]:
        found, its_notes = _read_file(file)
        for name in sorted(found.keys() & tensors.keys()):
            raise ValueError(
                f"both {tensors[name].path.name} and {file.name} have {name}: name one file"
            )
        tensors, notes = tensors | found, notes | its_notes
    return tensors, {name: kept for name, kept in notes.items() if kept in tensors}


def _files_in(folder: Path) -> list[Path]:
    """An index may be left from an earlier model, so transformers too prefers the one file."""
    index = folder / f"{NAME}.index.json"
    if not index.exists():
        if not (files := sorted(folder.glob(f"*{SUFFIX}"))):
            raise ValueError(f"it holds neither a checkpoint nor a file that ends in {SUFFIX}")
        return files
    if (folder / NAME).exists():
        return [folder / NAME]
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        files = [folder / name for name in names]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{index} is damaged: it is no JSON with a weight_map") from None
    for name, file in zip(names, files, strict=True):
        if file.name != name or not file.is_file():
            raise ValueError(f"{index.name} names {name}, which is no file in that folder")
    return files


def _read_file(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    size = path.stat().st_size
    with path.open("rb") as file:
        (length,) = _LENGTH.unpack(file.read(_LENGTH.size).ljust(_LENGTH.size))
        if length > min(_MOST_HEADER, size - _LENGTH.size):
            raise _damaged(path, "it does not begin with the length of a header")
        text = file.read(length)
    try:
        entries = json.loads(text)
        notes = {name: str(note) for name, note in (entries.pop(_METADATA, None) or {}).items()}
        listed = sorted(map(_entry, entries.items()))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise _damaged(path, "its header is not the JSON of tensors") from None
    tensors, first, end = {}, _LENGTH.size + length, 0
    for start, stop, name, kind, shape in listed:
        if (dtype := DTYPES.get(kind)) is None:
            raise ValueError(f"{name} in {path} has the dtype {kind}, which Rondel cannot read")
        if start != end or stop - start != dtype.itemsize * math.prod(shape):
            raise _damaged(path, f"the bytes of {name} do not fit its shape, or its place")
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        tensors[name], end = Stored(path, first + start, dtype, shape, strides), stop
    if first + end != size:
        raise _damaged(path, f"it has {size} bytes, but its header describes {first + end}")
    return tensors, notes


def _entry(item: tuple[str, Any]) -> tuple[int, int, str, str, tuple[int, ...]]:
    name, entry = item
    (start, stop), shape = entry["data_offsets"], tuple(entry["shape"])
    if not all(type(number) is int and number >= 0 for number in (start, stop, *shape)):
        raise ValueError(name)
    return start, stop, name, str(entry["dtype"]), shape


def _damaged(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path} is damaged, or is no safetensors file: {cause}")
