"""`rondel report` prints what `rondel.report` finds in a timeline, and writes its page."""

import argparse
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from rondel.cli import extras


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="show from a timeline where a job's time goes",
        description="Show compute, hidden and exposed communication for each step, each bucket's "
        "bandwidth, and which rank the others wait for, with advice. Prints a summary, and "
        "writes one HTML page with plots.",
    )
    parser.add_argument(
        "trace", metavar="TRACE", help="a timeline of up to 4 GiB, as RONDEL_TIMELINE=TRACE writes"
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="the page (default: beside the trace, as .html)"
    )
    parser.set_defaults(run=partial(_run, parser))


def _run(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> int:
    # The summary is of use without the page, unless the user has asked for the page with -o.
    for_page = "jinja2", "matplotlib"
    extras.require("report", "ijson", "tabulate", *(() if flags.output is None else for_page))
    if no_page := extras.advice("report", *for_page):
        print(f"rondel report: there will be no page, since {no_page}", file=sys.stderr)
    from rondel.report import TraceError, analyse, read
    from rondel.report.words import printable

    def fail(message: str) -> NoReturn:
        parser.exit(2, f"rondel report: error: {printable(message)}\n")

    output = flags.trace.removesuffix(".json") + ".html" if flags.output is None else flags.output
    if all(map(os.path.exists, (flags.trace, output))) and os.path.samefile(flags.trace, output):
        fail(f"the page '{output}' would overwrite the trace. Name another file with -o")
    try:
        report = analyse(read(flags.trace))
    except TraceError as error:
        fail(f"cannot read '{flags.trace}': {error}")
    except MemoryError:
        fail(f"cannot read '{flags.trace}': out of memory. Trace fewer steps")
    except KeyboardInterrupt:
        return 130

    from rondel.report.terminal import summary

    _print(summary(report))
    if no_page:
        return 0
    from rondel.report.page import page

    try:
        Path(output).write_text(page(report, Path(flags.trace).name), "utf-8")
    except OSError as error:
        fail(f"cannot write the page to '{output}': {error.strerror}. Name another file with -o")
    _print(f"\nWrote {printable(output)}")
    return 0


def _print(text: str) -> None:
    """Print so that neither a terminal that lacks a character, nor `| head`, costs the page."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
