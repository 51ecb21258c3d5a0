"""Before MPI starts, a process learns of its peers from launchers' variables and from torch."""

import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

from rondel._errors import RondelError

OPEN_MPI = "Open MPI's mpirun"
_PMI = "MPICH's mpiexec, or another PMI launcher,"
_TORCH = "torchrun, or whoever sets torch's variables,"

# These variables hold a job's size. Inner launchers come first, since mpirun may run under srun.
_MPI_SIZES = {
    "OMPI_COMM_WORLD_SIZE": OPEN_MPI,
    "PMI_SIZE": _PMI,
    "MV2_COMM_WORLD_SIZE": "MVAPICH's launcher",
    "SLURM_STEP_NUM_TASKS": "srun",
}
# These launchers of MPI give a rank, and perhaps no size.
MPI_RANKS = {
    "PMIX_RANK": "a PMIx launcher",
    "PMI_RANK": _PMI,
    "PMI_ID": _PMI,
    "PALS_RANKID": "Cray's PALS",
}
# Together these variables tell one rank of one job from any other.
_IDENTITY = (*_MPI_SIZES, *MPI_RANKS, "PMIX_NAMESPACE", "PMI_FD", "SLURM_STEP_ID")

# A size above 1, or a rank above 0, says that there are peers.
_SIZES = _MPI_SIZES | {
    "WORLD_SIZE": _TORCH,
    "LOCAL_WORLD_SIZE": _TORCH,
    "MPI_LOCALNRANKS": _PMI,
    "PALS_LOCAL_SIZE": "Cray's PALS",
    "JSM_NAMESPACE_SIZE": "jsrun",
    "FLUX_JOB_SIZE": "Flux",
    "HOROVOD_SIZE": "horovodrun or rondel run",
}
_RANKS = MPI_RANKS | {
    "RANK": _TORCH,
    "LOCAL_RANK": _TORCH,
    "SLURM_PROCID": "srun",
    "ALPS_APP_PE": "Cray's aprun",
}
VARIABLES = (*_SIZES, *_RANKS)
_OF_RONDEL_RUN = "_RONDEL_TOKEN"
_RESERVATION = "_RONDEL_RANK"


class LauncherSign(NamedTuple):
    launcher: str
    variable: str
    value: int

    def __str__(self) -> str:
        did = f"{self.value} ranks" if self.variable in _SIZES else f"this one as rank {self.value}"
        return f"{self.launcher} started {did} ({self.variable}={self.value})"


def launched_size(environment: Mapping[str, str]) -> tuple[str, int] | None:
    """Return the MPI launcher that started this process, and how many ranks it started."""
    return next(((s.launcher, s.value) for s in _signs(_MPI_SIZES, environment)), None)


def has_mpi_peers(environment: Mapping[str, str]) -> bool:
    launched = launched_size(environment)
    return launched is not None and launched[1] > 1


def launched_rank(environment: Mapping[str, str]) -> int | None:
    return next((sign.value for sign in _signs(MPI_RANKS, environment)), None)


def is_launched(environment: Mapping[str, str]) -> bool:
    """Return whether any launcher started this process, though perhaps as its only rank."""
    return bool(_signs(_MPI_SIZES | MPI_RANKS, environment) or signs_of_peers(environment))


def signs_of_peers(environment: Mapping[str, str]) -> list[LauncherSign]:
    sizes = [sign for sign in _signs(_SIZES, environment) if sign.value > 1]
    return sizes + [sign for sign in _signs(_RANKS, environment) if sign.value > 0]


def reserve_rank() -> None:
    """Refuse a rank's child, which inherits its variables and would wait for peers for ever."""
    identity = " ".join(os.environ.get(name, "") for name in _IDENTITY)
    pid, _, reserved = os.environ.get(_RESERVATION, "").partition(" ")
    if pid and reserved == identity and pid != str(os.getpid()):
        raise RondelError(
            f"this process was started by a rank (process {pid}), whose place in the job it cannot "
            "take. If it is a worker, call init() only under `if __name__ == '__main__':`. To run "
            "a program on its own, start it without the launcher's environment variables."
        )
    os.environ[_RESERVATION] = f"{os.getpid()} {identity}"


def refuse_to_share_a_rank(environment: Mapping[str, str]) -> None:
    """The workers of one torchrun inherit one rank of an outer launcher, and would all claim it."""
    workers = _signs({"LOCAL_WORLD_SIZE": "torchrun"}, environment)
    if "TORCHELASTIC_RUN_ID" in environment and workers and workers[0].value > 1:
        raise _alone([*map(str, signs_of_peers(environment))], "torchrun cannot start MPI ranks")


def refuse_to_be_alone(environment: Mapping[str, str], why: str) -> None:
    """Raise if a process that is about to be a world of one, for the reason `why`, has peers."""
    if signs := [*map(str, signs_of_peers(environment)), *_torchs_group()]:
        raise _alone(signs, why)


def refuse_torchs_group(*_: object) -> None:
    """Raise if torch has made a group of several ranks since this world of one began."""
    if signs := _torchs_group():
        raise _alone(signs, "Rondel's world has only this process")


def _torchs_group() -> list[str]:
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return []
    size = distributed.get_world_size()
    return [f"torch.distributed is running with {size} ranks"] if size > 1 else []


def _alone(signs: list[str], why: str) -> RondelError:
    return RondelError(
        f"{', and '.join(signs[:3])}. But {why}, so the ranks would all train alone.\n"
        "Start the job with one launcher: `rondel run -np N`, the mpirun that belongs to the MPI "
        "library, or srun --mpi=pmix (Open MPI) or --mpi=pmi2 (MPICH). To load another library, "
        "set MPI4PY_LIBMPI to its libmpi.so. If this process is meant to be alone, start it "
        "without those variables."
    )


def _signs(launchers: Mapping[str, str], environment: Mapping[str, str]) -> list[LauncherSign]:
    texts = {variable: environment.get(variable, "").strip() for variable in launchers}
    return [
        LauncherSign(launchers[variable], variable, int(text))
        for variable, text in texts.items()
        if text.isascii() and text.isdecimal() and len(text) < 19
        if not _is_no_sign(variable, environment)
    ]


def _is_no_sign(variable: str, environment: Mapping[str, str]) -> bool:
    """Slurm's tasks are not always ranks: under `rondel run`, they are MPI's daemons."""
    if variable.startswith("SLURM_"):
        return _OF_RONDEL_RUN in environment or _is_in_slurms_shell(environment)
    has_mpirun = "OMPI_COMM_WORLD_SIZE" in environment or "MPI_LOCALNRANKS" in environment
    return variable.startswith("PMI") and not has_mpirun and _is_in_slurms_shell(environment)


def _is_in_slurms_shell(environment: Mapping[str, str]) -> bool:
    """The shell of `srun --pty` counts all of its step's tasks, but is the only one that works."""
    task = environment.get("SLURM_TASK_PID", "")
    is_first = environment.get("SLURM_PROCID", "0") == "0"
    if "SLURM_PTY_PORT" not in environment or not is_first or task == str(os.getpid()):
        return False
    # A step that the shell starts inherits the variable, but its tasks read from pipes.
    return "/pipe:" not in os.path.realpath(f"/proc/{task}/fd/0")
