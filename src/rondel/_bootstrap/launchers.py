"""Before they meet, a process learns of its peers from launchers' variables and from torch."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rondel._errors import RondelError

OPEN_MPI = "Open MPI's mpirun"
SRUN = "srun"
TORCHRUN = "TORCHELASTIC_RUN_ID"
"""Only torchrun sets this variable."""
_PMI = "MPICH's mpiexec, or another PMI launcher,"
_TORCH = "torchrun, or whoever sets torch's variables,"

# These variables hold a job's size. Inner launchers come first, since mpirun may run under srun.
_MPI_SIZES = {
    "OMPI_COMM_WORLD_SIZE": OPEN_MPI,
    "PMI_SIZE": _PMI,
    "MV2_COMM_WORLD_SIZE": "MVAPICH's launcher",
    "SLURM_STEP_NUM_TASKS": SRUN,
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
_IDENTITY += ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", TORCHRUN)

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
    "SLURM_PROCID": SRUN,
    "ALPS_APP_PE": "Cray's aprun",
}
VARIABLES = (*_SIZES, *_RANKS)
SECRET = "RONDEL_SECRET"
OWN_STORE = "_RONDEL_STORE"
"""Rondel's own launcher puts the port of rank 0's store here, and then its addresses."""
_OF_RONDEL_RUN = "_RONDEL_TOKEN"
_RESERVATION = "_RONDEL_RANK"
_PORTS = range(1, 1 << 16)


class LauncherSign(NamedTuple):
    launcher: str
    variable: str
    value: int

    def __str__(self) -> str:
        did = f"{self.value} ranks" if self.variable in _SIZES else f"this one as rank {self.value}"
        return f"{self.launcher} started {did} ({self.variable}={self.value})"


class TorchVariables(NamedTuple):
    rank: int
    size: int
    address: str
    port_text: str

    def port(self) -> int:
        """A job that does not use torch's store may have a MASTER_PORT with another meaning."""
        return _number_in("MASTER_PORT", self.port_text, _PORTS)


class FormingGroup(NamedTuple):
    rank: int
    size: int
    store: object
    timeout: float


forming: FormingGroup | None = None
"""torch is making this default group with Rondel as its back end, and does not show it yet."""


def launched_size(environment: Mapping[str, str]) -> tuple[str, int] | None:
    """Return the MPI launcher that started this process, and how many ranks it started."""
    return next(((s.launcher, s.value) for s in _signs(_MPI_SIZES, environment)), None)


def has_peers(environment: Mapping[str, str]) -> bool:
    """Return whether a launcher has started this process as one of several ranks."""
    return has_mpi_peers(environment) or bool(signs_of_peers(environment))


def has_mpi_peers(environment: Mapping[str, str]) -> bool:
    """Return whether srun or a launcher of MPI has, or may have, started several ranks."""
    launched = launched_size(environment)
    return launched[1] > 1 if launched else bool(_signs(MPI_RANKS, environment))


def launched_rank(environment: Mapping[str, str]) -> int | None:
    return next((sign.value for sign in _signs({"RANK": _TORCH} | _RANKS, environment)), None)


def is_srun_task(environment: Mapping[str, str]) -> bool:
    """Return whether srun itself has started several ranks, with no mpirun in between."""
    tasks = _signs({"SLURM_STEP_NUM_TASKS": SRUN}, environment)
    has_step = "SLURM_PROCID" in environment and "SLURM_STEP_NODELIST" in environment
    return has_step and bool(tasks) and tasks[0].value > 1 and not _has_mpirun(environment)


def has_mpi_plugin(environment: Mapping[str, str]) -> bool:
    """Intel's MPI can use Slurm's own PMI library, for which srun needs no plugin."""
    return bool(_signs(MPI_RANKS, environment)) or "I_MPI_PMI_LIBRARY" in environment


def torch_variables(environment: Mapping[str, str]) -> TorchVariables | None:
    """Return what torchrun's variables say, if all are set and speak of several ranks."""
    names = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
    rank, size, address, port = texts = [environment.get(name, "").strip() for name in names]
    if not all(texts) or not _is_number(size) or int(size) < 2:
        return None
    return TorchVariables(_number_in("RANK", rank, range(int(size))), int(size), address, port)


def is_alone_under_torchrun(environment: Mapping[str, str]) -> bool:
    """Return whether torchrun has started this process as a job of one, inside any launcher."""
    if TORCHRUN not in environment or environment.get("WORLD_SIZE", "").strip() != "1":
        return False
    if not has_mpi_peers(environment) or _parent_lacks(TORCHRUN):
        return True
    raise RondelError(
        f"torchrun started 1 rank, but {_signs(_MPI_SIZES | MPI_RANKS, environment)[0]}, and it is "
        "not clear which launcher is the inner one. Let torchrun start this script itself, or "
        f"unset {TORCHRUN} to train with the other launcher's ranks."
    )


def torchs_group() -> tuple[int, int] | None:
    """Return this process's rank in torch's default group and its size, if that is more than 1."""
    dist = sys.modules.get("torch.distributed")
    if forming is not None:
        return forming.rank, forming.size
    if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return dist.get_rank(), dist.get_world_size()
    return None


def is_launched(environment: Mapping[str, str]) -> bool:
    """Return whether any launcher started this process, though perhaps as its only rank."""
    return bool(_signs(_MPI_SIZES | MPI_RANKS, environment) or signs_of_peers(environment))


def signs_of_peers(environment: Mapping[str, str]) -> list[LauncherSign]:
    sizes = [sign for sign in _signs(_SIZES, environment) if sign.value > 1]
    return sizes + [sign for sign in _signs(_RANKS, environment) if sign.value > 0]


def reserve_rank(*, has_own_group: bool = False) -> None:
    """Refuse a rank's child, which inherits its variables and would wait for peers for ever."""
    identity = " ".join(os.environ.get(name, "") for name in _IDENTITY)
    pid, _, reserved = os.environ.get(_RESERVATION, "").partition(" ")
    if pid and reserved == identity and pid != str(os.getpid()) and not has_own_group:
        raise RondelError(
            f"this process was started by a rank (process {pid}), whose place in the job it cannot "
            "take. If it is a worker, call init() only under `if __name__ == '__main__':`. To run "
            "a program on its own, start it without the launcher's environment variables."
        )
    os.environ[_RESERVATION] = f"{os.getpid()} {identity}"


def refuse_to_be_alone(environment: Mapping[str, str], why: str) -> None:
    """Raise if a process that is about to be a world of one, for the reason `why`, has peers."""
    if signs := signs_of_peers(environment):
        raise RondelError(
            f"{', and '.join(map(str, signs[:3]))}. But {why}, so the ranks would all train alone."
            "\nStart the job with `rondel run -np N`, torchrun, srun, or the mpirun that belongs "
            "to the MPI library. To load another library, set MPI4PY_LIBMPI to its libmpi.so. To "
            "start ranks by hand, set all of RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. If "
            "this process is meant to be alone, start it without those variables."
        )


def refuse_torchs_group(*_: object) -> None:
    """Raise if torch has made a group of several ranks since this world of one began."""
    if group := torchs_group():
        raise RondelError(
            f"torch.distributed is running with {group[1]} ranks. But Rondel's world has only this "
            "process, so the ranks would all train alone.\nCall init_process_group() before "
            "Rondel's init() or distribute(), which then join the same ranks."
        )


def _parent_lacks(variable: str) -> bool:
    try:
        return f"{variable}=".encode() not in Path(f"/proc/{os.getppid()}/environ").read_bytes()
    except OSError:
        return False


def _number_in(name: str, text: str, numbers: range) -> int:
    if not _is_number(text) or int(text) not in numbers:
        limits = f"from {numbers[0]} to {numbers[-1]}"
        raise RondelError(f"{name} is {text!r}, but must be a number {limits}")
    return int(text)


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) < 19


def _has_mpirun(environment: Mapping[str, str]) -> bool:
    return "OMPI_COMM_WORLD_SIZE" in environment or "MPI_LOCALNRANKS" in environment


def _signs(launchers: Mapping[str, str], environment: Mapping[str, str]) -> list[LauncherSign]:
    texts = {variable: environment.get(variable, "").strip() for variable in launchers}
    return [
        LauncherSign(launchers[variable], variable, int(text))
        for variable, text in texts.items()
        if _is_number(text) and not _is_no_sign(variable, environment)
    ]


def _is_no_sign(variable: str, environment: Mapping[str, str]) -> bool:
    """Slurm's tasks are not always ranks: under `rondel run`, they are its daemons."""
    if variable.startswith("SLURM_"):
        return _OF_RONDEL_RUN in environment or _is_in_slurms_shell(environment)
    is_srun = variable.startswith("PMI") and not _has_mpirun(environment)
    return is_srun and _is_in_slurms_shell(environment)


def _is_in_slurms_shell(environment: Mapping[str, str]) -> bool:
    """The shell of `srun --pty` counts all of its step's tasks, but is the only one that works."""
    task = environment.get("SLURM_TASK_PID", "")
    is_first = environment.get("SLURM_PROCID", "0") == "0"
    if "SLURM_PTY_PORT" not in environment or not is_first or task == str(os.getpid()):
        return False
    # A step that the shell starts inherits the variable, but its tasks read from pipes.
    return "/pipe:" not in os.path.realpath(f"/proc/{task}/fd/0")
