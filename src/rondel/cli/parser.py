"""Argument parsing for a command that a launcher may have started many times over."""

import argparse
import os
import re
import sys
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NoReturn

from rondel._bootstrap import launchers

DEFAULT = " (default: %(default)s)"
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}


def speaks_for_job() -> bool:
    """Tell whether this process is rank 0 or alone, without meeting the others.

    RANK alone does not count. A pod's shell has it too, and nobody gathers such ranks' output.
    """
    names = list(_RANK_VARIABLES)
    if "TORCHELASTIC_RUN_ID" in os.environ or launchers.OWN_STORE in os.environ:
        names.insert(0, "RANK")
    if launchers.is_srun_task(os.environ):
        names.append("SLURM_PROCID")
    return next((os.environ[name] for name in names if name in os.environ), "0") == "0"


class Parser(argparse.ArgumentParser):
    """A parser that prints help and errors once for the job, not once for each rank."""

    def _print_message(self, message: str, file: Any = None) -> None:
        if speaks_for_job():
            super()._print_message(message, file)

    def error(self, message: str) -> NoReturn:
        if speaks_for_job():
            super().error(message)
        # Rank 0 has the same flags and fails the job. If this rank failed first, the launcher
        # would kill rank 0 before it had said why.
        sys.exit(0)


def at_least(least: int) -> Callable[[str], int]:
    """Return the argument type of whole numbers from `least` upwards."""

    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(
                f"expected a whole number of at least {least}, got {text!r}"
            )
        return int(text)

    return parse


def size_in_bytes(text: str) -> int:
    """Parse a size such as `512`, `32K`, `1.5M` or `1G`, whose units are powers of 1,024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([KMG]?)", text.upper())
    size = int(Fraction(match[1]) * _UNITS[match[2]]) if match else 0
    if size < 1:
        raise argparse.ArgumentTypeError(
            f"expected a size of at least 1 byte, such as 8, 32K or 1G, got {text!r}"
        )
    return size


def add_count(
    parser: argparse.ArgumentParser, short: str, long: str, least: int, default: int, meaning: str
) -> argparse.Action:
    return parser.add_argument(
        short, long, type=at_least(least), default=default, metavar="N", help=meaning + DEFAULT
    )


def add_names(
    parser: argparse.ArgumentParser, *flags: str, known: tuple[str, ...], default: str = "all"
) -> None:
    """Add a flag that takes `all`, or a comma-separated list of the known names."""

    def parse(text: str) -> tuple[str, ...]:
        names = known if text == "all" else tuple(dict.fromkeys(text.split(",")))
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(
                    f"expected 'all' or some of {','.join(known)}, got {name!r}"
                )
        return names

    meaning = f"all, or a comma-separated list from: {', '.join(known)}{DEFAULT}"
    parser.add_argument(*flags, type=parse, default=default, metavar="NAMES", help=meaning)
