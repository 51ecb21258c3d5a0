"""This module reads the Slurm allocation that this process is in.

Node lists are expanded here, since `scontrol` is missing from many containers. ClusterShell would
sort the nodes, whose order pairs them with their tasks, and python-hostlist is under the GPL.
"""

import contextlib
import itertools
import math
import re
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rondel.launch.hosts import MAX_RANKS, Host, checked_name, total_slots

_MAX_NODES = 100_000
_SCONTROL_TIMEOUT = 60


class SlurmJob(NamedTuple):
    """The facts about a job that Slurm's controller knows, and its variables do not give."""

    tasks: int
    cpus_per_task: int
    tasks_per_node: int
    """The value is 0 if the job has set no limit."""
    cpus: Mapping[str, int]
    gpus: Mapping[str, int]
    other_resources: Sequence[str]
    """These entries of `--gres` are not GPUs."""


_jobs: dict[str, SlurmJob] = {}


def allocation(environment: Mapping[str, str]) -> list[Host]:
    """Return the allocation's nodes, each with one slot for each task, or else an empty list."""
    nodes = environment.get("SLURM_JOB_NODELIST") or environment.get("SLURM_NODELIST")
    if not nodes or not _job_id(environment):
        return []
    tasks = environment.get("SLURM_TASKS_PER_NODE", "")
    try:
        names, counts = _expand_names(nodes), _expand_counts(tasks)
    except ValueError as error:
        raise ValueError(
            f"cannot read the Slurm allocation (nodes {nodes!r}, tasks {tasks!r}): {error}. "
            "Name the hosts with -H"
        ) from None
    # Inside a step, the counts are the step's.
    job = query_job(environment) if is_in_step(environment) else None
    if job and (len(counts) != len(names) or sum(counts) < job.tasks):
        counts = _distribute_tasks(job, names)
    elif len(counts) != len(names):
        counts = [1] * len(names)
    return [Host(*pair) for pair in zip(names, counts, strict=True)]


def check_tasks_are_known(environment: Mapping[str, str]) -> None:
    """Raise if a job that takes its number of ranks from the allocation could get too few."""
    if is_in_step(environment) and not query_job(environment):
        cpus = sum(_expand_counts(environment.get("SLURM_JOB_CPUS_PER_NODE", "")))
        each = int(environment.get("SLURM_CPUS_PER_TASK") or 1)
        if cpus // each > int(environment["SLURM_STEP_NUM_TASKS"]):
            raise ValueError(
                "srun hides the job's number of tasks, and `scontrol show job $SLURM_JOB_ID` does "
                "not work here. Say how many ranks to start, as in -np 4"
            )


def place_ranks(nodes: list[Host], ranks: int | None) -> list[Host]:
    """Start one rank for each task. Spread any other number evenly, so that no node is idle."""
    if ranks is None or ranks == total_slots(nodes):
        return [node for node in nodes if node.slots]
    each, extra = divmod(ranks, len(nodes))
    return [Host(node.name, each + (i < extra)) for i, node in enumerate(nodes[:ranks])]


def is_in_step(environment: Mapping[str, str]) -> bool:
    return "SLURM_STEP_NUM_TASKS" in environment


def query_job(environment: Mapping[str, str]) -> SlurmJob | None:
    """Ask the controller, once for each job. Return `None` if it cannot be asked."""
    job = _job_id(environment)
    if job not in _jobs:
        with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError):
            answer = subprocess.check_output(
                ["scontrol", "--details", "show", "job", job],
                env=environment,
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                errors="replace",
                timeout=_SCONTROL_TIMEOUT,
            )
            _jobs[job] = parse_job(answer, job)
    return _jobs.get(job)


def parse_job(answer: str, job: str) -> SlurmJob:
    # One task of an array has the whole array's number, and scontrol then shows all of them.
    text = next(
        (t for t in re.split(r"(?m)^(?=JobId=)", answer) if t.startswith(f"JobId={job} ")), ""
    )
    cpus: dict[str, int] = {}
    gpus: dict[str, int] = {}
    for nodes, ids, resources in re.findall(r"(?m)^ +Nodes=(\S+) CPU_IDs=(\S+) .*GRES=(\S*)", text):
        names = _expand_names(nodes)
        counts = re.findall(r"(?:^|,)gpu(?::[^:,(]+)?(?::|\(CNT:)(\d+)(?![^,()])", resources)
        cpus |= dict.fromkeys(names, len(_expand_numbers(ids)))
        gpus |= dict.fromkeys(names, sum(map(int, counts)))
    if not cpus:
        raise ValueError(f"scontrol shows no nodes of job {job}")

    def number(name: str) -> int:
        return int(match[1]) if (match := re.search(rf"\s{name}=(\d+)", text)) else 0

    per_node = "".join(re.findall(r"\sTresPerNode=(\S+)", text)[:1])
    named = re.findall(r"gres[:/]([^,]+)", per_node.replace("=", ":"))
    others = [resource for resource in named if resource.partition(":")[0] != "gpu"]
    each = number("CPUs/Task") or 1
    return SlurmJob(number("NumTasks"), each, number("NtasksPerN:B:S:C"), cpus, gpus, others)


def _job_id(environment: Mapping[str, str]) -> str:
    return environment.get("SLURM_JOB_ID") or environment.get("SLURM_JOBID", "")


def _distribute_tasks(job: SlurmJob, names: Sequence[str]) -> list[int]:
    """Return each node's tasks. Slurm deals them out in turn, first to nodes that have room."""
    if job.tasks_per_node:
        room = [job.tasks_per_node] * len(names)
    else:
        room = [job.cpus.get(name, 0) // job.cpus_per_task for name in names]
    counts, left = [1] * len(names), job.tasks - len(names)
    while left > 0:
        free = [i for i, count in enumerate(counts) if count < room[i]] or range(len(names))
        for i in free[:left]:
            counts[i] += 1
        left -= len(free)
    return counts


def _expand_names(text: str) -> list[str]:
    """Expand a node list such as `gpu[08-10,15],rack[1-2]n[1-2]`."""
    names: list[str] = []
    for pattern in re.split(r",(?![^\[]*\])", text):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_expand_numbers(part) if i % 2 else [part] for i, part in enumerate(parts)]
        _check_size(len(names) + math.prod(map(len, choices)))
        names += [checked_name("".join(choice)) for choice in itertools.product(*choices)]
    return names


def _expand_numbers(text: str) -> list[str]:
    numbers: list[str] = []
    for span in text.split(","):
        match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", span)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"{span!r} is not a range of numbers")
        low, high = int(match[1]), int(match[2] or match[1])
        _check_size(len(numbers) + high - low + 1)
        numbers += [str(number).zfill(len(match[1])) for number in range(low, high + 1)]
    return numbers


def _expand_counts(text: str) -> list[int]:
    """Expand `4(x2),3` to 4, 4, 3."""
    counts: list[int] = []
    for run in filter(None, text.split(",")):
        match = re.fullmatch(r"([0-9]+)(?:\(x([0-9]+)\))?", run)
        if not match or int(match[1]) > MAX_RANKS:
            raise ValueError(f"{run!r} is not a number of tasks")
        _check_size(len(counts) + int(match[2] or 1))
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def _check_size(nodes: int) -> None:
    if nodes > _MAX_NODES:
        raise ValueError(f"it has more than {_MAX_NODES} nodes")
