"""The job that the user asked for, by flags or by the arguments of `rondel.run`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rondel.launch.hosts import Host


class LaunchConfig(NamedTuple):
    command: Sequence[str] = ()
    num_proc: int | None = None
    """`None` means one rank for each task of the Slurm allocation."""
    hosts: Sequence[Host] = ()
    """An empty list means the Slurm allocation, or else this host."""
    variables: Mapping[str, str] = {}
    """These variables are set for every rank, over those of the environment."""
    as_horovod: bool = False
    controller: str = ""
    """`mpi` asks for mpirun, and `gloo` for Rondel's own launcher. The default is MPI, if any."""
    ssh_port: int | None = None
    ssh_identity_file: str | None = None
    interfaces: Sequence[str] = ()
    """An interface is given by name or by subnet."""
    tcp: bool = False
    mpi_args: Sequence[str] = ()
    start_timeout: float | None = None
    output_folder: str | None = None
    timestamps: bool = False
    verbose: bool = False
    heartbeat: float | None = None
    """So many seconds pass between a rank's heartbeats. Only an elastic job has heartbeats."""
