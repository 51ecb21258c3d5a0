"""Which collectives to time, in nccl-tests' words."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

# nccl-tests' name -> torch's name, and the bytes of an element.
DATATYPES = {
    "int8": ("int8", 1),
    "uint8": ("uint8", 1),
    "int32": ("int32", 4),
    "uint32": ("uint32", 4),
    "int64": ("int64", 8),
    "uint64": ("uint64", 8),
    "half": ("float16", 2),
    "bfloat16": ("bfloat16", 2),
    "float": ("float32", 4),
    "double": ("float64", 8),
}
COLLECTIVES = (
    "allreduce",
    "broadcast",
    "allgather",
    "reducescatter",
    "alltoall",
    "sendrecv",
    "barrier",
)
OPS = ("sum", "prod", "max", "min", "avg")
# Few MPI libraries take a GPU's memory, and none can be asked whether it does.
PEERS_BY_DEVICE = {"cpu": ("mpi", "gloo"), "cuda": ("nccl",)}
PEERS = tuple(peer for peers in PEERS_BY_DEVICE.values() for peer in peers)

_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}


@dataclass(frozen=True)
class Case:
    """One call on `count` elements."""

    count: int
    datatype: str
    op: str

    @property
    def size(self) -> int:
        return self.count * DATATYPES[self.datatype][1]


def parse_size(text: str) -> int:
    """The bytes in `512`, `32K`, `1.5M` or `1G`. The units are powers of 1,024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([KMG]?)", text.upper())
    size = int(float(match[1]) * _UNITS[match[2]]) if match else 0
    if size < 1:
        raise ValueError(f"expected a size of at least 1 byte, such as 8, 32K or 1G, got {text!r}")
    return size


def size_text(size: int) -> str:
    unit = max((unit for unit in _UNITS if size >= _UNITS[unit]), key=_UNITS.__getitem__)
    return f"{size / _UNITS[unit]:.4g} {unit and unit + 'i'}B"


def sizes(smallest: int, largest: int, factor: int) -> list[int]:
    found = []
    while smallest <= largest:
        found.append(smallest)
        smallest *= factor
    return found


def cases(sizes: Sequence[int], datatypes: Sequence[str], ops: Sequence[str]) -> list[Case]:
    """Every combination, once. Sizes are rounded down to whole elements, and at least one."""
    combinations = (
        Case(max(1, size // DATATYPES[datatype][1]), datatype, op)
        for datatype in datatypes
        for op in ops
        for size in sizes
    )
    return list(dict.fromkeys(combinations))
