"""These pure functions say how the front reaches each host's daemon: here, by ssh or by srun."""

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rondel.launch import start
from rondel.launch.arguments import split_words
from rondel.launch.config import LaunchConfig
from rondel.launch.own import protocol

_AGENTS = ("PRTE_MCA_plm_ssh_agent", "OMPI_MCA_plm_rsh_agent")
# A Python from a site's module may not start without this variable, whose value is the first line.
_WITH_LIBRARIES = 'IFS= read -r LD_LIBRARY_PATH && export LD_LIBRARY_PATH && exec "$@"'
_SRUN = "srun --ntasks-per-node=1 --mpi=none --cpu-bind=none --kill-on-bad-exit=1 --export=ALL"


class FrontSetup(NamedTuple):
    hosts: str
    """This field lists all hosts with their ranks, as `a:2,b:1`."""
    local: str = ""
    """These names of hosts mean the front's own."""
    srun: str = ""
    """One srun reaches all these hosts."""
    ssh: str = ""
    """This command, in a shell's quoting, reaches any other host."""


class Route(NamedTuple):
    hosts: list[str]
    command: list[str]
    is_local: bool = False
    preface: bytes = b""
    """The command reads these bytes before it becomes the daemon."""


def encode(setup: FrontSetup, wrapper_words: Sequence[str]) -> list[str]:
    given = [f"{name}={value}" for name, value in setup._asdict().items() if value]
    return [*given, "--", *wrapper_words]


def decode(words: Sequence[str]) -> tuple[FrontSetup, list[str]]:
    end = words.index("--")
    return FrontSetup(**dict(word.split("=", 1) for word in words[:end])), list(words[end + 1 :])


def remote_shell(config: LaunchConfig, environment: Mapping[str, str]) -> list[str]:
    """Return ssh with its options, or the command that a cluster has named in its place."""
    variable = next(filter(environment.get, _AGENTS), "")
    # Open MPI allows alternatives, as in "ssh : rsh".
    words = split_words(environment.get(variable, "").partition(" : ")[0], variable) or ["ssh"]
    if os.path.basename(words[0]) == "ssh":
        # A terminal at the other end would echo the job's secret.
        words += ["-T", "-x", "-oBatchMode=yes", f"-oServerAliveInterval={protocol.PING_SECONDS}"]
        words += [f"-oServerAliveCountMax={protocol.MOST_MISSED_PINGS}"]
    chosen = ("-p", config.ssh_port), ("-i", config.ssh_identity_file)
    return words + [f"{flag}{value}" for flag, value in chosen if value]


def plan(setup: FrontSetup, names: Sequence[str], environment: Mapping[str, str]) -> list[Route]:
    daemon, routes = start.command("own.daemon"), []
    local, nodes = setup.local.split(","), dict.fromkeys(filter(None, setup.srun.split(",")))
    if nodes:
        size = [f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", f"--nodelist={setup.srun}"]
        routes.append(Route(list(nodes), [*_SRUN.split(), *size, "--input=all", *daemon]))
    line, preface = f"exec {shlex.join(daemon)}", b""
    if (libraries := environment.get("LD_LIBRARY_PATH")) and "\n" not in libraries:
        line = f"exec {shlex.join(['sh', '-c', _WITH_LIBRARIES, 'sh', *daemon])}"
        preface = os.fsencode(libraries) + b"\n"
    for name in (name for name in names if name not in nodes):
        remote = Route([name], [*shlex.split(setup.ssh), name, line], preface=preface)
        routes.append(Route([name], daemon, is_local=True) if name in local else remote)
    return routes
