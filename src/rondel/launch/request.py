"""What the user asked for, whether by flags or by the arguments of `rondel.run`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rondel.launch.hosts import Host


@dataclass(frozen=True)
class Request:
    command: Sequence[str]
    ranks: int | None
    """`None` is one for each task of the Slurm allocation."""
    hosts: Sequence[Host] = ()
    """None at all means the Slurm allocation, or else this host."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Set for every rank, over what the environment holds."""
    as_horovod: bool = False
    ssh_port: int | None = None
    ssh_identity_file: str | None = None
    interfaces: Sequence[str] = ()
    """Names and subnets."""
    tcp: bool = False
    mpi_args: Sequence[str] = ()
    start_timeout: float | None = None
    output_folder: str | None = None
    timestamps: bool = False
    verbose: bool = False
    heartbeat: float | None = None
    """In an elastic job, the seconds between a rank's signs of life."""
