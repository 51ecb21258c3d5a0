"""The names and sizes that a user can choose to measure. Collectives use nccl-tests' words."""

from collections.abc import Sequence
from dataclasses import dataclass

COLLECTIVES: tuple[str, ...] = ("allreduce", "broadcast", "allgather", "reducescatter", "alltoall")
COLLECTIVES += ("sendrecv", "barrier")
# Each of nccl-tests' types has a name in torch, and a number of bytes for an element.
DATATYPES = {f"{u}int{n}": (f"{u}int{n}", n // 8) for n in (8, 32, 64) for u in ("", "u")}
DATATYPES |= {"half": ("float16", 2), "bfloat16": ("bfloat16", 2)}
DATATYPES |= {"float": ("float32", 4), "double": ("float64", 8)}
OPS = ("sum", "prod", "max", "min", "avg")
# Few MPI libraries take a GPU's memory, and none can be asked whether it does.
PEERS_BY_DEVICE = {"cpu": ("mpi", "gloo"), "cuda": ("nccl",)}
PEERS = tuple(peer for peers in PEERS_BY_DEVICE.values() for peer in peers)
SHARED = "shared"
"""This contender is `auto`, on tensors from `hvd.empty`."""

SLOW_LINK_FAMILIES = {
    "Fewer bits": ("fp16", "bf16", "int8", "qsgd", "terngrad", "sign"),
    "Fewer values": ("top_k", "dgc", "random_k", "power_sgd"),
    "Fewer exchanges": ("local_sgd", "diloco"),
    "More overlap": ("sma", "pairs", "overlap_forward"),
}
SLOW_LINK_OPTIONS = ("none", *(name for family in SLOW_LINK_FAMILIES.values() for name in family))


@dataclass(frozen=True)
class Case:
    """One call of a collective on `count` elements."""

    count: int
    datatype: str
    op: str

    @property
    def size(self) -> int:
        return self.count * DATATYPES[self.datatype][1]


def size_text(size: int) -> str:
    power = min((size.bit_length() - 1) // 10, 3)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def sizes(smallest: int, largest: int, factor: int) -> list[int]:
    return [smallest, *sizes(smallest * factor, largest, factor)] if smallest <= largest else []


def combine(sizes: Sequence[int], datatypes: Sequence[str], ops: Sequence[str]) -> list[Case]:
    """Return every combination once. A size is rounded down to whole elements, and at least one."""
    combinations = (
        Case(max(1, size // DATATYPES[datatype][1]), datatype, op)
        for datatype in datatypes
        for op in ops
        for size in sizes
    )
    return list(dict.fromkeys(combinations))
