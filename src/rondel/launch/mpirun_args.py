"""These pure functions build mpirun's arguments, for Open MPI and for MPICH's Hydra."""

import itertools
import re
from collections.abc import Sequence
from signal import Signals

from rondel.launch.config import LaunchConfig
from rondel.launch.hosts import Host, host_of_each_rank, is_local, total_slots
from rondel.launch.mpirun import Mpirun
from rondel.launch.mpirun_output import TagFormat
from rondel.launch.rank_wrapper import CARRIERS

_ONE_DASH_UNTIL_5 = "-bind-to", "-map-by", "-rank-by", "-report-bindings", "-oversubscribe"
_MAX_ARGUMENT = 128 << 10  # Linux sets this limit.
_FLAGS_BY_TOPIC = {
    "mapping": "rankfile rf map-by rank-by N npernode npersocket pernode bynode ppn",
    "binding": "rankfile rf bind-to binding cpu-set cpu-list cpus-per-proc cpus-per-rank",
    "folder": "wdir wd",
    "stdin": "stdin",
    "output": "output output-filename output-directory timestamp-output xml outfile-pattern "
    "outfile prepend-pattern prepend-rank l",
}


def overridden(mpi_args: Sequence[str]) -> set[str]:
    """Return the topics that the user's own arguments decide, and that Rondel so leaves alone."""
    flags = _flags(mpi_args)
    topics = {topic for topic, names in _FLAGS_BY_TOPIC.items() if flags & set(names.split())}
    if any(re.search(r":pe=|^rankfile:", word.lower()) for word in mpi_args):
        topics.add("binding")
    return topics


def build(
    mpirun: Mpirun,
    config: LaunchConfig,
    placement: Sequence[Host],
    *,
    variables: Sequence[str],
    address: str | None,
    forks: bool,
) -> list[str]:
    """Return the arguments that stand between mpirun and the ranks' command.

    `variables` are the names to forward, and `address` is where other hosts reach this one. Unless
    mpirun `forks` this host's ranks, a daemon starts them as on any other host.
    """
    if mpirun.is_open_mpi:
        groups = _open_mpi(mpirun, config, placement, forks=forks)
        export = [word for name in variables for word in ("-x", name)]
    else:
        groups = _hydra(config, placement, address)
        export = ["-genvlist", ",".join(variables)]
    own = list(config.mpi_args)
    if "folder" not in overridden(own):
        groups.append(["-wdir", "/"])  # The rank wrapper changes folder, and copes if it is absent.
    # Open MPI 5 refuses an option that comes twice.
    kept = [
        g for g in groups if not (g[1] in own if "mca" in g[0] else _flags(g[:1]) & _flags(own))
    ]
    if mpirun.is_open_mpi and mpirun.version >= (5,):
        own = ["-" + word if word in _ONE_DASH_UNTIL_5 else word for word in own]
    return [*itertools.chain(*kept), *export, *own]


def assignments(mpi_args: Sequence[str]) -> dict[str, str]:
    """Return each `-x NAME=VALUE`. Rondel's own `-x NAME` would win, so it needs the same value."""
    texts = (text for flag, text in itertools.pairwise(mpi_args) if flag == "-x" and "=" in text)
    return dict(text.split("=", 1) for text in texts)


def tag_format(mpirun: Mpirun) -> TagFormat:
    """Return the tag that mpirun puts before a rank's output, given the arguments of `build`."""
    if not mpirun.is_open_mpi:
        return TagFormat(rb"\[hydra,(\d+)\]<out>:", on_every_line=True)
    if mpirun.version < (5,):
        return TagFormat(rb"\[\d+,(\d+)\]<std(?:out|err|diag)>:", on_every_line=True)
    return TagFormat(rb"\[\d+,(\d+)\]<std(?:out|err|diag)>: ", on_every_line=False)


def ssh_arguments(config: LaunchConfig) -> str:
    port, key = config.ssh_port, config.ssh_identity_file
    if key is not None and not re.fullmatch(r"[\w./@+,=-]+", key):
        raise ValueError(
            f"MPI would split or expand the path {key!r}. Link the identity file to a path of "
            "letters, digits and ._-/, or name it in ~/.ssh/config"
        )
    return " ".join(f"{flag}{value}" for flag, value in (("-p", port), ("-i", key)) if value)


def _open_mpi(
    mpirun: Mpirun, config: LaunchConfig, placement: Sequence[Host], *, forks: bool
) -> list[list[str]]:
    users = overridden(config.mpi_args)
    is_5 = mpirun.version >= (5,)
    if not is_5 and (login := next((h.name for h in placement if "@" in h.name), None)):
        raise ValueError(f"{mpirun} cannot take {login}. Give that host's user in ~/.ssh/config")
    policy, hosts = "slot", ",".join(map(str, placement))
    if not is_5 and forks and "mapping" not in users and len(placement) > 1:
        # Open MPI 4 would put this host first, unless it is told each rank's host.
        each = ",".join(host_of_each_rank(placement))
        if len(each) < _MAX_ARGUMENT:
            policy, hosts = "seq", each
    groups = [["--allow-run-as-root"], ["-np", str(total_slots(placement))], ["--host", hosts]]
    if not any("oversubscribe" in word.lower() for word in config.mpi_args):
        groups.append(["--oversubscribe"])
    if "mapping" not in users:
        groups.append(["--map-by", policy])
    if "binding" not in users:
        groups.append(["--bind-to", "none"])
    if "output" not in users:  # Without `raw`, a prompt or a progress bar waits for its newline.
        groups.append(["--output", "tag:raw"] if is_5 else ["--tag-output"])
    mca, ssh = ("--prtemca", "plm_ssh") if is_5 else ("--mca", "plm_rsh")
    forwarded = ["SIGUSR1", "SIGUSR2", *(Signals(number).name for number in CARRIERS.values())]
    groups.append([mca, "ess_base_forward_signals", ",".join(forwarded)])
    if is_5:
        # A killed daemon leaves its contact files for debuggers behind, in a folder named by its
        # process id. A later daemon that gets the same id would fail to write them, and exit.
        groups.append([mca, "prte_pmix_tool_support", "0"])
    if not is_local(placement):
        # With tree spawn, hosts would log in to each other, and each would need the key.
        groups.append([mca, f"{ssh}_no_tree_spawn", "1"])
        if arguments := ssh_arguments(config):
            groups.append([mca, f"{ssh}_args", arguments])
        if config.interfaces:
            groups.append([mca, "oob_tcp_if_include", ",".join(config.interfaces)])
    return groups


def _hydra(config: LaunchConfig, placement: Sequence[Host], address: str | None) -> list[list[str]]:
    groups = [["-np", str(total_slots(placement))], ["-hosts", ",".join(map(str, placement))]]
    if "output" not in overridden(config.mpi_args):
        groups.append(["-prepend-pattern", "[hydra,%r]<out>:"])
    if is_local(placement):
        groups.append(["-launcher", "fork"])
    elif ssh_arguments(config):  # Hydra gets the arguments themselves in a variable.
        groups.append(["-launcher", "ssh"])
    if address:
        groups.append(["-localhost", address])
    return groups


def _flags(words: Sequence[str]) -> set[str]:
    return {word.lstrip("-").partition("=")[0] for word in words if word.startswith("-")}
