"""Argument parsing for a command that a launcher may have started many times over."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from rondel.bench import sweep

DEFAULT = " (default: %(default)s)"
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")


def speaks_for_job() -> bool:
    """Whether this process is rank 0, or alone. It needs no MPI."""
    return next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0") == "0"


class Parser(argparse.ArgumentParser):
    """Prints help and errors once for the job, not once for each rank."""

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
    """The argument type of whole numbers from `least` upwards."""

    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(
                f"expected a whole number of at least {least}, got {text!r}"
            )
        return int(text)

    return parse


def some_of(*known: str) -> Callable[[str], tuple[str, ...]]:
    """The argument type of comma-separated lists of known names, and of `all`."""

    def parse(text: str) -> tuple[str, ...]:
        names = known if text == "all" else tuple(dict.fromkeys(text.split(",")))
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(
                    f"expected 'all' or some of {','.join(known)}, got {name!r}"
                )
        return names

    return parse


def add_count(
    parser: argparse.ArgumentParser, short: str, long: str, least: int, default: int, meaning: str
) -> None:
    parser.add_argument(
        short, long, type=at_least(least), default=default, metavar="N", help=meaning + DEFAULT
    )


def add_names(
    parser: argparse.ArgumentParser, flags: tuple[str, ...], known: tuple[str, ...], default: str
) -> None:
    meaning = f"all, or a comma-separated list from: {', '.join(known)}"
    parser.add_argument(
        *flags, type=some_of(*known), default=default, metavar="NAMES", help=meaning + DEFAULT
    )


def size_in_bytes(text: str) -> int:
    try:
        return sweep.parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def add_sizes(parser: argparse.ArgumentParser) -> None:
    size: dict[str, Any] = {"type": size_in_bytes, "metavar": "SIZE"}
    parser.add_argument(
        "-b", "--minbytes", **size, default="4", help="smallest size, with K, M or G" + DEFAULT
    )
    parser.add_argument("-e", "--maxbytes", **size, default="64M", help="largest size" + DEFAULT)
    add_count(parser, "-f", "--stepfactor", 2, 4, "factor from one size to the next")
