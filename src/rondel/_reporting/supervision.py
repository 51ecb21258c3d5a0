"""A rank's connection to the supervisor of an elastic job.

The connection is the standard output and input of the wrapper that `rondel run` puts between mpirun
and the rank's command, so it works wherever the command sends its own output. A rank may say:

    meeting    The rank is in init(), where only native code can end it without a message.
    met        The rank has left init(), in whatever way.
    folder     The rank's host keeps the commits in the given folder.
    training   The rank is in a function of `@run`, and so can pause at a commit.
    counted    A commit counts. The message has the state's number and the commit's number.
    holds      The rank's host holds all of the given commit.
    paused     The rank has stopped at a commit, and is about to exit.
    broken     The rank's communication has failed.
    ousted     The rank's program has failed after SIGTERM, which may have ended its workers.
    bug        The rank's program has failed.
    done       The rank's program is ending with status 0.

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
    """Report the error that ends the program. A mismatch is a bug, since it would come again."""
    if has_had_sigterm:
        return tell("ousted")
    is_ours = isinstance(error, RondelError) and not isinstance(error, MismatchError)
    is_broken = engine_is_broken or hasattr(error, _MARK) or isinstance(error, StallError)
    tell("broken" if is_ours and is_broken else "bug")


def is_asked_to_pause() -> bool:
    """Only rank 0 is ever asked to pause, and it reads each request only once."""
    if not is_on():
        return False
    with contextlib.suppress(OSError), open(open_input(os.O_NONBLOCK), "rb", 0) as line:
        return bool(line.read(64))
    return False


def open_input(flags: int = 0) -> int:
    return os.open(messages.wrapper_path(0), os.O_RDONLY | os.O_NOCTTY | flags)
