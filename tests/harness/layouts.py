"""A layout is the shape of a job: its launcher, ranks, hosts, transport and GPUs."""

import re
from dataclasses import dataclass
from typing import NamedTuple

# GPUs are the stand-in's (see tests/standin), or with "cuda" real ones.
GPUS = ("openmpi-3-nccl-standin", "mpich-2-mpi-standin")

# Every case under tests/ranks runs at these, unless it names its own. A layout costs one import
# of torch for each rank, so each is here for something that no other shows.
EVERY = (
    "alone",
    "openmpi-1-auto",
    "openmpi-2-shm",
    "openmpi-3-shm",
    "openmpi-5-shm",
    "openmpi-2-mpi",
    "openmpi-5-mpi",
    "mpich-2-shm",
    "mpich-3-mpi",
    "openmpi-h1h2-auto",
    "openmpi-h1h2h1h2-auto",
    "mpich-h1h1h2-auto",
    "torchrun-h1h1h2-auto",
    "store-5-tcp",
    "hand-3-nccl-standin",
    *GPUS,
)

# For cases that are slow, or that test the layers above the transports.
FEW = ("alone", "openmpi-2-shm", "openmpi-3-shm", "openmpi-5-shm", "mpich-h1h1h2-auto", *GPUS)
FEW += ("torchrun-h1h1h2-auto",)

# For cases about what a training loop does, which no transport bears on.
LOOPS = ("openmpi-2-shm", "mpich-h1h1h2-auto", GPUS[0])

# Without --thorough, a function runs only at those of its layouts that are among these.
USUAL = ("openmpi-2-shm", "mpich-h1h1h2-auto", "openmpi-5-mpi", *GPUS, "alone", "openmpi-1-auto")
USUAL += ("torchrun-h1h1h2-auto", "store-5-tcp")


class Coverage(NamedTuple):
    """Where the functions of one folder of tests/ranks run, without --thorough."""

    full: tuple[str, ...]
    """The layouts that run every set of parameters."""
    sampled: tuple[str, ...] = ()
    """The layouts that run one set of parameters of each function."""


# No transport bears on a training loop, and three ranks show more mistakes than two.
_TRAINING = Coverage(full=("mpich-h1h1h2-auto", "alone"), sampled=(GPUS[0],))
_BY_FOLDER = {
    "collectives": Coverage(
        full=("openmpi-2-shm", "mpich-h1h1h2-auto", "openmpi-5-mpi", GPUS[0], "alone"),
        sampled=(GPUS[1], "openmpi-1-auto", "torchrun-h1h1h2-auto", "store-5-tcp"),
    ),
    "c10d": Coverage(full=("mpich-h1h1h2-auto",), sampled=(GPUS[0], "torchrun-h1h1h2-auto")),
    "training": _TRAINING,
    "state": _TRAINING._replace(sampled=(GPUS[0], "torchrun-h1h1h2-auto")),
}


def usual_coverage(folder, names):
    """The `Coverage` of a function in `folder` that can run at the layouts in `names`.

    If the folder's choice would leave the function no job of several ranks, the function runs in
    full at all of its usual layouts.
    """
    usual = [name for name in USUAL if name in names] or names
    coverage = _BY_FOLDER.get(folder, Coverage(full=USUAL))
    full = [name for name in usual if name in coverage.full]
    if not any(Layout.parse(name).ranks > 1 for name in full):
        full = usual
    sampled = [name for name in usual if name in coverage.sampled and name not in full]
    return Coverage(tuple(full), tuple(sampled))


@dataclass(frozen=True)
class Layout:
    name: str
    mpi: str | None
    ranks: int
    hosts: tuple[str, ...] | None
    transport: str
    gpu: str | None = None

    @property
    def has_mpi(self):
        return self.mpi in ("openmpi", "mpich")

    @classmethod
    def parse(cls, name):
        if name == "alone":
            return cls(name, None, 1, None, "auto")
        ranks, transport = r"(?:([1-9]\d*)|((?:h\d+)+))", "(auto|shm|mpi|tcp|nccl)"
        launchers = "(openmpi|mpich|torchrun|hand|store)"
        match = re.fullmatch(f"{launchers}-{ranks}-{transport}(?:-(standin|cuda))?", name)
        if not match:
            raise ValueError(
                f"{name!r} is no layout. Give 'alone' or LAUNCHER-RANKS-TRANSPORT, such as "
                "openmpi-3-shm, or mpich-h1h1h2-auto for two ranks on one host and one on another. "
                "Add -standin or -cuda for tensors on a GPU."
            )
        mpi, ranks, places, transport, gpu = match.groups()
        hosts = tuple(re.findall(r"h\d+", places)) if places else None
        return cls(name, mpi, len(hosts) if hosts else int(ranks), hosts, transport, gpu)
