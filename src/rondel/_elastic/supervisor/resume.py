"""Spells out how to resume a job."""

import os
import shlex
import shutil
import sys

from rondel._elastic.supervisor.options import FLAGS, Rules


def command(rules: Rules, folder: str) -> str:
    """A line for a shell, or else a call of `rondel.run`. The `folder` has the job's commits."""
    if rules.words is None:
        return f"rondel.run(..., {'state_dir' if rules.state_dir else 'resume'}={folder!r})"
    added = [] if rules.state_dir or rules.resume else [FLAGS["resume"], folder]
    line = shlex.join([*_program(), "run", *added, *rules.words])
    try:
        return f"cd {shlex.quote(os.getcwd())} && {line}"
    except FileNotFoundError:
        return line


def _program() -> list[str]:
    is_on_path = shutil.which("rondel") == sys.argv[0]
    return ["rondel"] if is_on_path else [sys.executable, "-m", "rondel.cli"]
