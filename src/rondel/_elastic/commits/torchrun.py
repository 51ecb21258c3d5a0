"""Under torchrun, the agents restart the ranks, so commits must last as long as the agents do.

Each agent has a private log folder of its own, which outlives restarts. A job with no state
directory keeps its commits there, and removes them once all of its ranks have succeeded.
"""

import contextlib
import os
import shutil
from pathlib import Path

from rondel._elastic.commits.folder_lock import gather
from rondel._errors import PeerError, RondelError
from rondel._interface import lifecycle
from rondel._reporting import supervision
from rondel._runtime import exit_status
from rondel._runtime import world as _world

folder: Path | None = None
"""This folder stands in for the host's state directory, once `settle_folder` has found one."""


def is_on() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def has_restarted() -> bool:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


def settle_folder() -> None:
    """Every rank calls this function. A host's ranks share one folder, whatever their agent."""
    global folder
    world = _world.current()
    # The variable is AGENT'S FOLDER/attempt_N/LOCAL RANK/error.json, or empty if there are no logs.
    above = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).absolute().parents
    own = above[2] / "rondel" if len(above) > 2 and above[1].name.startswith("attempt_") else None
    offers = gather(own and (not supervision.holds_commits(own / "commits"), own))
    if not all(offers):
        if any(gather(os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0")):
            raise RondelError(
                "torchrun may restart this job, but has no log folder in which the commits could "
                f"wait. Name a folder in {supervision.STATE_DIR}."
            )
        return
    if folder is not None:
        return
    here = world.hosts[world.rank]
    folder = chosen = min(o for o, host in zip(offers, world.hosts, strict=True) if host == here)[1]
    peers = world.bootstrap.duplicate()

    def remove() -> None:
        with contextlib.suppress(PeerError):  # A rank that has failed after `shutdown()` is gone.
            peers.allgather(None)
            if world.local_rank == 0:
                shutil.rmtree(chosen, ignore_errors=True)

    exit_status.watch()  # A job of one rank has not needed to know how it ends.
    lifecycle.after_success.append(remove)
