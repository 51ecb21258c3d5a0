"""The Slurm allocation that this process is in."""

import itertools
import math
import re
from collections.abc import Mapping

from rondel.launch.hosts import MOST_RANKS, Host, checked_name

_MOST_NODES = 100_000


def allocation(environment: Mapping[str, str]) -> list[Host]:
    """Its nodes, each with a slot for each of its tasks. There are none outside an allocation."""
    nodes = environment.get("SLURM_JOB_NODELIST") or environment.get("SLURM_NODELIST")
    if not nodes or not (environment.get("SLURM_JOB_ID") or environment.get("SLURM_JOBID")):
        return []
    tasks = environment.get("SLURM_TASKS_PER_NODE", "")
    try:
        names, counts = _expand_names(nodes), _expand_counts(tasks)
    except ValueError as error:
        raise ValueError(
            f"cannot read the Slurm allocation (nodes {nodes!r}, tasks {tasks!r}): {error}. "
            "Name the hosts with -H"
        ) from None
    if len(counts) != len(names):  # inside a step, the counts are the step's
        counts = [1] * len(names)
    return [Host(*pair) for pair in zip(names, counts, strict=True)]


def place(nodes: list[Host], ranks: int | None) -> list[Host]:
    """One rank for each task. Any other number is spread evenly, so that no node stands idle."""
    if ranks is None or ranks == sum(node.slots for node in nodes):
        return [node for node in nodes if node.slots]
    each, extra = divmod(ranks, len(nodes))
    return [Host(node.name, each + (i < extra)) for i, node in enumerate(nodes[:ranks])]


def _expand_names(text: str) -> list[str]:
    """`gpu[08-10,15],rack[1-2]n[1-2]`"""
    names: list[str] = []
    for pattern in re.split(r",(?![^\[]*\])", text):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_expand_numbers(part) if i % 2 else [part] for i, part in enumerate(parts)]
        _limit(len(names) + math.prod(map(len, choices)))
        names += [checked_name("".join(choice)) for choice in itertools.product(*choices)]
    return names


def _expand_numbers(text: str) -> list[str]:
    numbers: list[str] = []
    for span in text.split(","):
        match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", span)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"{span!r} is not a range of numbers")
        low, high = int(match[1]), int(match[2] or match[1])
        _limit(len(numbers) + high - low + 1)
        numbers += [str(number).zfill(len(match[1])) for number in range(low, high + 1)]
    return numbers


def _expand_counts(text: str) -> list[int]:
    """`4(x2),3` is 4, 4, 3."""
    counts: list[int] = []
    for run in filter(None, text.split(",")):
        match = re.fullmatch(r"([0-9]+)(?:\(x([0-9]+)\))?", run)
        if not match or int(match[1]) > MOST_RANKS:
            raise ValueError(f"{run!r} is not a number of tasks")
        _limit(len(counts) + int(match[2] or 1))
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def _limit(nodes: int) -> None:
    if nodes > _MOST_NODES:
        raise ValueError(f"it has more than {_MOST_NODES} nodes")
