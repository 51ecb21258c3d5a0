"""Which variables the ranks get."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from rondel.launch import interfaces, rank
from rondel.launch.request import Request

_ALIAS = str(Path(__file__).with_name("alias"))

# These describe one host or one login, or are MPI's own, which it passes on as it sees fit.
_LOCAL = re.compile(
    r"_|OLDPWD|PWD|SHLVL|HOST|HOSTNAME|DISPLAY|XDG_RUNTIME_DIR|HOROVOD_SECRET_KEY"
    r"|.*_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|(SSH|SLURMD?|SRUN|OMPI|PRTE|PMIX?|HYDRA)_.*"
)
LAST = "_RONDEL_LAST"
"""Ends mpirun's environment, since MPICH never forwards the variable that stands last."""
_ONLY_TCP = {
    "NCCL_IB_DISABLE": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^openib,ofi,uct,usnic",
    "FI_PROVIDER": "tcp",
    "UCX_TLS": interfaces.UCX_TCP,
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
    # Open MPI would put its own folder first, and so perhaps another Python.
    path = environment.get("PATH", os.defpath)
    chosen[rank.KEPT + "PATH"] = _with_folder(os.path.dirname(python), path)
    return {name: value for name, value in defaults.items() if not environment.get(name)} | chosen


def kept(names: Iterable[str], environment: Mapping[str, str]) -> dict[str, str]:
    """Carries these past mpirun, which gets other values or none, to the ranks' commands."""
    return {rank.KEPT + name: environment[name] for name in names if name in environment}


def forwarded(names: Iterable[str]) -> list[str]:
    """Those that go to other hosts. Their values never appear on a command line."""
    portable = (name for name in names if name.isascii() and name.isidentifier())
    return sorted(name for name in portable if not _LOCAL.fullmatch(name))


def _with_folder(folder: str, path: str) -> str:
    folders = path.split(os.pathsep) if path else []
    return os.pathsep.join(folders if folder in folders else [folder, *folders])
