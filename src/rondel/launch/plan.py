"""This module turns a `LaunchConfig` into the command that starts the job on this machine."""

import contextlib
import functools
import importlib.util
import os
import secrets
import shlex
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rondel._errors import RondelError
from rondel.launch import (
    environment,
    hosts,
    meeting,
    mpirun,
    mpirun_args,
    network,
    rank_wrapper,
    slurm,
    start,
)
from rondel.launch.arguments import seconds
from rondel.launch.config import LaunchConfig
from rondel.launch.hosts import Host
from rondel.launch.mpirun_output import TagFormat
from rondel.launch.output import say
from rondel.launch.own import front, routes
from rondel.launch.slurm_step import DaemonStep, plan_step

_LOOPBACK = ("localhost", "127.0.0.1")
_UNBOUND = ((), ("--bind-to", "none"), ("-bind-to", "none"))
"""Of all MPI arguments, Rondel's own launcher understands only these."""


class LaunchPlan(NamedTuple):
    config: LaunchConfig
    launcher: mpirun.Mpirun | None
    """`None` stands for Rondel's own launcher."""
    placement: Sequence[Host]
    """These hosts get ranks, and each has as many slots as it gets ranks."""
    arguments: Sequence[str]
    inherited: Mapping[str, str]
    settings: Mapping[str, str]
    tags: TagFormat | None
    setup: rank_wrapper.RankSetup
    start_timeout: float
    step: DaemonStep

    @property
    def size(self) -> int:
        return hosts.total_slots(self.placement)

    @property
    def launcher_name(self) -> str:
        return "mpirun" if self.launcher else "the launcher"

    @property
    def is_rank_0_local(self) -> bool:
        return self.placement[0].name in ("localhost", socket.gethostname())

    @property
    def variables(self) -> dict[str, str]:
        """Return the launcher's whole environment. The settings come last, in their own order."""
        left_out = {*self.step.hidden, *self.settings}
        return {k: v for k, v in self.inherited.items() if k not in left_out} | dict(self.settings)

    @property
    def advice(self) -> str:
        """Return what to check when ranks have not started on other hosts."""
        is_mpich = self.launcher and not self.launcher.is_open_mpi
        if self.step.nodes and not (is_mpich and mpirun_args.ssh_arguments(self.config)):
            reach = "`srun --overlap --ntasks-per-node=1 true` works in this allocation"
        else:
            reach = "`ssh HOST true` works for each host without a question"
        if not self.launcher:
            return f"Check that {reach}, and that each host has Rondel and {sys.executable}."
        return (
            f"Check that {reach}, that each host has {self.arguments[0]} and {sys.executable}, and "
            "that no firewall keeps it from connecting back to this one."
        )

    def __str__(self) -> str:
        """Return the command as one would type it into a shell."""
        words = ["env", *(f"-u {name}" for name in self.step.hidden)] if self.step.hidden else []
        words += [f"{name}={shlex.quote(value)}" for name, value in self.settings.items()]
        return " ".join([*words, shlex.join(self.arguments)])


def make(config: LaunchConfig, *, dry_run: bool = False, has_stdin: bool = False) -> LaunchPlan:
    """Plan a job. If the job `has_stdin`, rank 0 gets this process's standard input.

    The ranks of a `dry_run` send no messages, so that its command also works without a `Job`.
    """
    inherited = environment.outside_any_job(os.environ)
    hostname = socket.gethostname()
    placement = place_ranks(config, inherited, hostname)
    given = config.start_timeout or inherited.get("HOROVOD_START_TIMEOUT", "").strip() or 30
    timeout = seconds(
        given, "the start timeout" if config.start_timeout else "HOROVOD_START_TIMEOUT"
    )
    launcher = _choose_mpirun(config, inherited)
    _check(config, launcher)
    # An elastic job's rank 0 may move to another host, and no other host can reach a loopback.
    is_loopback = meeting.is_loopback(inherited.get("MASTER_ADDR", ""))
    if config.heartbeat or (is_loopback and len(placement) > 1):
        inherited.pop("MASTER_ADDR", None)

    assigned = mpirun_args.assignments(config.mpi_args)
    settings = assigned | environment.settings(config, inherited | assigned)
    step = plan_step(inherited, launcher, placement, local_names(hostname))
    # The launcher gets other values of the step's variables, or none. The ranks get the real ones.
    changed = [name for name in (*step.hidden, *step.settings) if name in inherited]
    settings |= {**step.settings, **{rank_wrapper.KEPT + name: inherited[name] for name in changed}}
    if step.nodes and hosts.is_local(placement):
        placement = list(step.nodes)

    users = mpirun_args.overridden(config.mpi_args)
    token = "" if dry_run or "output" in users else secrets.token_hex(8)
    # With no token, rank 0 cannot ask for frames. MPICH then does as well without them.
    framed = rank_wrapper.FRAMED if token or (launcher and launcher.is_open_mpi) else ""
    setup = rank_wrapper.RankSetup(
        token=token,
        folder="" if "folder" in users else os.getcwd(),
        counts="" if "mapping" in users else ",".join(str(host.slots) for host in placement),
        cores=rank_wrapper.BOUND if "binding" in users else "",
        heartbeat=str(config.heartbeat or "") if token else "",
        network=",".join(config.interfaces),
        input="" if not has_stdin else rank_wrapper.UNTOUCHED if "stdin" in users else framed,
    )
    planned = LaunchPlan(
        config, launcher, placement, (), inherited, settings, None, setup, timeout, step
    )
    return _through_mpirun(planned, launcher) if launcher else _through_front(planned)


def _check(config: LaunchConfig, launcher: mpirun.Mpirun | None) -> None:
    port = config.ssh_port
    if port is not None and not (type(port) is int and 0 < port < 65536):
        raise ValueError(f"the ssh port must be a number from 1 to 65535, not {port!r}")
    if launcher:
        mpirun_args.ssh_arguments(config)
    if config.ssh_identity_file and not os.path.isfile(config.ssh_identity_file):
        raise ValueError(f"the ssh identity file {config.ssh_identity_file} does not exist")
    network.check(config.interfaces)
    if launcher and (subnets := [e for e in config.interfaces if "/" in e and ":" in e]):
        raise ValueError(f"MPI cannot use the IPv6 subnet {subnets[0]}. Start the job with --gloo")
    users = mpirun_args.overridden(config.mpi_args)
    if "output" in users and (config.output_folder or config.timestamps):
        raise ValueError("the MPI arguments take over the output, so Rondel cannot file or time it")


def _through_mpirun(planned: LaunchPlan, launcher: mpirun.Mpirun) -> LaunchPlan:
    config, placement, settings = planned.config, planned.placement, dict(planned.settings)
    address = None
    if not launcher.is_open_mpi and not hosts.is_local(placement):
        if ssh := mpirun_args.ssh_arguments(config):
            settings["HYDRA_LAUNCHER_EXTRA_ARGS"] = ssh
        own = network.addresses(config.interfaces)
        address = next((own[name] for name in network.matching(config.interfaces, own)), None)
    setup = planned.setup._replace(master=_master_under_mpirun(planned))
    if placement[1:] and not (config.interfaces or mpirun.has_chosen_interfaces(launcher)):
        setup = setup._replace(network=rank_wrapper.NO_BRIDGES)
    names = environment.forwarded({*planned.inherited, *settings})
    if not launcher.is_open_mpi:
        settings[environment.LAST] = "1"
    here = local_names(socket.gethostname())
    forks = not any(node.name.lower() in here for node in planned.step.nodes)
    arguments = [
        launcher.path,
        *mpirun_args.build(
            launcher, config, placement, variables=names, address=address, forks=forks
        ),
        *start.command("rank_wrapper"),
        *rank_wrapper.encode(setup, config.command),
    ]
    has_tags = "output" not in mpirun_args.overridden(config.mpi_args)
    tags = mpirun_args.tag_format(launcher) if has_tags else None
    return planned._replace(arguments=arguments, settings=settings, tags=tags, setup=setup)


def _master_under_mpirun(planned: LaunchPlan) -> str:
    """mpirun cannot ask rank 0's host before the ranks start, so only this host is examined."""
    first, *peers = (host.name for host in planned.placement)
    address = first.rpartition("@")[2] if peers else meeting.LOOPBACK
    if first.lower() not in local_names(socket.gethostname()):
        return f"{address},{meeting.any_port()}"
    with contextlib.suppress(ValueError):  # The ranks will say that no interface matches.
        address = meeting.own_addresses(peers, planned.setup.network, planned.inherited)[0]
    with meeting.reserve_port() as holder:
        return f"{address},{holder.getsockname()[1]}"


def _through_front(planned: LaunchPlan) -> LaunchPlan:
    config, nodes = planned.config, [node.name for node in planned.step.nodes]
    here = {*local_names(socket.gethostname()), *(address for _, address in network.interfaces())}
    others = [host.name for host in planned.placement if host.name not in nodes]
    local = [name for name in others if name.lower() in here]
    setup = routes.FrontSetup(
        hosts=",".join(map(str, planned.placement)),
        local=",".join(local),
        srun=",".join(nodes),
        ssh=shlex.join(routes.remote_shell(config, planned.inherited)) if others != local else "",
    )
    words = routes.encode(setup, rank_wrapper.encode(planned.setup, config.command))
    return planned._replace(arguments=[*start.command("own.front"), *words], tags=front.TAGS)


def uses_mpi(config: LaunchConfig, environment: Mapping[str, str]) -> bool:
    """Return whether mpirun starts this job. Raise if the job asks for an MPI that is missing."""
    return _choose_mpirun(config, environment) is not None


def _choose_mpirun(config: LaunchConfig, variables: Mapping[str, str]) -> mpirun.Mpirun | None:
    needs = {
        "--mpi-args or --binding-args": tuple(config.mpi_args) not in _UNBOUND,
        "RONDEL_TRANSPORT=mpi": variables.get("RONDEL_TRANSPORT", "").strip().lower() == "mpi",
    }
    if config.controller == "gloo":
        if need := next(filter(needs.get, needs), None):
            raise ValueError(f"--gloo starts a job without MPI, so it cannot go with {need}")
        return None
    needs = {"--mpi": config.controller == "mpi"} | needs
    needs["RONDEL_MPIRUN"] = bool(variables.get("RONDEL_MPIRUN", "").strip())
    try:
        if importlib.util.find_spec("mpi4py") is None:
            raise mpirun.NoMpirun("mpi4py is not installed. Install it with `pip install mpi4py`.")
        return mpirun.find(variables)
    except mpirun.NoMpirun as error:
        if need := next(filter(needs.get, needs), None):
            raise RondelError(f"{need} asks for MPI, but {error}") from None
        if isinstance(error, mpirun.UnsupportedMpirun):
            _say_once(f"the job runs without MPI, since {error}")
        return None


_say_once = functools.cache(say)


def place_ranks(config: LaunchConfig, variables: Mapping[str, str], hostname: str) -> list[Host]:
    """Return the hosts that get ranks, each with its number of ranks."""
    ranks = config.num_proc
    if ranks is not None and not (type(ranks) is int and 1 <= ranks <= hosts.MAX_RANKS):
        raise ValueError(f"the number of ranks must be from 1 to {hosts.MAX_RANKS}, not {ranks!r}")
    if not config.hosts and (nodes := slurm.allocation(variables)):
        if ranks is None:
            slurm.check_tasks_are_known(variables)
        placement = slurm.place_ranks(nodes, ranks)
    elif ranks is None:
        raise ValueError("say how many ranks to start, as in -np 4")
    else:
        placement = hosts.fill(config.hosts or [Host("localhost", ranks)], ranks)
    if all(host.name.lower() in local_names(hostname) for host in placement):
        return [Host("localhost", hosts.total_slots(placement))]
    # MPICH would tell the other hosts to connect back to "localhost".
    named = (Host(hostname, h.slots) if h.name in _LOOPBACK else h for h in placement)
    return hosts.merge(named, "the job")


def local_names(hostname: str) -> tuple[str, ...]:
    """Return the names that users call this host by, in lower case."""
    return *_LOOPBACK, hostname.lower(), hostname.lower().partition(".")[0]
