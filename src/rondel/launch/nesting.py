"""A launcher inside another: a job of one rank may start a job, and a larger one may not."""

import re
from collections.abc import Mapping

from rondel._bootstrap import launchers
from rondel._errors import RondelError
from rondel.launch import rank

# What a launcher gives a rank. Another launcher's ranks that saw these would try to join that job.
_OF_MPI = re.compile(
    r"OMPI_(?!MCA_|ALLOW_).*|OMPI_MCA_(orte_.*|ess.*|pmix|initial_wdir|num_procs|shmem_RUNTIME.*)"
    r"|(PMIX|PRTE)_(?!MCA_).*|PMI_.*|HYDI_.*|MPI_LOCAL.*|_RONDEL_.*|SLURM_PMIX?2?_.*"
    r"|MV2_COMM_WORLD_.*|MPIRUN_(RANK|NPROCS|ID)|PALS_.*|ALPS_APP_.*"
)
_OF_TORCH = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|TORCHELASTIC_.*")


def outside_any_job(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment to launch from, without what an outer launcher has told this process."""
    is_torchs = _is_torchs_worker(environment)
    names = (sign.variable for sign in launchers.signs_of_peers(environment))
    if name := next((name for name in names if is_torchs or not _OF_TORCH.fullmatch(name)), None):
        raise RondelError(
            f"this process is itself one rank of a job ({name}={environment[name]}), so every rank "
            "would start a job of its own. Rondel calls mpirun itself: start it without mpirun or "
            "srun in front, and without torchrun. If there is none, unset that variable."
        )
    dropped: set[str] = set()
    if any(name in environment for name in launchers.VARIABLES if not _OF_TORCH.fullmatch(name)):
        dropped.update(filter(_OF_MPI.fullmatch, environment))
        dropped.update(environment.get(rank.ADDED, "").split())
    if is_torchs:
        dropped.update(filter(_OF_TORCH.fullmatch, environment))
    if "TORCHELASTIC_RUN_ID" in environment:  # otherwise the address may be the user's own
        dropped.update(("MASTER_ADDR", "MASTER_PORT"))
    return {name: value for name, value in environment.items() if name not in dropped}


def _is_torchs_worker(environment: Mapping[str, str]) -> bool:
    """A user may set RANK or WORLD_SIZE to mean something else, but only a launcher sets both."""
    has_both = "RANK" in environment and "WORLD_SIZE" in environment
    return has_both or "LOCAL_RANK" in environment or "TORCHELASTIC_RUN_ID" in environment
