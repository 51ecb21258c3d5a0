"""Tells a user who typed another launcher's flag what `rondel run` takes in its place."""

import re
import shlex
import shutil
from collections.abc import Sequence

_RANKS = "-np {value}, which counts the ranks of all hosts together"
_HOSTS = "-H with each host's ranks, as in -np 8 -H a:4,b:4"
_RENDEZVOUS = "nothing: MPI connects the ranks. Name the hosts with -H, as in -H a:4,b:4"
# Underscores count as dashes, and two dashes as one.
_INSTEAD = {
    **dict.fromkeys(["nproc-per-node", "nproc", "nprocs", "np", "ntasks"], _RANKS),
    **dict.fromkeys(["num-processes", "num-gpus"], _RANKS),
    **dict.fromkeys(["nnodes", "nodes", "N", "npernode", "ppn", "ntasks-per-node"], _HOSTS),
    **dict.fromkeys(["master-addr", "master-port", "node-rank", "standalone"], _RENDEZVOUS),
    **dict.fromkeys(["rdzv-backend", "rdzv-endpoint", "rdzv-id"], _RENDEZVOUS),
    **dict.fromkeys(["machinefile", "f"], "--hostfile {value}"),
    **dict.fromkeys(["bind-to", "map-by"], "--binding-args={both}"),
    **dict.fromkeys(["allow-run-as-root", "oversubscribe"], "nothing: Rondel passes it itself"),
    "max-restarts": "--reset-limit {value}, with --min-np for an elastic job",
    "mca": '--mpi-args="--mca NAME VALUE"',
    "m": "the whole command after the flags: python -m {value}",
}
_HOST = re.compile(r"[\w@][\w.@-]*(:\d+)?(,[\w@][\w.@-]*(:\d+)?)*,?")


def for_flag(word: str, following: Sequence[str]) -> str | None:
    """Return a hint for a flag that `rondel run` does not have, if another launcher has it."""
    flag, equals, value = word.partition("=")
    value = value if equals else following[0] if following else "VALUE"
    name = flag.lstrip("-").replace("_", "-")
    if name in ("x", "genv", "env"):
        assignment = value if "=" in value else f"{value}=VALUE"
        return (
            f"there is no {flag}, since every exported variable goes to the ranks. Write "
            f"{shlex.quote(assignment)} before `rondel run`, or pass mpirun's own flag as "
            f"--mpi-args={shlex.quote(f'{flag} {value}')}"
        )
    if name not in _INSTEAD:
        return None
    instead = _INSTEAD[name].format(value=value, both=shlex.quote(f"{flag} {value}"))
    return f"there is no {flag}. In its place, write {instead}"


def for_hosts(hosts: str, command: Sequence[str], ranks: int | None) -> str | None:
    """Return a hint if the command begins with more hosts, as after `-H a:2 b:2`."""
    # A bare word may be a program that only other hosts have, unless the hosts lack slots anyway.
    takes_bare = hosts.endswith(",") or (ranks != 1 and not set(hosts) & set(":,"))
    more = []
    for word in command[:-1]:
        is_bare = ":" not in word and not word.endswith(",")
        if not _HOST.fullmatch(word) or (is_bare and (not takes_bare or shutil.which(word))):
            break
        more.append(word)
    if not more:
        return None
    joined = ",".join(word.strip(",") for word in (hosts, *more))
    return f"separate hosts with commas, and no spaces: -H {joined}"
