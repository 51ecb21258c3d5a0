"""The `rondel` command. Its flags are public; everything in this package is internal.

Each subcommand is one module with a `register` function. Parsing imports neither torch nor MPI, so
that help is instant and works on a broken installation: a subcommand imports them when it runs,
after `extras` has checked for the optional packages that the subcommand needs.
"""

import argparse
import sys
from collections.abc import Sequence

from rondel import __version__
from rondel.cli import bench, doctor, report, run, run_flags, tune
from rondel.cli.parser import Parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = Parser(prog="rondel", description="Data-parallel training for PyTorch.")
    parser.add_argument("--version", action="version", version=f"rondel {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    launcher = run.register(commands)
    doctor.register(commands)
    bench.register(commands)
    tune.register(commands)
    report.register(commands)
    words, command = list(sys.argv[1:] if argv is None else argv), list[str]()
    if words[:1] == ["run"]:
        words[1:], command = run_flags.split(launcher, words[1:])
    arguments = parser.parse_args(words, argparse.Namespace(command=command, words=words))
    return arguments.run(arguments)
