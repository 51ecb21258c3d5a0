"""This module picks the way in which this process meets its peers.

Launchers are often nested, as when srun starts torchrun on each node. The innermost one counts, and
shows itself by being torchrun, or by having started more ranks than the outer one.
"""

import importlib.util
import os
import sys
import weakref
from collections.abc import Callable, Mapping

from rondel._bootstrap import launchers, meeting, mpi, own_store, srun, torch_store
from rondel._bootstrap.protocol import SINGLE, Bootstrap
from rondel._bootstrap.store import Store

_met: dict[int, tuple[Bootstrap, object]] = {}
"""Each process meets its peers once, unless it then joins another group of torch's."""


def start() -> Bootstrap:
    """Return the bootstrap of all the launcher's ranks. Later calls return the same object."""
    environment, group = os.environ, launchers.torchs_group()
    met, through = _met.get(os.getpid(), (None, None))
    if met is not None and (group is None or _is_same(met, through, group)):
        return met
    if group == (0, 1) or (group is None and launchers.is_alone_under_torchrun(environment)):
        return SINGLE
    if open_store := _store(environment):
        launchers.reserve_rank(has_own_group=group is not None)
        met = meeting.meet(open_store(environment))
        _met[os.getpid()] = met, group and _default_group()
        return met
    if has_peers := launchers.has_mpi_peers(environment):
        launchers.reserve_rank()
    if has_peers or mpi.is_loaded():
        return mpi.start()
    launched = launchers.launched_size(environment)
    why = f"{launched[0]} started only this one" if launched else "nothing says where they meet"
    launchers.refuse_to_be_alone(environment, why)
    return SINGLE


def _is_same(met: Bootstrap, through: object, group: tuple[int, int]) -> bool:
    """A new group may have new processes in it, even if it has the old one's size."""
    return group == (met.rank, met.size) and through in (None, _default_group())


def _default_group() -> object:
    """Return a token for torch's default group, which does not keep a whole group alive."""
    if launchers.forming:
        return launchers.forming.store
    return weakref.ref(sys.modules["torch.distributed"].group.WORLD)


def _store(environment: Mapping[str, str]) -> Callable[[Mapping[str, str]], Store] | None:
    """Return how to open the ranks' store, or None if they meet through MPI or there are none."""
    launched, group = launchers.launched_size(environment), launchers.torchs_group()
    outer = launched[1] if launched else 1
    variables = launchers.torch_variables(environment)
    is_torchrun = variables is not None and launchers.TORCHRUN in environment
    is_ours = variables is not None and launchers.OWN_STORE in environment and not is_torchrun
    is_inner = is_torchrun or is_ours or (group is not None and group[1] > outer)
    is_inner |= launchers.forming is not None and launchers.forming.size != outer
    is_inner |= variables is not None and launched is not None and variables.size > outer
    if not is_inner and _has_mpi(environment):
        return None
    if group is not None:
        return torch_store.of_live_group
    if variables is not None:
        if is_ours:
            return own_store.of_rondel_run
        has_torch = is_torchrun or importlib.util.find_spec("torch") is not None
        return torch_store.at_master if has_torch else own_store.at_master
    return srun.store if launchers.is_srun_task(environment) else None


def _has_mpi(environment: Mapping[str, str]) -> bool:
    """Return whether the launcher is MPI's. srun may offer MPI to a program that has none."""
    if not launchers.is_srun_task(environment):
        return launchers.has_mpi_peers(environment)
    if environment.get("RONDEL_TRANSPORT", "").strip().lower() == "mpi" or mpi.has_peers():
        return True
    return launchers.has_mpi_plugin(environment) and mpi.is_available()
