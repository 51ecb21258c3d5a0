"""The tasks of an `srun` that has no MPI plugin work out where to meet, and with what key.

Slurm gives them no secret. So the key comes from one in the user's home folder, which the nodes of
most clusters share, and from the numbers of the job and the step.
"""

import contextlib
import os
import re
import secrets
import socket
import tempfile
from collections.abc import Mapping
from pathlib import Path

from rondel._bootstrap.launchers import SECRET
from rondel._bootstrap.own_store import Location, OwnStore
from rondel._bootstrap.store import derive, given_secret
from rondel._errors import RondelError

_PORTS = range(15000, 29000)
"""These ports lie below those of outgoing connections, of torch's default and of Kubernetes."""
_TRIES = 4
_SECRET_FILE = "~/.rondel/secret"
_STEP = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
_ADVICE = f"run `export {SECRET}=$(openssl rand -hex 32)` before srun"


def store(environment: Mapping[str, str]) -> OwnStore:
    rank, size = (int(environment[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS"))
    step = " ".join(environment.get(name, "").strip() for name in _STEP)
    key = derive(given_secret(environment) or users_secret(), step)
    host = environment.get("MASTER_ADDR", "").strip()
    if environment.get("SLURM_STEP_NUM_NODES", "").strip() == "1":
        host = "127.0.0.1"
    elif not host:
        host = first_node(environment["SLURM_STEP_NODELIST"])
        if rank == 0 and environment.get("SLURM_NODEID", "0").strip() != "0":
            raise RondelError(
                f"the ranks look for rank 0 on {host}, the step's first node, but it is on "
                f"{socket.gethostname()}. Set MASTER_ADDR to that host."
            )
    advice = f"If the nodes do not share {_SECRET_FILE}, {_ADVICE}."
    return OwnStore(rank, size, key, Location([host], ports(step), advice))


def first_node(nodes: str) -> str:
    """Return the first name in a list such as `gpu[07-09,12],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes.strip()).partition(",")[0]


def ports(step: str) -> list[int]:
    """The ports do not depend on the key, so that a rank with the wrong key is told so."""
    start = int.from_bytes(derive(b"", step)[:4], "little")
    return [_PORTS[(start + number) % len(_PORTS)] for number in range(_TRIES)]


def users_secret() -> bytes:
    """Read the user's secret. Of the ranks that find none, one makes it and all use that one."""
    path = Path(os.path.expanduser(_SECRET_FILE))
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as new:
                print(secrets.token_hex(32), file=new, flush=True)
                os.fsync(new.fileno())
                with contextlib.suppress(FileExistsError):
                    os.link(new.name, path)
        status, secret = path.stat(), path.read_bytes().strip()
    except OSError as error:
        raise RondelError(f"the job's secret cannot be kept: {error}. So {_ADVICE}.") from None
    if status.st_mode & 0o077 or status.st_uid != os.getuid() or len(secret) < 32:
        raise RondelError(
            f"{path} is open to other users, or holds no secret. Remove it, and Rondel makes a new "
            f"one. Or {_ADVICE}."
        )
    return secret
