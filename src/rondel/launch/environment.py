"""This module decides which environment variables the launcher and the ranks get."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from rondel._bootstrap import launchers
from rondel._errors import RondelError
from rondel.launch import network, rank_wrapper
from rondel.launch.config import LaunchConfig

LAST = "_RONDEL_LAST"
"""This dummy ends mpirun's environment, since MPICH never forwards the last variable."""

# These variables describe one host or one login, or are MPI's own, which MPI passes on itself.
_LOCAL = re.compile(
    r"_|OLDPWD|PWD|SHLVL|HOST|HOSTNAME|DISPLAY|XDG_RUNTIME_DIR|HOROVOD_SECRET_KEY"
    r"|.*_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|(SSH|SLURMD?|SRUN|OMPI|PRTE|PMIX?|HYDRA)_.*"
)
# A launcher gives a rank these variables. With them, an inner job would join the outer one.
_OF_MPI = re.compile(
    r"OMPI_(?!MCA_|ALLOW_).*|OMPI_MCA_(orte_.*|ess.*|pmix|initial_wdir|num_procs|shmem_RUNTIME.*)"
    r"|(PMIX|PRTE)_(?!MCA_).*|PMI_.*|HYDI_.*|MPI_LOCAL.*|_RONDEL_.*|SLURM_PMIX?2?_.*"
    r"|MV2_COMM_WORLD_.*|MPIRUN_(RANK|NPROCS|ID)|PALS_.*|ALPS_APP_.*"
)
_OF_TORCH = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|TORCHELASTIC_.*")


def outside_any_job(environment: Mapping[str, str]) -> dict[str, str]:
    """Drop an outer launcher's variables. A job of one rank may start a job; a larger may not."""
    # A user may set RANK or WORLD_SIZE to mean something else, but only a launcher sets both.
    has_both = "RANK" in environment and "WORLD_SIZE" in environment
    is_torchs = has_both or "LOCAL_RANK" in environment or "TORCHELASTIC_RUN_ID" in environment
    names = (sign.variable for sign in launchers.signs_of_peers(environment))
    if name := next((name for name in names if is_torchs or not _OF_TORCH.fullmatch(name)), None):
        raise RondelError(
            f"this process is itself one rank of a job ({name}={environment[name]}), so every rank "
            "would start a job of its own. Rondel starts the ranks itself: run it without mpirun "
            "or srun in front, and without torchrun. If there is none, unset that variable."
        )
    is_ours = launchers.OWN_STORE in environment
    dropped = {launchers.SECRET, launchers.OWN_STORE} if is_ours else set()
    if any(name in environment for name in launchers.VARIABLES if not _OF_TORCH.fullmatch(name)):
        dropped.update(filter(_OF_MPI.fullmatch, environment))
        dropped.update(environment.get(rank_wrapper.ADDED, "").split())
    if is_torchs:
        dropped.update(filter(_OF_TORCH.fullmatch, environment))
    if "TORCHELASTIC_RUN_ID" in environment:  # Without torchrun, the address may be the user's own.
        dropped.update(("MASTER_ADDR", "MASTER_PORT"))
    return {name: value for name, value in environment.items() if name not in dropped}


def settings(config: LaunchConfig, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that the launcher sets on top of the environment."""
    defaults = {"PYTHONUNBUFFERED": "1"}
    chosen = dict(config.variables) | (network.ONLY_TCP if config.tcp else {})
    if config.as_horovod:
        defaults |= {"RONDEL_WAIT": "step", "RONDEL_CONVENTIONS": "horovod"}
        folders = [str(Path(__file__).with_name("alias")), environment.get("PYTHONPATH")]
        chosen["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    if config.heartbeat:  # A crash in an elastic job then shows where it was.
        defaults["PYTHONFAULTHANDLER"] = "1"
    if "SLURM_STEP_ID" in environment:  # srun would otherwise wait for the CPUs of this very step.
        defaults["SLURM_OVERLAP"] = "1"
    # Open MPI would put its own folder first on PATH, and so perhaps another Python.
    path, own = environment.get("PATH", os.defpath), os.path.dirname(sys.executable)
    if own not in path.split(os.pathsep):
        path = os.pathsep.join(filter(None, [own, path]))
    chosen[rank_wrapper.KEPT + "PATH"] = path
    return {name: value for name, value in defaults.items() if not environment.get(name)} | chosen


def forwarded(names: Iterable[str]) -> list[str]:
    """Return the names that go to other hosts. Their values never appear on a command line."""
    portable = (name for name in names if name.isascii() and name.isidentifier())
    return sorted(name for name in portable if not _LOCAL.fullmatch(name))
