"""`rondel doctor` prints the findings of `rondel.doctor`."""

import argparse
from functools import partial
from typing import Any

from rondel.cli import run_flags
from rondel.doctor import self_test


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check this installation, and try a small job",
        description="Check the vector instructions, CUDA, NCCL and any MPI, then run a small "
        "allreduce as `rondel run` would: on the given hosts, on Slurm's, or here.",
    )
    run_flags.add_hosts(parser)
    parser.set_defaults(run=partial(_run, parser))


def _run(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> int:
    problems = 0
    try:
        for topic, text, remedy in self_test.run(run_flags.host_config(flags)):
            problems += bool(remedy)
            entry = f"{topic}: {text}" + (f"\nRemedy: {remedy}" if remedy else "")
            mark = "PROBLEM" if remedy else ""
            print(f"{mark:9}" + entry.replace("\n", "\n" + " " * 11), flush=True)
    except ValueError as error:
        parser.exit(2, f"rondel doctor: error: {error}\n")
    except KeyboardInterrupt:
        return 130
    print(f"{problems or 'No'} problem{'' if problems == 1 else 's'} found.")
    return 1 if problems else 0
