"""The flags of `rondel run`, which are horovodrun's. `rondel doctor` shares those about hosts."""

import argparse
import re
import shlex
import shutil
from collections.abc import Callable, Sequence
from functools import partial

from rondel._horovod_options import FLAGS_WITHOUT_EFFECT, OPTIONS
from rondel._version import __version__
from rondel.cli.parser import at_least
from rondel.launch import arguments, hosts
from rondel.launch.config import LaunchConfig

_RANKS = "-np {value}, which counts the ranks of all hosts together"
_HOSTS = "-H with each host's ranks, as in -np 8 -H a:4,b:4"
_RENDEZVOUS = "nothing: Rondel connects the ranks. Name the hosts with -H, as in -H a:4,b:4"
# These are other launchers' flags. Underscores count as dashes, and two dashes as one.
_INSTEAD = {
    **dict.fromkeys(["nproc-per-node", "nproc", "nprocs", "np", "ntasks"], _RANKS),
    **dict.fromkeys(["num-processes", "num-gpus"], _RANKS),
    **dict.fromkeys(["nnodes", "nodes", "N", "npernode", "ppn", "ntasks-per-node"], _HOSTS),
    **dict.fromkeys(["master-addr", "master-port", "node-rank", "standalone"], _RENDEZVOUS),
    **dict.fromkeys(["rdzv-backend", "rdzv-endpoint", "rdzv-id"], _RENDEZVOUS),
    **dict.fromkeys(["machinefile", "f"], "--hostfile {value}"),
    **dict.fromkeys(["bind-to", "map-by"], "--binding-args={both}"),
    **dict.fromkeys(["allow-run-as-root", "oversubscribe"], "nothing: Rondel allows that anyway"),
    "max-restarts": "--reset-limit {value}, with --min-np for an elastic job",
    "mca": '--mpi-args="--mca NAME VALUE"',
    "m": "the whole command after the flags: python -m {value}",
}
_HOST = re.compile(r"[\w@][\w.@-]*(:\d+)?(,[\w@][\w.@-]*(:\d+)?)*,?")


def add_all(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    switch = partial(flag, action="store_true")
    flag("-np", "--num-proc", type=at_least(1), metavar="N", help="ranks; optional under Slurm")
    switch("--as-horovod", help="make `import horovod` give Rondel, with Horovod's timing")
    switch("--dry-run", help="print the command, and start nothing")
    flag("--config-file", metavar="FILE", help="horovodrun's YAML file; flags win over it")
    flag("--binding-args", metavar="WORDS", help="for mpirun, in place of Rondel's share of cores")
    flag("--output-filename", metavar="FOLDER", help="also write FOLDER/rank.N/stdout and stderr")
    switch("-prefix-timestamp", "--prefix-output-with-timestamp", help="on every line of output")
    switch("-cb", "--check-build", help="list what this installation can use")
    flag("-v", "--version", action="version", version=f"rondel {__version__}")
    flag("--tuning", metavar="FILE", help="follow this file of `rondel tune` (RONDEL_TUNING)")
    add_servers(parser)
    add_hosts(parser)
    _add_elastic(parser)
    _add_tuning(parser)
    group = parser.add_argument_group("accepted, with no effect")
    for name in FLAGS_WITHOUT_EFFECT:
        group.add_argument(name, action="store_true")


def add_servers(parser: argparse.ArgumentParser) -> None:
    meaning = "spare hosts that only add, as s1,s2; -np does not count them"
    parser.add_argument("--servers", metavar="HOSTS", help=meaning)


def add_hosts(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("hosts")
    where = group.add_mutually_exclusive_group().add_argument
    where("-H", "--hosts", help="names with their slots, as a:2,b:4 (default: Slurm's, or this)")
    where("-hostfile", "--hostfile", metavar="FILE", help="a file with lines such as `a slots=2`")
    either = group.add_mutually_exclusive_group().add_argument
    way = partial(either, dest="controller", action="store_const", default="")
    way("--mpi", const="mpi", help="start through mpirun (default, where MPI is installed)")
    way("--gloo", const="gloo", help="start without MPI, through Rondel's own launcher")
    flag = group.add_argument
    flag("-p", "--ssh-port", type=at_least(1), metavar="PORT", help="of every host")
    flag("-i", "--ssh-identity-file", metavar="FILE", help="the private key")
    use = "interfaces or subnets to use, as eth0,ens3 or 10.0.0.0/16"
    flag("--network-interfaces", "--network-interface", action="append", metavar="NAMES", help=use)
    wait = "for all ranks to start (default: HOROVOD_START_TIMEOUT, or 30)"
    flag("--start-timeout", type=at_least(0), metavar="SECONDS", help=wait)
    flag("--tcp", action="store_true", help="use no InfiniBand or other fabric between hosts")
    flag("--mpi-args", metavar="WORDS", help='more for mpirun, as --mpi-args="-x NAME"')
    flag("--verbose", action="store_true", help="print the command before running it")


def host_config(flags: argparse.Namespace) -> LaunchConfig:
    """Return what the flags of `add_hosts` say. The config has no command and no size yet."""
    return LaunchConfig(
        hosts=hosts.from_list_or_file(flags.hosts, flags.hostfile),
        controller=flags.controller,
        ssh_port=flags.ssh_port,
        ssh_identity_file=arguments.absolute_path(flags.ssh_identity_file),
        interfaces=arguments.split_names(flags.network_interfaces or ()),
        tcp=flags.tcp,
        mpi_args=arguments.split_words(flags.mpi_args, "--mpi-args"),
        start_timeout=flags.start_timeout,
        verbose=flags.verbose,
    )


def split(parser: argparse.ArgumentParser, words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the launcher's own flags, and the command that follows them.

    argparse must never see the command: it would reject `train.py --log 3` as an ambiguous flag.
    """
    actions = parser._option_string_actions
    arity = {name: 1 if a.nargs is None else int(a.nargs) for name, a in actions.items()}
    own, rest = [], list(words)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        if word.partition("=")[0] not in arity and (hint := _hint_for_flag(word, rest)):
            parser.exit(2, f"rondel run: error: {hint}\n")
        meant = [word] if word in arity else [name for name in arity if name.startswith(word)]
        count = max((arity[name] for name in meant), default=0)
        taken, rest = rest[:count], rest[count:]
        looks_like_flag = taken and word in ("--mpi-args", "--binding-args")
        own += [f"{word}={taken[0]}"] if looks_like_flag else [word, *taken]
    return own, rest


def _hint_for_flag(word: str, following: Sequence[str]) -> str | None:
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


def hint_for_hosts(given: str | None, command: Sequence[str], ranks: int | None) -> str | None:
    """Return a hint if the command begins with more hosts, as after `-H a:2 b:2`."""
    if not given:
        return None
    # A bare word may be a program that only other hosts have, unless the hosts lack slots anyway.
    takes_bare = given.endswith(",") or (ranks != 1 and not set(given) & set(":,"))
    more = []
    for word in command[:-1]:
        is_bare = ":" not in word and not word.endswith(",")
        if not _HOST.fullmatch(word) or (is_bare and (not takes_bare or shutil.which(word))):
            break
        more.append(word)
    if not more:
        return None
    joined = ",".join(word.strip(",") for word in (given, *more))
    return f"separate hosts with commas, and no spaces: -H {joined}"


def _add_elastic(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group(
        "elastic",
        "With --min-np, a discovery script or a state directory, the job is launched again when a "
        "rank is lost or the hosts change, and resumes from its last commit.",
    ).add_argument
    count = partial(flag, type=at_least(1), metavar="N")
    seconds, folder = partial(flag, type=float, metavar="SECONDS"), partial(flag, metavar="FOLDER")
    count("--min-np", "--min-num-proc", help="with fewer slots, wait for more (default: -np)")
    count("--max-np", "--max-num-proc", help="use no more slots (default: all)")
    script = "prints a line of HOST:SLOTS for each host; runs every second"
    flag("--host-discovery-script", metavar="FILE", help=script)
    count("--slots-per-host", help="for a host that the script prints with none")
    folder("--state-dir", help="keep commits here on each host, and resume from them")
    folder("--resume", help="go on from the default folder that a job has left")
    seconds("--elastic-timeout", help="to wait for slots (default: HOROVOD_ELASTIC_TIMEOUT or 600)")
    seconds("--host-timeout", help="for a host or the discovery script to answer (default: 30)")
    count("--reset-limit", type=at_least(0), help="launch again at most so often (default: always)")
    cooldown = "until a host that failed is tried again (default: never)"
    seconds("--blacklist-cooldown-range", nargs=2, help=cooldown)


def _add_tuning(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("tuning", "Each sets a variable for the ranks.")
    for option in OPTIONS:
        name = option.variable
        if not option.switches:
            convert = partial(_convert, option.convert)
            group.add_argument(option.flag, dest=name, type=convert, metavar="VALUE", help=name)
            continue
        either = group.add_mutually_exclusive_group().add_argument
        for switch, value in option.switches.items():
            either(switch, dest=name, action="store_const", const=value, help=f"{name}={value}")


def _convert(convert: Callable[[str], str], text: str) -> str:
    try:
        return convert(text)
    except ValueError as error:  # argparse would otherwise drop the message.
        raise argparse.ArgumentTypeError(error) from None
