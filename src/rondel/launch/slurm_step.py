"""This module plans the Slurm step in which a launcher's `srun` starts one daemon on each node.

That `srun` takes its options from variables, and what they leave open from the job's request. Both
describe the job's tasks. A daemon stands for all of a node's tasks, so it needs other options.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rondel._errors import RondelError
from rondel.launch import slurm
from rondel.launch.hosts import Host
from rondel.launch.mpirun import Mpirun

# These variables would give a daemon one task's share, an outer binding, or no environment.
_FOR_TASKS = re.compile(
    r"SRUN_(CPUS_PER_TASK|EXPORT_ENV)|SLURM_(CPUS_PER_(TASK|GPU)|GPUS(_PER_(TASK|SOCKET))?"
    r"|TRES_PER_TASK|NTASKS_PER_\w+|(CPU|MEM|GPU|TRES)_BIND\w*|DISTRIBUTION|EXACT|EXPORT_ENV)"
)
# These variables would alter the daemons' output or input, which Rondel's own launcher speaks over.
_FOR_STREAMS = re.compile(r"SLURM_(LABELIO|UNBUFFEREDIO|STD(IN|OUT|ERR)MODE)|SRUN_(OUTPUT|ERROR)")
# These variables ask for GPUs in a way that does not carry over to a step of one task on each node.
_GPU_REQUESTS = re.compile(r"SLURM_(GPUS|GPUS_PER_TASK|GPUS_PER_SOCKET|NTASKS_PER_GPU)")


class DaemonStep(NamedTuple):
    nodes: Sequence[Host] = ()
    """`srun` starts daemons on these nodes. There are none if the job does not use `srun`."""
    settings: Mapping[str, str] = {}
    hidden: Sequence[str] = ()
    """The launcher must not see these variables."""


def plan_step(
    environment: Mapping[str, str],
    launcher: Mpirun | None,
    placement: Sequence[Host],
    local_names: Sequence[str],
) -> DaemonStep:
    """Plan the step for this mpirun, or else for Rondel's own launcher."""
    try:
        allocated = [node.name for node in slurm.allocation(environment)]
    except ValueError:  # A job that names its own hosts needs no readable allocation.
        allocated = []
    if not allocated:
        return DaemonStep()
    here = next((name for name in allocated if name.lower() in local_names), None)
    hidden = sorted(filter(_FOR_TASKS.fullmatch, environment))
    hidden += [] if launcher else sorted(filter(_FOR_STREAMS.fullmatch, environment))
    # Slurm's own PMI would give the ranks a second identity, at which MPICH aborts.
    settings = {"SLURM_MPI_TYPE": "none"}
    hosts = [Host(here, h.slots) if here and h.name == "localhost" else h for h in placement]
    if not set(allocated).issuperset(host.name for host in hosts):
        return DaemonStep((), settings, hidden)

    if launcher and launcher.is_open_mpi:  # It reads these two, which disagree inside a step.
        settings["SLURM_NODELIST"] = ",".join(host.name for host in hosts)
        settings["SLURM_TASKS_PER_NODE"] = ",".join(str(host.slots) for host in hosts)
    remote = [host for host in hosts if host.name != here]
    # A launcher forks this node's ranks itself, but MPICH does so only if there are no others.
    nodes = hosts if remote and launcher and not launcher.is_open_mpi else remote
    if here and _lacks_its_share(environment, hosts, here):
        nodes = hosts
        if launcher and launcher.is_open_mpi:
            prefix = "PRTE" if launcher.version >= (5,) else "OMPI"
            settings[f"{prefix}_MCA_ras_base_launch_orted_on_hn"] = "1"
        elif launcher:
            settings["HYDRA_LAUNCHER"] = "slurm"
    if nodes and (gpus := _all_gpus(environment, nodes)):
        settings |= gpus
        hidden += [name for name in ["SLURM_GPUS_PER_NODE"] if name in environment]
    return DaemonStep(nodes, settings, [name for name in hidden if name not in settings])


def _lacks_its_share(environment: Mapping[str, str], hosts: Sequence[Host], here: str) -> bool:
    """Return whether the ranks fill the allocation, but this process lacks its node's part of it.

    A batch script has all of that part, a step may have less, and the command of `salloc` has
    been given nothing. A smaller job stays inside its step, so that several can share a node.
    """
    is_batch = "SLURMD_NODENAME" in environment and not slurm.is_in_step(environment)
    job = None if is_batch else slurm.query_job(environment)
    ranks = {host.name: host.slots for host in hosts}
    if not job or here not in ranks:
        return False
    if len(hosts) == 1 and not ranks[here] == job.tasks > 1:
        return False
    gpus = int(environment.get("SLURM_GPUS_ON_NODE") or 0)
    lacks_gpus = gpus < min(ranks[here], job.gpus.get(here, 0))
    return lacks_gpus or len(os.sched_getaffinity(0)) < job.cpus.get(here, 0)


def _all_gpus(environment: Mapping[str, str], nodes: Sequence[Host]) -> dict[str, str]:
    """Return the options that give the daemons all of the job's GPUs on these nodes."""
    asked = sorted(filter(_GPU_REQUESTS.fullmatch, environment))
    asked += ["SLURM_TRES_PER_TASK"] * ("gpu" in environment.get("SLURM_TRES_PER_TASK", ""))
    if not asked and not slurm.is_in_step(environment):
        return {}
    if not (job := slurm.query_job(environment)) and asked:
        raise RondelError(
            f"this job has GPUs ({asked[0]}), but `scontrol -d show job $SLURM_JOB_ID` does not "
            "say how many are on each node. Make that command work on this host, or ask for the "
            "GPUs with --gpus-per-node."
        )
    if not job or not any(counts := [job.gpus.get(node.name, 0) for node in nodes]):
        return {}
    # A step that names GPUs inherits none of the job's other generic resources.
    others = {"SLURM_GRES": ",".join(job.other_resources)} if job.other_resources else {}
    if len(set(counts)) == 1:
        return others | {"SLURM_GPUS_PER_NODE": str(counts[0])}
    return others | {"SLURM_GPUS": str(sum(counts))}
