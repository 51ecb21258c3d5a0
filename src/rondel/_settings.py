"""Settings from the environment. They are read once, at `init()`, and compared across ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

from rondel import _core
from rondel._errors import MismatchError, RondelError

ALGORITHMS = ("auto", *_core.allreduce_algorithms(), "vendor")
TRANSPORTS = ("auto", "shm", "mpi", "nccl")


@dataclass(frozen=True)
class Settings:
    """Each field is the variable RONDEL_<FIELD>."""

    algorithm: str = "auto"
    """For every allreduce that does not name its own."""
    transport: str = "auto"
    """`auto` is shared memory within a host, MPI between hosts, and NCCL between GPUs."""

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> "Settings":
        return cls(
            algorithm=_choice(environment, "RONDEL_ALGORITHM", ALGORITHMS),
            transport=_choice(environment, "RONDEL_TRANSPORT", TRANSPORTS),
        )

    def variables(self) -> dict[str, object]:
        return {f"RONDEL_{field.name.upper()}": getattr(self, field.name) for field in fields(self)}


def _choice(environment: Mapping[str, str], variable: str, choices: Sequence[str]) -> str:
    text = environment.get(variable, "")
    choice = text.strip().lower() or choices[0]
    if choice not in choices:
        raise RondelError(f"{variable} is {text!r}, but must be one of: {', '.join(choices)}")
    return choice


def require_equal(by_rank: Sequence[Mapping[str, object]]) -> None:
    """Raises if some name does not have the same value on every rank."""
    for name in by_rank[0]:
        sides: dict[object, list[int]] = {}
        for rank, values in enumerate(by_rank):
            sides.setdefault(values.get(name), []).append(rank)
        if len(sides) > 1:
            rows = "".join(f"  {_core.rank_list(who)}  {value}\n" for value, who in sides.items())
            raise MismatchError(
                f"ranks disagree on {name}\n{rows}It must be the same on every host. To pass a "
                "variable to all ranks, use mpirun -x NAME (Open MPI) or -genv NAME VALUE (MPICH)."
            )
