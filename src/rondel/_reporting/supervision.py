"""A rank's line to the supervisor of an elastic job.

The line is the standard output and input of the process that `rondel run` puts between mpirun and
the rank's command, so it works wherever the command sends its own. A rank may say:

    meeting    it is in init(), where only native code can end it without a word
    met        it has left init(), in whatever way
    folder     where its host keeps the commits
    training   it is in a function of `@run`, and so can pause at a commit
    counted    a commit counts: the number of its state, and its own
    holds      its host holds all of that commit
    paused     it has stopped at a commit, and is about to exit
    broken     its communication has failed
    ousted     its program has failed after SIGTERM, which may have ended its workers
    bug        its program has failed
    done       its program is ending with status 0

This module may import only the standard library, and modules that do likewise.
"""

import contextlib
import json
import os
from pathlib import Path

from rondel._errors import MismatchError, RondelError, StallError
from rondel._reporting import messages

RESETS = "_RONDEL_RESETS"
"""This variable counts the launches of the job that came before."""
JOB = "_RONDEL_JOB"
"""A job with no state directory has this folder, under each host's temporary folder."""
RESUMED = "_RONDEL_RESUMED"
"""This list in JSON says where the hosts had that folder in the job that is being resumed."""
COUNTED = "_RONDEL_COUNTED"
"""This variable names the last commit that has counted, as STATE:NUMBER for each state."""
STATE_DIR = "RONDEL_STATE_DIR"
COMMITS = "state-*/commit-*"
PAUSED = 75
"""A paused rank exits with this status, since 0 would tell a script that training is done."""

_MARK = "_rondel_is_broken"
has_paused = has_had_sigterm = False


def is_on() -> bool:
    return JOB in os.environ and messages.is_on()


def job_name() -> str | None:
    """Return the name that all launches of a supervised job share, and no other job has."""
    return Path(os.environ[JOB]).parent.name if is_on() else None


def tell(kind: str, text: object = "") -> None:
    if is_on():
        messages.send(kind, text)


def holds_commits(folder: str | Path) -> bool:
    return os.access(folder, os.R_OK | os.X_OK) and any(Path(folder).glob(COMMITS))


def resumed_folders() -> list[str]:
    return json.loads(os.environ.get(RESUMED, "[]")) if is_on() else []


def settle_folder() -> None:
    """A host's temporary folder may be another than in the job that this one resumes."""
    own = os.environ[JOB]
    os.environ[JOB] = next(filter(holds_commits, [own, *resumed_folders()]), own)
    tell("folder", json.dumps(os.environ[JOB]))


def last_counted(series: int) -> int:
    pairs = (word.split(":") for word in os.environ.get(COUNTED, "").split())
    return next((int(number) for which, number in pairs if int(which) == series), 0)


def tell_paused() -> None:
    global has_paused
    has_paused = True
    tell("paused")


def tell_broken(error: RondelError) -> None:
    vars(error)[_MARK] = True
    tell("broken")


def tell_failure(error: BaseException | None, *, engine_is_broken: bool) -> None:
    """The program is ending with this error. A mismatch would only come again."""
    if has_had_sigterm:
        return tell("ousted")
    is_ours = isinstance(error, RondelError) and not isinstance(error, MismatchError)
    is_broken = engine_is_broken or hasattr(error, _MARK) or isinstance(error, StallError)
    tell("broken" if is_ours and is_broken else "bug")


def is_asked_to_pause() -> bool:
    """Only rank 0 is ever asked, and it hears of it once."""
    if not is_on():
        return False
    with contextlib.suppress(OSError), open(open_input(os.O_NONBLOCK), "rb", 0) as line:
        return bool(line.read(64))
    return False


def open_input(flags: int = 0) -> int:
    return os.open(messages.wrapper_path(0), os.O_RDONLY | os.O_NOCTTY | flags)
