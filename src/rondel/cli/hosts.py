"""The flags that say where ranks run, which `rondel run` and `rondel doctor` share."""

import argparse

from rondel.cli.parser import at_least
from rondel.launch import arguments, hosts
from rondel.launch.request import Request


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("hosts")
    where = group.add_mutually_exclusive_group().add_argument
    where("-H", "--hosts", help="names with their slots, as a:2,b:4 (default: Slurm's, or this)")
    where("-hostfile", "--hostfile", metavar="FILE", help="a file with lines such as `a slots=2`")
    flag = group.add_argument
    flag("-p", "--ssh-port", type=at_least(1), metavar="PORT", help="of every host")
    flag("-i", "--ssh-identity-file", metavar="FILE", help="the private key")
    flag(
        "--network-interfaces",
        "--network-interface",
        action="append",
        default=[],
        metavar="NAMES",
        help="interfaces or subnets to use, as eth0,ens3 or 10.0.0.0/16",
    )
    flag(
        "--start-timeout",
        type=at_least(0),
        metavar="SECONDS",
        help="for all ranks to start (default: HOROVOD_START_TIMEOUT, or 30)",
    )
    flag("--tcp", action="store_true", help="use no InfiniBand or other fabric between hosts")
    flag("--mpi-args", metavar="WORDS", help='more for mpirun, as --mpi-args="-x NAME"')
    flag("--verbose", action="store_true", help="print the command before running it")


def request(flags: argparse.Namespace) -> Request:
    """It has no command and no number of ranks yet."""
    return Request(
        command=(),
        ranks=None,
        hosts=hosts.given(flags.hosts, flags.hostfile),
        ssh_port=flags.ssh_port,
        ssh_identity_file=arguments.absolute(flags.ssh_identity_file),
        interfaces=arguments.names(flags.network_interfaces),
        tcp=flags.tcp,
        mpi_args=arguments.words(flags.mpi_args, "--mpi-args"),
        start_timeout=flags.start_timeout,
        verbose=flags.verbose,
    )
