"""The flags of an elastic job."""

import argparse
import dataclasses
import os
import sys
from functools import partial
from typing import Any

from rondel._elastic.supervisor.options import FLAGS, Rules
from rondel.cli.parser import at_least


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "elastic",
        "With --min-np, a discovery script or a state directory, the job is launched again when a "
        "rank is lost or the hosts change, and resumes from its last commit.",
    )

    def flag(name: str, meaning: str, *aliases: str, **options: Any) -> None:
        group.add_argument(FLAGS[name], *aliases, dest=name, help=meaning, **options)

    count = partial(flag, type=at_least(1), metavar="N")
    seconds = partial(flag, type=float, metavar="SECONDS")
    count("least", "with fewer slots, wait for more (default: -np)", "--min-num-proc")
    count("most", "use no more slots (default: all)", "--max-num-proc")
    flag("script", "prints a line of HOST:SLOTS for each host; runs every second", metavar="FILE")
    count("slots", "for a host that the script prints with none")
    flag("state_dir", "keep commits here on each host, and resume from them", metavar="FOLDER")
    flag("resume", "go on from the default folder that a job has left", metavar="FOLDER")
    seconds("timeout", "to wait for slots (default: HOROVOD_ELASTIC_TIMEOUT, or 600)")
    seconds("host_timeout", "for a host or the discovery script to answer (default: 30)")
    count("reset_limit", "launch again at most so often (default: no limit)", type=at_least(0))
    seconds("cooldown", "until a host that failed is tried again (default: never)", nargs=2)


def rules(flags: argparse.Namespace) -> Rules:
    given = {name: getattr(flags, name) for name in FLAGS}
    rules, words = Rules(**given).with_environment(os.environ), sys.argv[2:]
    if rules.state_dir and not flags.state_dir:  # The shell that resumes may lack the variable.
        words = [FLAGS["state_dir"], rules.state_dir, *words]
    return dataclasses.replace(rules, words=words)
