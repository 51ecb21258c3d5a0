"""The `rondel` command. Its flags are public; everything in this package is internal.

Each subcommand is one module with a `register` function. Parsing imports neither torch nor MPI, so
that help is instant and works on a broken installation: a subcommand imports them when it runs.
"""

from collections.abc import Sequence

import rondel
from rondel.cli import bench
from rondel.cli.parser import Parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    parser = Parser(prog="rondel", description="Data-parallel training for PyTorch.")
    parser.add_argument("--version", action="version", version=f"rondel {rondel.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    bench.register(commands)
    arguments = parser.parse_args(argv)
    return arguments.run(arguments)
