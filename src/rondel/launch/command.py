"""mpirun's options for a request. These are pure functions."""

import itertools
import re
from collections.abc import Sequence
from signal import Signals
from typing import NamedTuple

from rondel.launch.hosts import Host
from rondel.launch.lines import Tags
from rondel.launch.mpirun import OPEN_MPI, Mpirun
from rondel.launch.rank import CARRIERS
from rondel.launch.request import Request

_ONE_DASH_UNTIL_5 = "-bind-to", "-map-by", "-rank-by", "-report-bindings", "-oversubscribe"
_LONGEST_ARGUMENT = 128 << 10  # Linux's


class Taken(NamedTuple):
    """What the user's own arguments to mpirun decide. Rondel then leaves that alone."""

    mapping: bool
    binding: bool
    folder: bool
    output: bool

    @classmethod
    def by(cls, mpi_args: Sequence[str]) -> "Taken":
        flags = _flags(mpi_args)
        files = {"rankfile", "rf"}
        mapping = {"map-by", "rank-by", "N", "npernode", "npersocket", "pernode", "bynode", "ppn"}
        binding = {"bind-to", "binding", "cpu-set", "cpu-list", "cpus-per-proc", "cpus-per-rank"}
        output = {"output", "output-filename", "output-directory", "timestamp-output", "xml"}
        output |= {"outfile-pattern", "outfile", "prepend-pattern", "prepend-rank", "l"}
        cores_each = any(re.search(r":pe=|^rankfile:", word.lower()) for word in mpi_args)
        return cls(
            bool(flags & (mapping | files)),
            bool(flags & (binding | files)) or cores_each,
            bool(flags & {"wdir", "wd"}),
            bool(flags & output),
        )


def options(
    mpirun: Mpirun,
    request: Request,
    placement: Sequence[Host],
    variables: Sequence[str],
    address: str | None,
    forks: bool = True,
) -> list[str]:
    """`variables` are the names to forward, and `address` is where other hosts reach this one.

    Unless mpirun `forks` this host's ranks, a daemon starts them as on any other host.
    """
    if mpirun.vendor == OPEN_MPI:
        groups = _open_mpi(mpirun, request, placement, forks)
        export = [word for name in variables for word in ("-x", name)]
    else:
        groups = _hydra(request, placement, address)
        export = ["-genvlist", ",".join(variables)]
    if not Taken.by(request.mpi_args).folder:
        groups.append(["-wdir", "/"])  # `rank` changes folder, and copes if a host lacks it
    # Open MPI 5 refuses an option that comes twice.
    flags = _flags(request.mpi_args)
    kept = [
        group
        for group in groups
        if not (group[1] in request.mpi_args if "mca" in group[0] else _flags(group[:1]) & flags)
    ]
    own = list(request.mpi_args)
    if mpirun.vendor == OPEN_MPI and mpirun.version >= (5,):
        own = ["-" + word if word in _ONE_DASH_UNTIL_5 else word for word in own]
    return [*(word for group in kept for word in group), *export, *own]


def assignments(mpi_args: Sequence[str]) -> dict[str, str]:
    """Each `-x NAME=VALUE`. Rondel's own `-x NAME` would win, so it must have the same value."""
    texts = (text for flag, text in itertools.pairwise(mpi_args) if flag == "-x" and "=" in text)
    return {name: value for name, _, value in (text.partition("=") for text in texts)}


def tags(mpirun: Mpirun) -> Tags:
    """What mpirun puts before a rank's output, given these options."""
    if mpirun.vendor != OPEN_MPI:
        return Tags(rb"\[hydra,(\d+)\]<out>:", on_every_line=True)
    if mpirun.version < (5,):
        return Tags(rb"\[\d+,(\d+)\]<std(?:out|err|diag)>:", on_every_line=True)
    return Tags(rb"\[\d+,(\d+)\]<std(?:out|err|diag)>: ", on_every_line=False)


def is_local(placement: Sequence[Host]) -> bool:
    return [host.name for host in placement] == ["localhost"]


def _open_mpi(
    mpirun: Mpirun, request: Request, placement: Sequence[Host], forks: bool
) -> list[list[str]]:
    taken = Taken.by(request.mpi_args)
    new = mpirun.version >= (5,)
    if not new and (login := next((h.name for h in placement if "@" in h.name), None)):
        raise ValueError(f"{mpirun} cannot take {login}. Give that host's user in ~/.ssh/config")
    count, hosts = _where("--host", placement)
    policy = "slot"
    if not new and forks and not taken.mapping and len(placement) > 1:
        # Open MPI 4 would put this host first, unless it is told each rank's.
        each = ",".join(host.name for host in placement for _ in range(host.slots))
        if len(each) < _LONGEST_ARGUMENT:
            policy, hosts = "seq", ["--host", each]
    groups = [["--allow-run-as-root"], count, hosts]
    if not any("oversubscribe" in word.lower() for word in request.mpi_args):
        groups.append(["--oversubscribe"])
    if not taken.mapping:
        groups.append(["--map-by", policy])
    if not taken.binding:
        groups.append(["--bind-to", "none"])
    if not taken.output:  # without `raw`, a prompt or a progress bar would wait for its newline
        groups.append(["--output", "tag:raw"] if new else ["--tag-output"])
    mca, ssh = ("--prtemca", "plm_ssh") if new else ("--mca", "plm_rsh")
    passed_on = ["SIGUSR1", "SIGUSR2", *(Signals(number).name for number in CARRIERS.values())]
    groups.append([mca, "ess_base_forward_signals", ",".join(passed_on)])
    if not is_local(placement):
        # Otherwise hosts would log in to each other, and each would need the key.
        groups.append([mca, f"{ssh}_no_tree_spawn", "1"])
        if arguments := ssh_arguments(request):
            groups.append([mca, f"{ssh}_args", arguments])
        if request.interfaces:
            groups.append([mca, "oob_tcp_if_include", ",".join(request.interfaces)])
    return groups


def _hydra(request: Request, placement: Sequence[Host], address: str | None) -> list[list[str]]:
    groups = _where("-hosts", placement)
    if not Taken.by(request.mpi_args).output:
        groups.append(["-prepend-pattern", "[hydra,%r]<out>:"])
    if is_local(placement):
        groups.append(["-launcher", "fork"])
    elif ssh_arguments(request):  # they reach it in a variable
        groups.append(["-launcher", "ssh"])
    if address:
        groups.append(["-localhost", address])
    return groups


def ssh_arguments(request: Request) -> str:
    port, key = request.ssh_port, request.ssh_identity_file
    if port is not None and not (type(port) is int and 0 < port < 65536):
        raise ValueError(f"the ssh port must be a number from 1 to 65535, not {port!r}")
    if key is not None and not re.fullmatch(r"[\w./@+,=-]+", key):
        raise ValueError(
            f"MPI would split or expand the path {key!r}. Link the identity file to a path of "
            "letters, digits and ._-/, or name it in ~/.ssh/config"
        )
    return " ".join([*([f"-p{port}"] if port else []), *([f"-i{key}"] if key else [])])


def _where(flag: str, placement: Sequence[Host]) -> list[list[str]]:
    hosts = ",".join(f"{host.name}:{host.slots}" for host in placement)
    return [["-np", str(sum(host.slots for host in placement))], [flag, hosts]]


def _flags(words: Sequence[str]) -> set[str]:
    return {word.lstrip("-").partition("=")[0] for word in words if word.startswith("-")}
