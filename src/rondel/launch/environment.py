"""Which variables the ranks get."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from rondel._errors import RondelError
from rondel.launch import interfaces, rank
from rondel.launch.request import Request

_ALIAS = str(Path(__file__).with_name("alias"))

# These describe one host or one login, or are MPI's own, which it passes on as it sees fit.
_LOCAL = re.compile(
    r"_|OLDPWD|PWD|SHLVL|HOST|HOSTNAME|DISPLAY|XDG_RUNTIME_DIR|HOROVOD_SECRET_KEY"
    r"|.*_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|(SSH|SLURMD?|SRUN|OMPI|PRTE|PMIX?|HYDRA)_.*"
)
# What a launcher gives a rank. Another launcher that saw these would try to join that job.
_OF_A_RANK = re.compile(
    r"OMPI_(?!MCA_|ALLOW_).*|OMPI_MCA_(orte_.*|ess.*|pmix|initial_wdir|num_procs|shmem_RUNTIME.*)"
    r"|(PMIX|PRTE)_(?!MCA_).*|PMI_.*|HYDI_.*|MPI_LOCAL.*|_RONDEL_.*"
)
HIDDEN = ("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK")
"""From mpirun. Its srun starts one daemon for a node's ranks, which would get one task's share."""
_ONLY_TCP = {
    "NCCL_IB_DISABLE": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^openib,ofi,uct,usnic",
    "FI_PROVIDER": "tcp",
    "UCX_TLS": interfaces.UCX_TCP,
}


def outside_any_job(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment to launch from. A job of one rank may start another; a larger one may not."""
    sizes = [environment.get(name) for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")]
    # The shell of `srun --pty` counts all of its step's tasks, but is the only one that works.
    tasks = None if "SLURM_PTY_PORT" in environment else environment.get("SLURM_STEP_NUM_TASKS")
    workers = environment.get("WORLD_SIZE") if "TORCHELASTIC_RUN_ID" in environment else None
    if any(size not in (None, "1") for size in (*sizes, tasks, workers)):
        raise RondelError(
            "this process is itself one rank of a job, so every rank would start a job of its own. "
            "Rondel calls mpirun itself: start it without mpirun, srun or torchrun in front."
        )
    if not any(sizes):
        return dict(environment)
    added = environment.get(rank.ADDED, "").split()
    return {
        name: value
        for name, value in environment.items()
        if name not in added and not _OF_A_RANK.fullmatch(name)
    }


def settings(request: Request, environment: Mapping[str, str], python: str) -> dict[str, str]:
    """What the launcher sets, on top of the environment."""
    defaults = {"PYTHONUNBUFFERED": "1"}
    chosen = dict(request.variables) | (_ONLY_TCP if request.tcp else {})
    if request.as_horovod:
        defaults["RONDEL_WAIT"] = "step"
        folders = [_ALIAS, environment.get("PYTHONPATH")]
        chosen["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    if request.heartbeat:  # a crash then shows where it was
        defaults["PYTHONFAULTHANDLER"] = "1"
    if "SLURM_STEP_ID" in environment:  # or srun would wait for the CPUs of the step that we are in
        defaults["SLURM_OVERLAP"] = "1"
    kept = {name: environment[name] for name in HIDDEN if name in environment}
    # Open MPI would put its own folder first, and so perhaps another Python.
    kept["PATH"] = _with_folder(os.path.dirname(python), environment.get("PATH", os.defpath))
    chosen |= {rank.KEPT + name: value for name, value in kept.items()}
    return {name: value for name, value in defaults.items() if not environment.get(name)} | chosen


def forwarded(names: Iterable[str]) -> list[str]:
    """Those that go to other hosts. Their values never appear on a command line."""
    portable = (name for name in names if name.isascii() and name.isidentifier())
    return sorted(name for name in portable if not _LOCAL.fullmatch(name))


def _with_folder(folder: str, path: str) -> str:
    folders = path.split(os.pathsep) if path else []
    return os.pathsep.join(folders if folder in folders else [folder, *folders])
