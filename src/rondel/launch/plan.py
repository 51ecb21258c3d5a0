"""Looks at this machine, and turns a request into the command that starts the job."""

import math
import os
import secrets
import shlex
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rondel.launch import (
    command,
    environment,
    hosts,
    interfaces,
    mpirun,
    nesting,
    rank,
    slurm,
    slurm_step,
)
from rondel.launch.hosts import Host
from rondel.launch.lines import Tags
from rondel.launch.request import Request

_LOOPBACK = ("localhost", "127.0.0.1")
_START_RANK = str(Path(__file__).with_name("start_rank.py"))


@dataclass(frozen=True)
class Plan:
    request: Request
    launcher: mpirun.Mpirun
    placement: Sequence[Host]
    """Each host's slots are the ranks that it gets."""
    arguments: Sequence[str]
    inherited: Mapping[str, str]
    settings: Mapping[str, str]
    tags: Tags | None
    token: str
    """Marks the ranks' messages in their output. With none, they send none."""
    start_timeout: float
    step: slurm_step.Step

    @property
    def ranks(self) -> int:
        return sum(host.slots for host in self.placement)

    @property
    def variables(self) -> dict[str, str]:
        """mpirun's whole environment."""
        left_out = {*self.step.hidden, *self.settings}  # the settings keep their order
        return {k: v for k, v in self.inherited.items() if k not in left_out} | dict(self.settings)

    @property
    def advice(self) -> str:
        """What to check when ranks have not started on other hosts."""
        ssh = command.ssh_arguments(self.request)
        if self.step.nodes and not (self.launcher.vendor == mpirun.MPICH and ssh):
            reach = "`srun --overlap --ntasks-per-node=1 true` works in this allocation"
        else:
            reach = "`ssh HOST true` works for each host without a question"
        return (
            f"Check that {reach}, that each host has {self.arguments[0]} and {sys.executable}, and "
            "that no firewall keeps it from connecting back to this one."
        )

    def __str__(self) -> str:
        """As one would type it."""
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.settings.items()]
        hidden = [f"-u {name}" for name in self.step.hidden]
        return " ".join(
            [*(["env", *hidden] if hidden else []), *assignments, shlex.join(self.arguments)]
        )


def make(request: Request, supervised: bool = True) -> Plan:
    """Unless it is `supervised`, the command does not need a `Job` to read its output."""
    inherited = nesting.outside_any_job(os.environ)
    hostname = socket.gethostname()
    placement = place(request, inherited, hostname)
    start_timeout = _start_timeout(request, inherited)
    ssh = command.ssh_arguments(request)
    if request.ssh_identity_file and not os.path.isfile(request.ssh_identity_file):
        raise ValueError(f"the ssh identity file {request.ssh_identity_file} does not exist")
    interfaces.check(request.interfaces)
    taken = command.Taken.by(request.mpi_args)
    if taken.output and (request.output_folder or request.timestamps):
        raise ValueError("the MPI arguments take over the output, so Rondel cannot file or time it")

    launcher = mpirun.find(inherited)
    assigned = command.assignments(request.mpi_args)
    settings = assigned | environment.settings(request, inherited | assigned, sys.executable)
    allocated = _allocated(inherited)
    here = next((name for name in allocated if name.lower() in names_of(hostname)), None)
    step = slurm_step.arrange(inherited, launcher, placement, allocated, here)
    forks = all(node.name != here for node in step.nodes)
    settings |= {**step.settings, **environment.kept([*step.hidden, *step.settings], inherited)}
    if step.nodes and command.is_local(placement):
        placement = list(step.nodes)
    address = None
    if launcher.vendor == mpirun.MPICH and not command.is_local(placement):
        if ssh:
            settings["HYDRA_LAUNCHER_EXTRA_ARGS"] = ssh
        own = interfaces.addresses()
        address = next((own[n] for n in interfaces.matching(request.interfaces, own)), None)
    token = secrets.token_hex(8) if supervised and not taken.output else ""
    orders = rank.Orders(
        token=token,
        folder="" if taken.folder else os.getcwd(),
        counts="" if taken.mapping else ",".join(str(host.slots) for host in placement),
        cores="bound" if taken.binding else "",
        heartbeat=str(request.heartbeat or "") if token else "",
        network=",".join(request.interfaces) or _default_network(launcher, placement),
    )
    names = environment.forwarded({*inherited, *settings})
    if launcher.vendor == mpirun.MPICH:
        settings[environment.LAST] = "1"
    arguments = [
        launcher.path,
        *command.options(launcher, request, placement, names, address, forks),
        *(sys.executable, "-IS", _START_RANK),
        *rank.encode(orders, request.command),
    ]
    tags = None if taken.output else command.tags(launcher)
    return Plan(
        request,
        launcher,
        placement,
        arguments,
        inherited,
        settings,
        tags,
        token,
        start_timeout,
        step,
    )


def place(request: Request, variables: Mapping[str, str], hostname: str) -> list[Host]:
    """The hosts that get ranks, each with its number of them."""
    ranks = request.ranks
    if ranks is not None and not (type(ranks) is int and 1 <= ranks <= hosts.MOST_RANKS):
        raise ValueError(f"the number of ranks must be from 1 to {hosts.MOST_RANKS}, not {ranks!r}")
    if not request.hosts and (nodes := slurm.allocation(variables)):
        if ranks is None:
            slurm.check_tasks_are_known(variables)
        placement = slurm.place(nodes, ranks)
    elif ranks is None:
        raise ValueError("say how many ranks to start, as in -np 4")
    else:
        placement = hosts.fill(request.hosts or [Host("localhost", ranks)], ranks)
    if all(host.name.lower() in names_of(hostname) for host in placement):
        return [Host("localhost", sum(host.slots for host in placement))]
    # MPICH would tell the other hosts to connect back to "localhost".
    named = (Host(hostname, h.slots) if h.name in _LOOPBACK else h for h in placement)
    return hosts.merge(named, "the job")


def names_of(hostname: str) -> tuple[str, ...]:
    """What users call this host, in lower case."""
    return *_LOOPBACK, hostname.lower(), hostname.lower().partition(".")[0]


def _allocated(variables: Mapping[str, str]) -> list[str]:
    """The names of the Slurm allocation's nodes."""
    try:
        return [node.name for node in slurm.allocation(variables)]
    except ValueError:  # `place` has refused it already, unless the user has named the hosts
        return []


def _default_network(launcher: mpirun.Mpirun, placement: Sequence[Host]) -> str:
    if len(placement) == 1 or mpirun.has_chosen_interfaces(launcher):
        return ""
    return rank.NO_BRIDGES


def _start_timeout(request: Request, variables: Mapping[str, str]) -> float:
    given = request.start_timeout or variables.get("HOROVOD_START_TIMEOUT", "").strip() or 30
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        source = "the start timeout" if request.start_timeout else "HOROVOD_START_TIMEOUT"
        raise ValueError(f"{source} must be a number of seconds above 0, not {given!r}")
    return seconds
